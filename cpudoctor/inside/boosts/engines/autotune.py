"""Chooses what runs one graph: an engine in one of its variants, or torch.

The variants are prepared one after another. Each has its results checked against torch's, and is
timed against the best so far on the same inputs. The best must then beat the model's own call, with
its other boosts. All of this happens within the program's real calls.
"""

from __future__ import annotations

import threading
from typing import Any, Callable, Mapping, NoReturn, Sequence

from ....core.failures import reraise_foreign, suppress_ours, swallow
from ....core.plan.inference import BF16, FLOAT32, INT8, TOLERANCES
from ...engine_calls import call_engine
from ..context import Context
from ..numerics import CHECK_SHARE, FIRST_CHECKS, HALF_ROUNDING, ROUNDING, Errors
from ..timings import MARGIN, Timings
from . import calibration, live, reference
from .background import BackgroundCompiler, Candidate, failure, overdue
from .base import Engine, Variant
from .capture import Changed, Fallback
from .graph import Graph
from .runner import Alarm
from .traffic import Traffic

# A precision that takes this many times as long as the best is not tried in another engine.
_FAR_BEHIND = 2.0
_LOSSY, _COPY, _SMALL_MODEL = 1.06, 0.2, 256 << 20
# With a smaller share of the weights' bytes, an engine reads those in torch's memory.
_OWN_COPY = 0.15
# Between two engines the margin is smaller, since the handicaps charge for what a change costs.
_TIE = 0.98
# A shorter call runs once untimed first, while the last runner's threads are still spinning.
_SHORT = 0.1
_MAX_ALARMS = 20
_ALARMS = "most of its calls have NaN, infinity, or a value or an index out of range"
_SLOWER = "torch was as fast on this CPU"
_TOO_LARGE = "the engine gained too little on this CPU to be worth its copy of the weights"


class Timed(Fallback):
    """The engine has been timed. `report` wants the seconds that the call took up to here and in
    torch. Of the former, `extra` were no part of the engine's own run."""

    def __init__(self, extra: float, report: Callable[[float, float], None]) -> None:
        self.extra, self.report = extra, report


class NoEngine(Fallback):
    """No engine will run this graph."""


