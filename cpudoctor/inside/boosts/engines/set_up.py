"""Gets a model its graphs: a stored one if its guards hold, else one from a new capture."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from typing import Any, Callable, Sequence, Tuple

import torch

from ....catalog.boosts import ENGINE
from ....core.failures import Missing, reraise_foreign, swallow
from ...aside import TooSlow, run_aside
from ...stack import is_in_server
from ..context import Context
from ..outcomes import Reason
from ..tracing import like_this_thread
from . import capture
from .autotune import GraphTuner
from .backend import Backend, UnsupportedInParts
from .background import BackgroundCompiler
from .capture import Entry, Finished, MustWait
from .frames.portable import NotPortable
from .frames.snapshot import snapshot
from .graph import Graph, Outline, TracedGraph
from .kinds import Kind
from .lowering.program import Unsupported
from .stored import Record, Stored

# The module, its arguments and its keywords.
Call = Tuple[Any, Any, Any]
# Gives a graph's entry, and the inputs on which its variants can be timed at once.
_Work = Callable[[], Tuple[Entry, Sequence[Any]]]
# The longest that a capture may take: a start, a share for each submodule, and a cap.
_CAPTURE_SECONDS, _SECONDS_A_MODULE, _MAX_CAPTURE_SECONDS = 40.0, 0.5, 180.0
_NUMBERS = itertools.count()
_LOST = Reason("it did not beat torch in an earlier run", rank=2)
_TOO_SHORT = Reason("loading its stored graph would take longer than this command gains", rank=2)


class SetUp:
    """It must not hold the module, which holds it."""

    def __init__(self, context: Context, background: BackgroundCompiler, backend: Backend) -> None:
        self._context, self._background, self._backend = context, background, backend
        self.entries: list[Entry] = []
        # How many graphs it has been asked for, and how long the latest capture took.
        self.attempts, self.capture_seconds = 0, 0.0
        self._name = f"run_{next(_NUMBERS)}"
        self._stored: Stored | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def is_busy(self) -> bool:
        return self._lock.locked() or bool(self._thread and self._thread.is_alive())

    def stored(self, module: torch.nn.Module) -> Stored:
        self._stored = self._stored or Stored(module, self._backend.part)
        return self._stored

    def forget_graphs(self) -> None:
        """The engines hold the old weights or the old code, or their threads are gone."""
        self.entries, self._lock, self._name = [], threading.Lock(), f"run_{next(_NUMBERS)}"
        self._backend.forget_weights()

    def add_graph(self, kind: Kind, call: Call, may_capture: bool, at_once: bool) -> bool:
        """Whether a new graph is ready for this call. Meanwhile other threads' calls run in torch.
        Unless `may_capture`, only a stored graph that is likely to pay will do."""
        with self._lock:
            is_request = threading.current_thread() is not threading.main_thread() or is_in_server()
            waits = at_once or not is_request
            work = self._from_store(kind, call, may_capture, waits, at_once)
            if not (work or may_capture):
                return False
            if not work:
                waits = waits or kind.must_wait
                given = call if waits else (call[0], *snapshot(call[1:], {}))
                work = functools.partial(self._capture, kind, given, waits, at_once)
            self.attempts += 1
            self._backend.report.begin_set_up()
            modules = sum(1 for _ in call[0].modules())
            limit = min(_CAPTURE_SECONDS + _SECONDS_A_MODULE * modules, _MAX_CAPTURE_SECONDS)
            work = like_this_thread(self._context, work)
            if not waits:
                self._thread = self._background.beside(
                    functools.partial(self._run, kind, work, limit, False, False)
                )
                return False
            return self._run(kind, work, limit, True, at_once)

    def _run(self, kind: Kind, work: _Work, limit: float, waits: bool, at_once: bool) -> bool:
        clock, report, entries = self._context.budget.clock, self._backend.report, self.entries
        began = clock.now()
        try:
            entry, inputs = run_aside(work, limit)
        except Finished:
            kind.is_closed = True
            raise
        except MustWait:
            kind.must_wait = True
            return False
        except Exception as error:
            reraise_foreign(error)
            if not isinstance(error, (TooSlow, Unsupported, Missing)):
                swallow(error)
            kind.failure = _as_failure(error, limit)
            report.spent(clock.now() - began)
            return False
        finally:
            kind.seconds = 0
        entry.tuner.seconds = clock.now() - began
        if waits and not at_once:
            report.competes(entry.tuner)
        if not entry.tuner.is_from_store:
            self.capture_seconds = entry.tuner.seconds
        # Not into the list of now, if the graphs have been forgotten meanwhile.
        entries.append(entry)
        report.note(self._backend.part, entry.tuner)
        if at_once:
            entry.tuner.finish(inputs)
        return True

    def _from_store(
        self, kind: Kind, call: Call, is_due: bool, waits: bool, at_once: bool
    ) -> _Work | None:
        records = kind.stored or []
        for record in records if records and self._backend.takes_programs() else ():
            entry = Entry()
            if (is_due or self._will_pay(kind, record)) and entry.bind(record["frame"], call):
                inputs = entry.inputs(call)
                weights = set(Outline(*record["graph"]["outline"]).weights)
                if not waits:
                    inputs = [
                        x if at in weights else snapshot(x, {}) for at, x in enumerate(inputs)
                    ]
                kind.stored = [other for other in records if other is not record]
                given = kind, call[0], record, entry, inputs, waits, at_once
                return functools.partial(self._load, *given)
        return None

    def _will_pay(self, kind: Kind, record: Record) -> bool:
        """A run is expected to be like the command's last one, unless it has shown otherwise."""
        needed, usual = self._backend.seconds_to_pay(record["key"]), kind.usual
        if needed is None:
            return False
        if needed < math.inf and (usual is None or needed <= max(usual, kind.total / 2)):
            return True
        self._context.outcomes.not_used([ENGINE], _TOO_SHORT if needed < math.inf else _LOST)
        return False

    def _load(
        self,
        kind: Kind,
        module: torch.nn.Module,
        record: Record,
        entry: Entry,
        inputs: Sequence[Any],
        waits: bool,
        at_once: bool,
    ) -> tuple[Entry, Sequence[Any]]:
        engines = self._backend.engines(module)
        graph = Graph.from_json(record["graph"], inputs)
        graph.require_finite_weights()
        tuner = self._backend.tuner(engines, graph, record["key"], at_once)
        tuner.is_from_store = True
        if tuner.recalled:
            self.stored(module).count_time_anew(kind)
        if len(tuner.waiting) == 1:
            tuner.prepare_now(inputs, runs_once=not waits)
        entry.tuner = tuner
        return entry, inputs

    def _capture(
        self, kind: Kind, call: Call, waits: bool, at_once: bool
    ) -> tuple[Entry, Sequence[Any]]:
        module, backend = call[0], self._backend
        engines, stored = backend.engines(module), self.stored(module)
        stored.spend_time(kind)
        accepted: list[tuple[TracedGraph, str, GraphTuner]] = []

        def accept(traced: Any, examples: list[Any]) -> None:
            graph, key = backend.lowered(engines, module, traced, examples)
            tuner = backend.tuner(engines, graph, key, at_once)
            if not graph.program:
                tuner.start(examples, wait=False)
            graph.examples = []
            accepted.append((graph, key, tuner))

        # Static graphs are quicker to capture and to run, but texts and caches vary in length.
        tokens = any(not is_float for _, is_float in kind.sizes)
        entry, inputs = capture.trace(self._name, accept, kind.varies or tokens, call, waits)
        graph, key, tuner = accepted.pop()
        try:
            record = {"frame": entry.require_frame(), "graph": graph.to_json(), "key": key}
            tuner.not_stored = stored.add(kind, record)
        except NotPortable as error:
            tuner.not_stored = str(error)
        entry.tuner = tuner
        return entry, inputs


def _as_failure(error: Exception, limit: float) -> Unsupported:
    """A new exception, as the traceback holds the call's tensors."""
    if isinstance(error, TooSlow):
        return UnsupportedInParts(f"preparing it took more than {limit:.0f} s")
    if isinstance(error, Unsupported):
        return type(error)(str(error))
    return UnsupportedInParts(f"capturing failed ({error!r:.200})")
