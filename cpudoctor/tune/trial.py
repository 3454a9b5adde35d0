"""A way to run the command, and what one sample of it gave."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cpudoctor.catalog import boosts as catalog
from cpudoctor.core.plan.inference import BF16, FLOAT32, TOLERANCES, Inference
from cpudoctor.inside.timing import Timing

Samples = Mapping[str, Sequence[Sequence[float]]]
OUT_OF_TIME = "ran out of time"
# For a whole model's results, in the program's own precision.
_TOLERANCE = 1e-3
# With a half-precision checkpoint, torch's own results may be as far from the truth as ours.
_HALF_TOLERANCE = 2 * TOLERANCES[BF16]
# An engine holds its error over all calls to the tolerance, and lets one call be this far off.
_ENGINE_SLACK = 4
_COMPILING_PATIENCE = 180


class CannotReplay(Exception):
    """Why the command must be timed in fresh processes, one at a time."""


@dataclass(frozen=True)
class Setup:
    """The settings that the search varies. None is the planner's own choice."""

    threads: int | None = None
    cpus: tuple[int, ...] = ()
    wait_policy: str | None = None
    allocator: str | None = None
    huge_pages: bool = False
    # The file of another OpenMP runtime.
    openmp: str | None = None
    boosts: tuple[str, ...] = ()
    inference: Inference = field(default_factory=Inference)
    # No plan at all.
    is_baseline: bool = False

    @property
    def unboosted(self) -> "Setup":
        return self.with_only(())

    @property
    def process(self) -> "Setup":
        """The part that a running process cannot change."""
        return replace(self.unboosted, threads=None)

    def with_only(self, names: Collection[str]) -> "Setup":
        """This setup without its other boosts, and without what only they would read."""
        boosts = tuple(name for name in self.boosts if name in names)
        inference = self.inference
        if catalog.ENGINE not in boosts:
            lowers = catalog.BF16 in boosts
            raises = catalog.FLOAT32 in boosts and inference.precision == FLOAT32
            inference = Inference(precision=FLOAT32 if raises else None)
            if lowers and self.inference.precision == BF16:
                inference = self.inference._replace(engine=None)
        return replace(self, boosts=boosts, inference=inference)

    @property
    def patience(self) -> float:
        """The seconds that its set-up may take before that counts as a hang."""
        return _COMPILING_PATIENCE * bool({catalog.ENGINE, catalog.COMPILE} & set(self.boosts))

    @property
    def tolerance(self) -> float:
        """How far its results may be from the baseline's."""
        engine, precision, given = self.inference
        if engine:
            allowed = given or TOLERANCES.get(precision or "", 0)
            return max(_HALF_TOLERANCE, _ENGINE_SLACK * allowed)
        if catalog.BF16 in self.boosts:
            return given or TOLERANCES[BF16]
        return _HALF_TOLERANCE if catalog.FLOAT32 in self.boosts else _TOLERANCE


BASELINE = Setup(is_baseline=True)


@dataclass(frozen=True)
class Trial:
    """One sample: a run in a new process, or a round of replays in a worker."""

    setup: Setup
    # Lower is better: the seconds of a step, for one.
    cost: float = 0
    # Why it has no cost.
    failure: str | None = None
    # The whole run, with starting and loading.
    seconds: float = 0
    # In a round, the program's peak before its calls were recorded, plus what the setup added.
    peak_memory: int | None = None
    page_faults: int | None = None
    # Shares of the time: in the run queue, and taken by the hypervisor.
    waited: float = 0
    stolen: float = 0
    # The first losses and outputs.
    samples: Samples = field(default_factory=dict)
    boosts_that_acted: tuple[str, ...] | None = None
    torch: str | None = None
    # How many processes made steps, whether those were an optimizer's, and the models' share.
    processes: int = 0
    trains: bool = False
    in_model: float = 0
    # Against plain torch on the same calls, where they are replayed.
    error: float | None = None
    setup_seconds: float | None = None
    engines: tuple[str, ...] = ()


def timed(setup: Setup, timing: Timing, cost: float, seconds: float) -> Trial:
    """The trial that a process has reported."""
    return Trial(
        setup,
        cost,
        seconds=seconds,
        peak_memory=timing.peak_memory or None,
        page_faults=timing.page_faults,
        waited=timing.waited,
        stolen=timing.stolen,
        samples=timing.samples,
        boosts_that_acted=None if timing.boosts is None else tuple(timing.boosts),
        torch=timing.torch,
        trains=timing.trains,
        in_model=min(1, timing.in_model),
        error=timing.error,
        setup_seconds=timing.setup_seconds,
        engines=tuple(timing.engines),
    )


def checked(baseline: Sequence[Trial], trial: Trial) -> Trial:
    """The trial, with a failure if its results are too far from the baseline's."""
    if trial.failure or trial.setup.is_baseline:
        return trial
    setup, acted = trial.setup, trial.boosts_that_acted
    if acted is not None and catalog.FLOAT32 not in acted:
        # It is on for every model, but only one in half precision has that type's rounding.
        setup = setup.with_only(set(setup.boosts) - {catalog.FLOAT32})
    tolerance = setup.tolerance
    if (trial.error or 0) > tolerance:
        return replace(trial, failure=f"changed the result: the error is over {tolerance:g}")
    if changed := changed_result(baseline, trial, tolerance):
        which = changed.replace(" ", " #")
        return replace(trial, failure=f"changed the result: {which} differs from the baseline")
    return trial


def changed_result(baseline: Sequence[Trial], trial: Trial, tolerance: float) -> str | None:
    """Which result differs, among those on which all runs of the baseline agree."""
    for kind, rows in baseline[0].samples.items() if len(baseline) > 1 else ():
        for number, (row, theirs) in enumerate(
            zip(rows, trial.samples.get(kind, ()), strict=False)
        ):
            others = [run.samples.get(kind, ())[number : number + 1] for run in baseline[1:]]
            agreed = all(other and _close(row, other[0], 1e-6) for other in others)
            if agreed and not _close(row, theirs, tolerance):
                return f"{kind} {number + 1}"
    return None


def can_compare(baseline: Sequence[Trial]) -> bool:
    """Whether a changed result would be noticed."""
    blank: Samples = {kind: [[]] * len(rows) for kind, rows in baseline[0].samples.items()}
    return changed_result(baseline, Trial(BASELINE, samples=blank), 0) is not None


def _close(first: Sequence[float], second: Sequence[float], tolerance: float) -> bool:
    # Against the largest value, since rounding errors do not shrink with a small one.
    scale = max((abs(value) for value in first if abs(value) < 1e30), default=0)
    return len(first) == len(second) and all(
        a == b or abs(a - b) <= tolerance * scale or (math.isnan(a) and math.isnan(b))
        for a, b in zip(first, second, strict=True)
    )