class GraphTuner:
    def __init__(
        self,
        context: Context,
        background: BackgroundCompiler,
        graph: Graph,
        engines: Mapping[str, Engine],
        tolerance: float | None,
        owner: Any,
        changed: Callable[[GraphTuner], None],
    ) -> None:
        """`owner` holds the copies of weights. `changed` hears of each new state of things."""
        self._context, self._background, self.graph = context, background, graph
        self._engines, self._tolerance, self._owner = engines, tolerance, owner
        self._changed, self._clock = changed, context.budget.clock
        self.waiting: list[Variant] = []
        # Tried only if all others fail, also later.
        self.reserve: list[Variant] = []
        self.best: Candidate | None = None
        self._candidate: Candidate | None = None
        # The candidate against the best so far, and the best against torch.
        self._timings, self._against_eager = Timings(min_pairs=2), Timings(min_pairs=3)
        self._next_check = 0.0
        self._calls = self._alarms = 0
        self._lock, self._traffic = threading.Lock(), Traffic()
        # Why variants fell out, other than for their speed against another.
        self.notes: dict[str, None] = {}
        self.seconds, self.token = 0.0, object()
        # An earlier process's winner, with its speed and its errors, until it has been prepared.
        self.recalled: Candidate | None = None
        self.is_from_store, self.not_stored = False, ""

    @property
    def is_open(self) -> bool:
        return bool(self.waiting or self._candidate)

    @property
    def is_settled(self) -> bool:
        return not self.is_open and (not self.best or self.best.speedup is not None)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        # A call that overlaps another thread's trial only uses what is known.
        outputs = self._alone(self._turn, inputs)
        if outputs is not None:
            return outputs
        best = self.best
        served: Sequence[Any] = self._traffic.let_through(lambda: self._serve(best, inputs))
        if not (best and best.errors.wants(served)):
            return served
        outputs = self._alone(self._compare, best, inputs, served)
        if outputs is None:
            raise Fallback
        return outputs

    def _alone(
        self, work: Callable[..., Sequence[Any] | None], *arguments: Any
    ) -> Sequence[Any] | None:
        """Does the work under the lock. Gives None if another thread has it."""
        if self._lock.locked():
            return None
        with self._lock:
            return work(*arguments)

    def new_candidate(self, variant: Variant) -> Candidate:
        graph, precision = self.graph, variant.precision
        rounding = HALF_ROUNDING if graph.half else ROUNDING
        tolerance = rounding if precision == FLOAT32 else self._tolerance or TOLERANCES[precision]
        is_lower = precision == INT8 or (precision == BF16 and graph.half != "bfloat16")
        errors = Errors(tolerance, is_lower, graph.outline.results, graph.outline.features)
        return Candidate(variant, errors)

    def prepare_now(self, inputs: Sequence[Any], runs_once: bool) -> None:
        """Prepares the first variant. Its first run is slower than torch's, which `runs_once` keeps
        from the program's calls."""
        with suppress_ours(Fallback):
            self.start(inputs, wait=True)
            if self._candidate:
                self._candidate.is_counted = True  # by the caller
            if runs_once:
                self._serve(self._candidate, inputs)

    def finish(self, inputs: Sequence[Any]) -> None:
        """Prepares and times all variants now, on these inputs."""
        with self._lock:
            for _ in range(100):
                candidate = None
                try:
                    if not self._candidate and not self.start(inputs, wait=True):
                        return
                    candidate = self._candidate
                    self._trial(inputs)
                except Changed:
                    return
                except Fallback:
                    undecided = candidate is self._candidate
                    if not candidate or (undecided and not candidate.has_passed):
                        return  # these inputs prove nothing

    def _turn(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """The outputs, if this call has been used for a trial or a check."""
        best = self.best
        if best and best.speedup is None:
            must_wait = self._background.is_busy or self._traffic.is_held
            return None if must_wait else self._against_torch(best, inputs)
        if self._candidate:
            is_due = self._candidate.is_over and not self._background.is_busy
            return self._context.budget.charge(lambda: self._trial(inputs)) if is_due else None
        if self.waiting:
            self.start(inputs, wait=self._context.budget.at_once)
        elif not best:
            raise NoEngine
        self._calls += bool(best)
        if best and (self._calls in FIRST_CHECKS or self._calls >= self._next_check):
            return self._check(best, inputs)
        return None

    def _serve(self, candidate: Candidate | None, inputs: Sequence[Any]) -> Sequence[Any]:
        runner = candidate and candidate.runner
        if not (candidate and runner):
            raise Fallback
        is_live = candidate.variant.recipe == live.RECIPE
        if not ((is_live and self.graph.tracked_if_live) or self.graph.tracked).are_in(inputs):
            raise Changed
        try:
            outputs: Sequence[Any] = call_engine(candidate.variant.name, runner, inputs)
        except Exception as error:
            reraise_foreign(error)
            # If the arguments are at fault, torch will raise its own error.
            if not isinstance(error, (Alarm, RuntimeError)):
                swallow(error)
            self._alarms += 1
            if self._alarms > _MAX_ALARMS:
                why = _ALARMS if isinstance(error, Alarm) else failure(candidate.variant, error)
                self._drop(candidate, why)
            raise Fallback from None
        self._alarms -= self._alarms > 0
        return outputs

    def start(self, inputs: Sequence[Any], wait: bool) -> bool:
        """Has the next variant prepared. False if there is none."""
        if not self.waiting:
            return False
        candidate = self.recalled or self.new_candidate(self.waiting[0])
        if candidate.variant.precision == INT8 and self.graph.layers is None:
            try:
                self.graph.layers = calibration.calibrate(self.graph, inputs)
            except Exception as error:
                reraise_foreign(error)  # if the arguments are at fault, torch will raise it again
                raise Fallback from None
        engine = self._engines[candidate.variant.engine]
        while not self._background.start(engine, self.graph, self._owner, candidate):
            if not wait:
                return True
            self._background.wait()
        self._candidate, self.waiting = candidate, self.waiting[1:]
        if wait:
            self._background.wait()
        return True

    def _trial(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        candidate, best, began = self._candidate, self.best, self._clock.now()
        assert candidate
        if candidate.is_stale:
            raise Changed
        if candidate.failure or not candidate.is_ready:
            self._drop(candidate, candidate.failure or overdue(candidate.variant))
            return None
        if not candidate.has_passed:
            outputs = self._check(candidate, inputs)
            if candidate is self._candidate and not candidate.errors.calls:
                raise Fallback
            if candidate is self._candidate and not best:
                self._choose(candidate)
            return outputs
        if not best:
            self._choose(candidate)
            return None
        timings = self._timings
        pair = (candidate, best)[:: 1 if len(timings.ratios) % 2 else -1]
        self._traffic.hold()
        try:
            runs = {candidate: self._time(candidate, inputs) for candidate in pair}
        finally:
            self._traffic.release()
        timings.add(runs[candidate][1], runs[best][1])
        timings.seconds += self._clock.now() - began
        if timings.is_decided:
            if timings.ratio * self._handicap(candidate) < _TIE * self._handicap(best):
                self._choose(candidate)
            else:
                # Where a precision is far behind in one engine, it will not win in another.
                behind = min(timings.ratios) > _FAR_BEHIND and candidate.variant.precision
                alike = [v for v in self.waiting if v.precision == behind != INT8]
                self.waiting = [variant for variant in self.waiting if variant not in alike]
                self.reserve += [candidate.variant, *alike]
                self._drop(candidate)
        return None if best.errors.wants(runs[best][0]) else runs[best][0]

    def _handicap(self, candidate: Candidate) -> float:
        """A lower precision pays for its error, and each copy of the weights for its memory."""
        lossy = 1 if candidate.variant.precision == FLOAT32 else _LOSSY
        return lossy * (1 + _COPY * _copies(candidate, self.graph))

    def _time(self, candidate: Candidate, inputs: Sequence[Any]) -> tuple[Sequence[Any], float]:
        def run() -> tuple[Any, float]:
            return self._clock.time(candidate.variant.name, lambda: self._serve(candidate, inputs))

        outputs, seconds = run()
        # A second run would spare the engine its work on new shapes, which each token has.
        is_new = bool(self.graph.program and self.graph.program.extends_a_cache)
        return run() if seconds < _SHORT and not is_new else (outputs, seconds)

    def _against_torch(self, best: Candidate, inputs: Sequence[Any]) -> NoReturn:
        def report(ours: float, theirs: float) -> None:
            self._traffic.release()
            with self._lock:
                if best is self.best and best.speedup is None:
                    self._judge(best, ours, theirs)

        began = self._clock.now()
        self._traffic.hold()
        try:
            seconds = self._context.budget.charge(lambda: self._time(best, inputs)[1])
        except Fallback:
            self._traffic.release()
            raise
        raise Timed(self._clock.now() - began - seconds, report)

    def _judge(self, best: Candidate, ours: float, theirs: float) -> None:
        timings = self._against_eager
        timings.add(ours, theirs)
        timings.seconds += ours
        # An engine's first whole call may be slow for once.
        if len(timings.ratios) > 1 and timings.is_decided:
            # The other boosts' copies go if the engine wins.
            freed = self._context.store.size_of(self.graph.weights.values(), unless=self._owner)
            if timings.ratio * (1 + _COPY * _copies(best, self.graph, freed)) >= MARGIN:
                self.reserve = []
                self._drop(best, _SLOWER if timings.ratio >= MARGIN else _TOO_LARGE)
                return
            best.speedup = 1 / max(timings.ratio, 1e-18)
            self._changed(self)

    def _check(self, candidate: Candidate, inputs: Sequence[Any]) -> Sequence[Any]:
        served = self._clock.now()
        outputs, began = self._serve(candidate, inputs), self._clock.now()
        try:
            return self._compare(candidate, inputs, outputs)
        finally:
            # In calls and not in seconds, or a quiet server would have each request checked.
            cost = max(1, (self._clock.now() - began) / max(began - served, 1e-6))
            in_doubt = candidate.errors.excess > 1
            self._next_check = 0 if in_doubt else self._calls + cost / CHECK_SHARE

    def _compare(
        self, candidate: Candidate, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> Sequence[Any]:
        """Gives the candidate's outputs, and leaves the call to torch if they are too far off."""
        errors, variant, began = candidate.errors, candidate.variant, self._clock.now()

        def compare() -> None:
            errors.add(outputs, reference.expected(self.graph, inputs))

        # On probation the next call will read them again.
        has_copy = _copies(candidate, self.graph) > _OWN_COPY and not errors.is_on_probation
        try:
            self._context.budget.charge(
                lambda: self.graph.without_file_pages(compare) if has_copy else compare()
            )
        except Exception as error:
            swallow(error)
            raise Fallback from None
        errors.seconds += self._clock.now() - began
        if errors.excess > 1 and (errors.is_telling or variant.precision == FLOAT32):
            if variant.precision == INT8:
                spared = calibration.to_spare(self.graph, variant.spared, errors.excess)
                self.waiting = [*[variant._replace(spared=spared)] * bool(spared), *self.waiting]
            self._drop(candidate, errors.complaint(variant.name))
        elif errors.excess > 1:
            self._next_check = 0
        elif candidate is self.best:
            self._changed(self)
        if errors.distrusts_latest:
            raise Fallback
        return outputs

    def _choose(self, candidate: Candidate) -> None:
        former, self.best, self._candidate = self.best, candidate, None
        self._timings, self._against_eager = Timings(min_pairs=2), Timings(min_pairs=3)
        self._calls, self.recalled = 0, None
        if candidate.speedup and candidate.errors.calls >= len(FIRST_CHECKS):
            self._calls = FIRST_CHECKS[-1]
            self._next_check = self._calls + candidate.speedup / CHECK_SHARE
        self.seconds += candidate.uncounted_seconds
        if former:
            self.reserve.insert(0, former.variant)
            self._background.discard(former)
        self._changed(self)

    def _drop(self, candidate: Candidate, why: str = "") -> None:
        if candidate is self.best:
            self.best = None
        elif candidate is self._candidate:
            self._candidate = self.recalled = None
            self.seconds += candidate.uncounted_seconds
        self._timings, self._alarms = Timings(min_pairs=2), 0
        self._background.discard(candidate)
        self.notes.update({why: None} if why else {})
        if not (self.best or self.is_open):
            self.waiting, self.reserve = self.reserve, []
        self._changed(self)


def _copies(candidate: Candidate, graph: Graph, freed: int = 0) -> float:
    return min(3, max(0, (candidate.memory or 0) - freed) / max(graph.size, _SMALL_MODEL))
