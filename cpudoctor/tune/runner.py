"""Samples from runs of the user's command, each in a new process."""

import math
import re
import signal
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from cpudoctor.core.paired import typical_step
from cpudoctor.core.plan.planner import Options
from cpudoctor.errors import BadInput
from cpudoctor.inside.timing import MIN_STEPS, Task, Timing
from cpudoctor.launch import environment, inherited
from cpudoctor.launch.inbox import Inbox
from cpudoctor.launch.undo.session import NoUndo
from cpudoctor.probes.child import Outcome
from cpudoctor.tune.candidates import Space
from cpudoctor.tune.copies import Ending, run_copies
from cpudoctor.tune.trial import OUT_OF_TIME, Setup, Trial, timed

_SECONDS, _MAX_STEPS = 1.0, 40
# Throttling and time slices show only over many periods, however short a step is.
_MAX_SHARED_STEPS = 5000
NO_MEMORY, KILLED = "ran out of memory", "was killed, as happens when memory runs out"
_CHECKING = "checking the lower precision on further calls"
_MEMORY_ERROR = re.compile(r"MemoryError|can't allocate memory|not enough memory|std::bad_alloc")


@dataclass(frozen=True)
class Metric:
    pattern: re.Pattern[str]
    higher_is_better: bool

    def cost(self, output: str) -> float | None:
        """The cost in the last match: in its first group, or in all of it."""
        matches = list(self.pattern.finditer(output.replace("\r\n", "\n")))
        text = matches[-1][min(1, self.pattern.groups)] if matches else None
        plain = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text or "")
        number = re.search(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", plain)
        value = float(number[0]) if number else 0
        if not 1e-300 < value < 1e300:
            return None
        return 1 / value if self.higher_is_better else value


class Runner:
    def __init__(
        self,
        command: list[str],
        space: Space,
        metric: Metric | None,
        budget: float,
        show: Callable[[str, float], None],
        undo: NoUndo | None = None,
    ) -> None:
        """`show` is given what is running, and the seconds spent."""
        self.command, self._space, self._metric, self._show = command, space, metric, show
        self.undo = undo or NoUndo()
        self._budget, self._began = budget, time.monotonic()
        self._copies = space.snapshot.options.processes or 1
        # Known after the first run: steps, whole or metric.
        self.measures: str | None = "metric" if metric else None
        self.steps = 0

    def time_left(self) -> float:
        return self._budget - (time.monotonic() - self._began)

    def show(self, label: str) -> None:
        self._show(label, time.monotonic() - self._began)

    def measure(self, setup: Setup, label: str, limit: float) -> Trial:
        left, began = self.time_left(), time.monotonic()
        if left <= 0:
            return Trial(setup, failure=OUT_OF_TIME)
        self.undo.restore()
        endings = run_copies(
            self.undo.spawn,
            self.command,
            self.environment(setup, self._task(setup)),
            self._copies,
            min(limit, left),
            lambda: self.show(label),
        )
        trial = Trial(setup, seconds=time.monotonic() - began)
        for ending in sorted(endings, key=lambda ending: not ending.status):
            if ending.status != 0:
                return replace(trial, failure=failure(ending, limit, left))
        timings = [[Timing(**result) for result in ending.results] for ending in endings]
        found = [max(each, key=_progress, default=Timing()) for each in timings]
        costs = [self._cost(setup, *both) for both in zip(endings, found, strict=True)]
        if not all(costs):
            missing = "printed no figure for --metric" if self._metric else "ended before its steps"
            if self._metric and setup.is_baseline:
                raise BadInput("--metric: the command's output has no match with a positive number")
            return replace(trial, failure=missing)
        trial = timed(setup, found[0], statistics.fmean(cost or 0 for cost in costs), trial.seconds)
        peak = max(endings[0].peak_memory, found[0].peak_memory) or None
        stepping = sum(bool(timing.seconds) for each in timings for timing in each)
        return replace(trial, peak_memory=peak, processes=stepping)

    prepare = measure

    def end_probation(self, setup: Setup) -> None:
        """Replays repeat a few calls, which cannot show that a lower precision keeps the top
        classes. The user's first run would have to, at several times the cost of each call."""
        task = Task(MIN_STEPS, has_engine=True, ends_probation=True)
        self.undo.restore()
        env, limit = self.environment(setup, task), self.time_left()
        if limit > 0:
            run_copies(self.undo.spawn, self.command, env, 1, limit, lambda: self.show(_CHECKING))

    def keep_only(self, setups: Iterable[Setup]) -> None:
        """No process outlives its run."""

    def environment(self, setup: Setup, task: Task) -> Callable[[Inbox], dict[str, str]]:
        """The environment that `run --plan` would make, so that the user gets what is measured."""
        env, settings = inherited.environ(), ""
        if not setup.is_baseline or self._space.max_memory:
            plan = self._space.plan(setup)
            env = environment.planned(Options(), plan, lambda _: None)
            settings = environment.hook_settings(Options(), plan, environment.Boosts())
        added = environment.preloads(env) != environment.preloads(inherited.environ())
        request = {"task": "time", "needs_preloads": added, "timing": task}
        return lambda inbox: environment.with_agent(
            env, settings, task={**request, "folder": inbox.folder}
        )

    def _task(self, setup: Setup) -> Task:
        shared = self._copies > 1 or self._space.snapshot.machine.quota_binds
        return Task(
            # The first run settles which steps are timed.
            max_steps=self.steps or (_MAX_SHARED_STEPS if shared else _MAX_STEPS),
            enough_seconds=math.inf if self.steps else _SECONDS,
            stops=self.measures in (None, "steps"),
            together=self._copies > 1 and self.measures != "whole",
            has_engine=bool(setup.inference.engine),
        )

    def _cost(self, setup: Setup, ending: Ending, timing: Timing) -> float | None:
        seconds = timing.seconds
        if self.measures is None:
            self.measures = "steps" if len(seconds) >= MIN_STEPS else "whole"
            self.steps = len(seconds) if self.measures == "steps" else 0
        if self._metric:
            return self._metric.cost(ending.output)
        if self.measures == "whole":
            # An engine's set-up is held to no share of the run, so a short job must earn it back.
            autotuning = 0 if setup.inference.engine else timing.setup_seconds or 0
            return ending.seconds - autotuning
        return typical_step(seconds) if len(seconds) >= MIN_STEPS else None


def _progress(timing: Timing) -> tuple[bool, int, int]:
    return timing.stopped, len(timing.seconds), len(timing.samples.get("output", ()))


def failure(ending: Ending, limit: float, left: float) -> str:
    if ending.out_of_memory or (ending.status and _MEMORY_ERROR.search(ending.output[-2000:])):
        return NO_MEMORY
    if ending.status is None:
        return OUT_OF_TIME if left < limit else f"hung: no result in {limit:.0f} s"
    if -ending.status == getattr(signal, "SIGKILL", None):
        return KILLED
    last = (ending.output.strip().splitlines() or [""])[-1].strip()[:200]
    return Outcome(status=ending.status).ending + (f": {last}" if last else "")
