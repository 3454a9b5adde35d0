"""Follows resident memory: who holds it, of which kinds it is, and whether it keeps growing."""

from __future__ import annotations

from time import monotonic, thread_time
from typing import Any, NamedTuple

from ....catalog.watcher import FOR_A_STEP, FOR_OBJECTS, FOR_TENSORS, KINDS
from ....core.growth import Growth
from ....core.machine.usage import heap_use, highest_resident_memory, read_usage, resident_memory
from ....core.stacks import Line
from ...engine_calls import engine_set_ups
from .census import COUNTED, Census, copies_of_weights

# Counting gets these seconds, and then this share of the time. The timeline may use only a part of
# that, so that the peak finds some left.
_FIRST_SECONDS, _COST, _FOR_THE_TIMELINE = 0.2, 0.002, 0.2
# A smaller rise of the peak leaves its kinds much as they were.
_NOTICEABLE, _WHILE_RISING = 1.01, 1.04
_MAX_MOMENTS, _FIRST_SPACING = 160, 0.02
_FIRST_CHECKPOINT, _MAX_SKIPPED = 4, 8


class Owner(NamedTuple):
    line: Line | None
    callee: str | None
    purpose: int


class Memory:
    def __init__(self, census: Census, began: float) -> None:
        self._census, self._began, self._spent = census, began, 0.0
        self.growth: Growth[Owner] = Growth()
        # It may have been inherited, so only a rise of it counts.
        self._highest = highest_resident_memory() or 0
        self._faults: object = None
        self._skipped = 0
        self._counted: dict[str, int] = dict.fromkeys(COUNTED, 0)
        # Only the thread that trains can count these, for each point of a step.
        self.gradients = 0
        self._copies = 0
        self._unused: int | None = None
        self._pythons: int | None = None
        # The kinds at the peak, and the peak at which they were last counted.
        self.kinds: dict[str, int | None] | None = None
        self._counted_at = 0
        # The time and the kinds at the highest reading in each stretch.
        self.moments: list[tuple[float, list[int]]] = []
        self._spacing = _FIRST_SPACING
        # Who held what after 4, 8, 16... steps.
        self._checkpoints: list[tuple[int, dict[Owner, int]]] = []
        # The step from which those count, and how many engines had been set up by then.
        self._origin = self._engines = 0

    def read(self, owner: Owner, steps: int) -> int:
        """Gives the bytes by which the peak has risen."""
        # Reading a file hands the GIL over twice, and without a page fault the memory cannot rise.
        usage, self._skipped = read_usage(), self._skipped + 1
        if usage and usage[:2] == self._faults and self._skipped < _MAX_SKIPPED:
            return 0
        self._faults, self._skipped = usage[:2] if usage else None, 0
        resident, highest = resident_memory(), highest_resident_memory() or 0
        if resident is None:
            return 0
        if not self.growth.peak:  # a forked child has this from its parent
            self.growth.move_to(resident, Owner(None, None, FOR_OBJECTS))
        growth, before = self.growth, self.growth.peak
        if highest > max(self._highest, resident, before):  # between two readings
            growth.move_to(highest, owner)
            self._note(growth.peak > before, may_count=resident * _NOTICEABLE > highest)
        self._highest = highest
        if resident != growth.total or resident > _NOTICEABLE * self._counted_at:
            earlier = growth.peak
            growth.move_to(resident, owner)
            self._note(growth.peak > earlier or self.kinds is None, may_count=True)
        # An engine's set-up makes the peak rise too, so the warm-up begins anew.
        engines = len(engine_set_ups())
        if engines != self._engines:
            self._origin, self._engines, self._checkpoints = steps, engines, []
        steps -= self._origin
        if steps >= (2 * self._checkpoints[-1][0] if self._checkpoints else _FIRST_CHECKPOINT):
            self._checkpoints = [*self._checkpoints[-2:], (steps, growth.at_peak)]
        return growth.peak - before

    def _note(self, is_peak: bool, may_count: bool) -> None:
        growth, now, moments = self.growth, monotonic() - self._began, self.moments
        is_new = not moments or now // self._spacing > moments[-1][0] // self._spacing
        # While the memory is still rising fast, the peak is yet to come.
        rise = _WHILE_RISING if is_peak else _NOTICEABLE
        is_unknown = growth.total > rise * self._counted_at
        is_at_peak = growth.total * _NOTICEABLE > growth.peak
        if not (is_new or is_at_peak or growth.total > sum(moments[-1][1])):
            return
        budget = (_FIRST_SECONDS + _COST * now) * (
            1 if is_at_peak and is_unknown else _FOR_THE_TIMELINE
        )
        is_counted = may_count and (is_new or (is_at_peak and is_unknown)) and self._spent < budget
        if is_counted:
            self._count()
        if is_peak or (is_at_peak and is_counted and is_unknown):
            self.kinds = self._kinds(growth.at_peak)
            self._counted_at = growth.peak if is_counted else self._counted_at
        kinds = self._kinds(growth.held)
        moment = now, [kinds[name] or 0 for name in KINDS]
        if is_new:
            moments.append(moment)
        elif growth.total > sum(moments[-1][1]):
            moments[-1] = moment
        if len(moments) > _MAX_MOMENTS:
            self._spacing *= 2
            stretches = {
                at // self._spacing: (at, sizes) for at, sizes in sorted(moments, key=_total)
            }
            self.moments = sorted(stretches.values())

    def _count(self) -> None:
        began = thread_time()
        self._counted, self._copies, heap = self._census.sizes(), copies_of_weights(), heap_use()
        if heap:
            # At first, all that lies outside the used blocks is Python's own.
            self._pythons = max(0, heap.rest) if self._pythons is None else self._pythons
            self._unused = max(0, min(heap.free, heap.rest - self._pythons))
        self._spent += thread_time() - began

    def _kinds(self, held: dict[Owner, int]) -> dict[str, int | None]:
        """What has been counted comes first. The rest is told apart by when it appeared."""
        purposes = [0, 0, 0]
        for owner, size in held.items():
            purposes[owner.purpose] += size
        counted, left = {**self._counted, "gradients": self.gradients}, sum(purposes)
        # What an engine keeps cannot be told from activations.
        has_engine = bool(engine_set_ups())
        copies = 0 if has_engine else self._copies
        # Weights in a mapped file are resident only once they have been read.
        weights = min(counted["weights"] + copies, left - purposes[FOR_OBJECTS] // 2)
        wanted = {
            **counted,
            "weights": weights if purposes[FOR_A_STEP] else min(weights, purposes[FOR_TENSORS]),
            "other": purposes[FOR_OBJECTS],
            "allocator": self._unused,
            "other_tensors": max(0, purposes[FOR_TENSORS] - counted["weights"]),
            "activations": None if has_engine else left * bool(purposes[FOR_A_STEP]),
        }
        kinds: dict[str, int | None] = {}
        for name, amount in wanted.items():
            kinds[name] = amount and min(amount, left)
            left -= kinds[name] or 0
        return {**kinds, "other": (kinds["other"] or 0) + left}

    def trend(self, steps: int) -> dict[str, Any] | None:
        """The line whose memory has grown most since the warm-up, if the peak is still rising."""
        steps -= self._origin
        points = [point for point in self._checkpoints if 5 * point[0] <= 4 * steps][-2:]
        if len(points) < 2:
            return None
        (first, start), (second, middle), end = *points, self.growth.at_peak
        totals = [sum(held.values()) for held in (start, middle, end)]
        early, late = (totals[1] - totals[0]) / (second - first), totals[2] - totals[1]
        if not 0 < early / 2 <= late / (steps - second):
            return None
        lines: dict[Line | None, int] = {}
        for owner, size in end.items():
            lines[owner.line] = lines.get(owner.line, 0) + size - start.get(owner, 0)
        line = max(lines, key=lines.__getitem__)
        return {"line": line, "bytes": totals[2] - totals[0], "steps": steps - first}


def _total(moment: tuple[float, list[int]]) -> int:
    return sum(moment[1])
