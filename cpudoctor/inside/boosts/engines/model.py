"""One module's calls: when a graph is worth its set-up, and how each call reaches its graph."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ....catalog.boosts import ENGINE
from ....core.plan.inference import Inference
from ...tap.torch_compat import private
from .. import outcomes as why
from ..context import Context
from .autotune import NoEngine, Timed
from .backend import Backend, UnsupportedInParts
from .background import BackgroundCompiler
from .capture import Changed, Fallback, Finished
from .frames.frame import MISSED
from .kinds import Kind, describe
from .report import ModelReport
from .set_up import Call, SetUp

# A graph is captured once calls of a kind have used two or three times what that takes. They are
# then likely to go on for long enough. torch's own layers are the quickest to trace.
_MIN_SECONDS, _SECONDS_A_LAYER, _SECONDS_A_MODULE = 2.5, 0.05, 0.2
# With and without a result: a module that keeps changing is not worth capturing again.
_MAX_CAPTURES = 8
# Rare calls stay in torch: a graph for them would cost more memory than it saves time.
_MIN_SHARE = 0.1
_MAX_KINDS = 64
_TOO_SHORT = why.Reason(
    "no graph is stored, and capturing one would not have paid in so short a run", rank=0
)
# With less time in the model, not even a stored graph would pay.
_WORTH_STORING_SECONDS = 1.0
_TOO_MANY = f"it needed more than {_MAX_CAPTURES} graphs, or its weights or code kept changing"


def seconds_before_capture(module: torch.nn.Module) -> float:
    are_torchs = (type(part).__module__.startswith("torch.nn.") for part in module.modules())
    each = (_SECONDS_A_LAYER if is_torchs else _SECONDS_A_MODULE for is_torchs in are_torchs)
    return max(_MIN_SECONDS, sum(each))


class Model:
    """It must not hold the module, which holds it."""

    def __init__(
        self,
        context: Context,
        background: BackgroundCompiler,
        choice: Inference,
        wait: float,
        report: ModelReport,
        part: str,
    ) -> None:
        """`wait` is the time in torch before the first capture. With 0, all is done at once."""
        self._context, self._background, self._choice = context, background, choice
        self.wait, self._report, self._part = wait, report, part
        self._set_up = SetUp(
            context, background, Backend(context, background, choice, report, part)
        )
        fix = f"store one for later runs with: cpudoctor tune {choice.options} -- COMMAND"
        self._worth_storing = _TOO_SHORT._replace(fix=fix, rank=1)
        self._kinds: dict[Any, Kind] = {}
        self._parts: list[Model] | None = None
        self._used, self._forks, self._has_changed = 0.0, background.forks, False

    def __call__(
        self, eager: Callable[[], Any], module: torch.nn.Module, arguments: Any, keywords: Any
    ) -> Any:
        context, budget = self._context, self._context.budget
        clock, obstacle = budget.clock, context.engine_obstacle() or self._background.obstacle
        if obstacle:
            context.outcomes.not_used([ENGINE], obstacle)
            return eager()
        if self._forks != self._background.forks:
            self._forks = self._background.forks
            self._forget_graphs()
        arrived, spent = clock.now(), budget.spent
        key, sizes = describe(module, arguments, keywords)
        kind = self._kinds.get(key) or Kind(key, self._used)
        if len(self._kinds) < _MAX_KINDS:
            self._kinds[key] = kind
        if kind.is_closed:
            return eager()
        call, timed, has_graph = (module, arguments, keywords), None, False
        for is_first in (True, False):
            began = clock.now()
            try:
                for entry in self._set_up.entries[::-1]:
                    result = entry.enter(*call)
                    if result is not MISSED:
                        ended, best = clock.now(), entry.tuner.best
                        self._used += ended - began
                        own = max(0, ended - arrived - (budget.spent - spent))
                        in_torch = own * ((best and best.speedup) or 1)
                        kind.total += in_torch
                        self._report.count(ended - arrived, in_torch)
                        return result
                kind.varies = kind.varies or kind.sizes not in (None, sizes)
                kind.sizes = sizes
                if not (is_first and self._add_graph(kind, call)):
                    break
            except Finished as finished:
                return finished.args[0]
            except Timed as fallback:
                has_graph = True
                timed = fallback.report, clock.now() - began - fallback.extra
                break
            except Changed:
                self._has_changed = True
                self._forget_graphs()
            except NoEngine:
                kind.is_closed = True
                break
            except Fallback:
                has_graph = True
                break
        # Outside the handlers, so that an error of the program's has no context of ours.
        failure, kind.failure = kind.failure, None
        self._report.count(clock.now() - arrived, 0)
        spent = budget.spent
        result, seconds = clock.time(None, eager)
        # The other boosts' own autotuning would make torch look slow.
        if timed and budget.spent - spent < seconds:
            seconds -= budget.spent - spent
        self._used, kind.total = self._used + seconds, kind.total + seconds
        if failure:
            self._give_up(kind, failure, module)
        if timed:
            timed[0](timed[1], seconds)
        elif not has_graph:
            kind.seconds += seconds
        return result

    @property
    def _at_once(self) -> bool:
        return not self.wait or self._context.budget.at_once

    def _forget_graphs(self) -> None:
        self._set_up.forget_graphs()
        for kind in list(self._kinds.values()):
            kind.stored, kind.misses = None, 0

    def _add_graph(self, kind: Kind, call: Call) -> bool:
        set_up = self._set_up
        if set_up.is_busy or kind.failure:
            return False
        if set_up.attempts >= _MAX_CAPTURES:
            self._report.aside(self._part, _TOO_MANY)
            return False
        kind.misses += 1
        is_due, attempts = self._is_due(kind), set_up.attempts
        # A stored graph may suit only a later call, as when the first one fills a cache.
        may_load = kind.stored != [] and not kind.misses & (kind.misses - 1)
        if not (is_due or (may_load and not self._has_changed)):
            return False

        def add() -> bool:
            stored = set_up.stored(call[0])
            if kind.stored is None and not is_due and self._parts is None and stored.has_parts():
                self._try_the_parts(call[0], self.wait)
            stored.look_up(kind)
            return set_up.add_graph(kind, call, is_due or self._is_due(kind), self._at_once)

        try:
            return bool(self._context.budget.charge(add))
        finally:
            if set_up.attempts != attempts:
                kind.since = self._used

    def _is_due(self, kind: Kind) -> bool:
        if self._at_once:
            return True
        if not self._set_up.entries:
            reason = self._worth_storing if kind.total > _WORTH_STORING_SECONDS else _TOO_SHORT
            self._context.outcomes.not_used([ENGINE], reason)
        # A further graph must have cost as much in torch as the last one took to capture.
        if kind.seconds + kind.earlier < max(self.wait, self._set_up.capture_seconds):
            return False
        if not self._set_up.entries or kind.seconds >= _MIN_SHARE * (self._used - kind.since):
            return True
        kind.seconds, kind.earlier, kind.since = 0, 0, self._used
        return False

    def _give_up(self, kind: Kind, failure: Exception, module: torch.nn.Module) -> None:
        kind.is_closed = True
        self._report.aside(self._part, str(failure))
        if not isinstance(failure, UnsupportedInParts):
            self._set_up.stored(module).note_parts()
            # The whole has shown that the program is long enough.
            self._try_the_parts(module, min(self.wait, 1e-9))

    def _try_the_parts(self, module: torch.nn.Module, wait: float) -> None:
        """Gives each part of a module that cannot be captured its own Model. A single layer would
        gain nothing."""
        if self._parts is not None:
            for model in self._parts:
                model.wait = wait
            return
        context, parts, self._parts = self._context, list(module.named_children()), []
        for name, part in parts:
            if isinstance(part, (torch.nn.ModuleList, torch.nn.ModuleDict)):
                parts += [(f"{name}.{inner}", child) for inner, child in part.named_children()]
            elif private.children(part) and has_weights(part):
                path = f"{self._part}.{name}".lstrip(".")
                model = Model(context, self._background, self._choice, wait, self._report, path)
                self._parts.append(model)
                context.add_handler(part, model)


def has_weights(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None
