"""A way to run the command, and what one run of it gave."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Samples = Mapping[str, Sequence[Sequence[float]]]


@dataclass(frozen=True)
class Setup:
    """None is the planner's own choice."""

    threads: int | None = None
    cpus: tuple[int, ...] = ()
    wait_policy: str | None = None
    allocator: str | None = None
    huge_pages: bool = False
    # The file of another OpenMP runtime.
    openmp: str | None = None
    boosts: tuple[str, ...] = ()
    # No plan at all.
    stock: bool = False


STOCK = Setup(stock=True)


@dataclass(frozen=True)
class Trial:
    setup: Setup
    # Lower is better: the seconds of a step, for one.
    cost: float = 0
    # Why it has no cost.
    failure: str | None = None
    # The whole run, with starting and loading.
    seconds: float = 0
    peak_memory: int | None = None
    page_faults: int | None = None
    # Shares of the time: in the run queue, and taken by the hypervisor.
    waited: float = 0
    stolen: float = 0
    # The first losses and outputs.
    samples: Samples = field(default_factory=dict)
    boosts_that_acted: tuple[str, ...] | None = None
    torch: str | None = None


def changed_result(stock: Sequence[Trial], trial: Trial, tolerance: float) -> str | None:
    """Which result differs, among those on which all the stock runs agree."""
    for kind, rows in stock[0].samples.items() if len(stock) > 1 else ():
        for number, (row, theirs) in enumerate(
            zip(rows, trial.samples.get(kind, ()), strict=False)
        ):
            others = [run.samples.get(kind, ())[number : number + 1] for run in stock[1:]]
            agreed = all(other and _close(row, other[0], 1e-6) for other in others)
            if agreed and not _close(row, theirs, tolerance):
                return f"{kind} {number + 1}"
    return None


def can_compare(stock: Sequence[Trial]) -> bool:
    """Whether a changed result would be noticed."""
    blank: Samples = {kind: [[]] * len(rows) for kind, rows in stock[0].samples.items()}
    return changed_result(stock, Trial(STOCK, samples=blank), 0) is not None


def _close(first: Sequence[float], second: Sequence[float], tolerance: float) -> bool:
    """Against the largest value, since rounding errors do not shrink with a small one."""
    scale = max((abs(value) for value in first if abs(value) < 1e30), default=0)
    return len(first) == len(second) and all(
        a == b or abs(a - b) <= tolerance * scale or (math.isnan(a) and math.isnan(b))
        for a, b in zip(first, second, strict=True)
    )
