"""Sets each recorded operator against its roof, and rolls the results up."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from cpudoctor.profiling.recording import Operator, Program, Recording
from cpudoctor.roofline.call import Call
from cpudoctor.roofline.costs import Cost
from cpudoctor.roofline.operators import cost_of, is_product, rewrites
from cpudoctor.roofline.roofs import HALVES, Roofs

Verdict = Literal["memory-bound", "compute-bound", "overhead-bound", "unknown"]
OUTSIDE = "outside"
PYTHON, DATA = "(Python and the rest)", "(waiting for data)"
_SHOWN_OPERANDS = 3


@dataclass(frozen=True)
class Row:
    """Figures are sums over all calls. None is unknown."""

    name: str
    shape: str
    phase: str
    calls: int
    seconds: float
    verdict: Verdict
    flops: int | None = None
    bytes: int | None = None
    min_seconds: float | None = None
    dtype: str | None = None
    # Where most of its bytes come from.
    level: str | None = None
    at: str | None = None
    module: str | None = None
    call: Call | None = None

    @property
    def intensity(self) -> float | None:
        return self.flops / self.bytes if self.flops is not None and self.bytes else None

    @property
    def roof_fraction(self) -> float | None:
        known = self.min_seconds is not None and self.seconds
        return (self.min_seconds or 0) / self.seconds if known else None

    @property
    def above_roof(self) -> float:
        """The seconds that it would lose at its roof."""
        return 0 if self.min_seconds is None else max(0, self.seconds - self.min_seconds)


@dataclass(frozen=True)
class Profile:
    program: Program
    roofs: Roofs
    # One for each signature, phase and module.
    details: tuple[Row, ...]

    @cached_property
    def ops(self) -> list[Row]:
        return _group(self.details, lambda row: [(row.name, row.shape, row.phase)])

    @cached_property
    def phases(self) -> list[Row]:
        return _group(self.details, lambda row: [(row.phase, "", row.phase)])

    @cached_property
    def modules(self) -> list[Row]:
        """Each with all that is inside it."""

        def owners(row: Row) -> Iterator[tuple[str, str, str]]:
            parts = row.module.split(".") if row.module else []
            return ((".".join(parts[: n + 1]), "", "") for n in range(len(parts)))

        return _group(self.details, owners)

    @cached_property
    def total(self) -> Row:
        return _sum("step", "", "", self.details)

    @cached_property
    def shares(self) -> dict[str, float]:
        """Of the time, by verdict, the largest first."""
        return {v: s / self.total.seconds for v, s in _by_verdict(self.details).most_common() if s}

    @property
    def roof_seconds(self) -> float:
        """With no time outside operators. One without a cost keeps the time that it took."""
        return sum(row.seconds - row.above_roof for row in self.details if row.phase != OUTSIDE)

    @property
    def covered(self) -> float:
        """The share of the operators' time that has a cost."""
        inside = [row for row in self.details if row.phase != OUTSIDE]
        known = sum(row.seconds for row in inside if row.flops is not None)
        return known / (sum(row.seconds for row in inside) or 1)


def precisions(recording: Recording) -> list[str]:
    """Those whose peak has to be measured."""
    used = {
        _dtype(operator.call)
        for operator in recording.operators
        if operator.call and (is_product(operator.name) or _dtype(operator.call) == "float64")
    }
    return ["float32", *sorted(used & {"float64", *HALVES})]


def analyse(recording: Recording, roofs: Roofs) -> Profile:
    program = recording.program
    costs = [
        Cost(0, 0) if operator.view else cost_of(operator.call) if operator.call else None
        for operator in recording.operators
    ]
    pairs = list(zip(recording.operators, costs, strict=True))
    traffic = sum(cost.bytes * use.calls for op, cost in pairs if cost for use in op.uses)
    rows = [
        row
        for operator, cost in pairs
        for row in _judge(operator, cost, roofs, program, traffic / max(1, program.steps))
    ]
    inside = sum(row.seconds for row in rows)
    rest = max(0, program.seconds - program.own_seconds - program.data_seconds - inside)
    for name, seconds in ((PYTHON, rest), (DATA, program.data_seconds)):
        if seconds or name == PYTHON:
            rows.append(Row(name, "", OUTSIDE, program.steps, seconds, "overhead-bound"))
    return Profile(program, roofs, tuple(rows))


def _judge(
    operator: Operator, cost: Cost | None, roofs: Roofs, program: Program, step_bytes: float
) -> Iterator[Row]:
    call = operator.call
    shape = _shape(call) if call else "other shapes" if operator.overflow else ""
    row = Row(operator.name, shape, "", 0, 0, "unknown", at=operator.at, call=call)
    row, least = replace(row, dtype=_dtype(call) if call else None), 0.0
    if cost:
        row = replace(row, verdict="overhead-bound")
    if cost and call and cost.bytes:
        each = sum(use.seconds for use in operator.uses) / sum(use.calls for use in operator.uses)
        # What came after the first steps has no distances: it may not be used until the next.
        distances = operator.distances or {step_bytes: 1}
        memory, level = roofs.memory(cost.bytes, distances, rewrites(call), each)
        compute = cost.flops / roofs.peak(_dtype(call), is_product(call.name))
        least, row = max(memory, compute), replace(row, level=level.name)
        if least >= program.call_seconds:
            row = replace(row, verdict="memory-bound" if memory > compute else "compute-bound")
    for use in operator.uses:
        row = replace(row, phase=use.phase, module=use.module, calls=use.calls, seconds=use.seconds)
        if cost:
            n = use.calls
            row = replace(row, flops=cost.flops * n, bytes=cost.bytes * n, min_seconds=least * n)
        yield row


def _dtype(call: Call) -> str:
    kinds = [tensor.dtype for tensor in (*call.inputs, *call.outputs)]
    return next((kind for kind in kinds if "float" in kind), kinds[0] if kinds else "")


def _shape(call: Call) -> str:
    operands = call.inputs or call.outputs
    if call.name.startswith(("_foreach", "_fused")) and isinstance(call[0], tuple):
        text = f"{len(call[0])} tensors, {sum(tensor.elements for tensor in call[0]):,} elements"
    else:
        sizes = ["x".join(map(str, tensor.shape)) or "scalar" for tensor in operands]
        text = ", ".join(sizes[:_SHOWN_OPERANDS]) + ", ..." * (len(sizes) > _SHOWN_OPERANDS)
    return text if _dtype(call) in ("float32", "") else f"{text} ({_dtype(call)})"


def _group(rows: Iterable[Row], keys: Callable[[Row], Iterable[tuple[str, str, str]]]) -> list[Row]:
    groups = defaultdict(list)
    for row in rows:
        for key in keys(row):
            groups[key].append(row)
    return sorted((_sum(*key, parts) for key, parts in groups.items()), key=lambda r: -r.seconds)


def _sum(name: str, shape: str, phase: str, rows: Iterable[Row]) -> Row:
    """A part with no cost adds its time, but no FLOP, and counts as not at its roof."""
    rows = list(rows)
    known = [row for row in rows if row.flops is not None]
    total = replace(
        max(rows, key=lambda row: row.seconds),
        name=name,
        shape=shape,
        phase=phase,
        calls=sum(row.calls for row in rows),
        seconds=sum(row.seconds for row in rows),
        verdict=_by_verdict(rows).most_common(1)[0][0],
    )
    if not known:
        return total
    return replace(
        total,
        flops=sum(row.flops or 0 for row in known),
        bytes=sum(row.bytes or 0 for row in known),
        min_seconds=sum(row.min_seconds or 0 for row in known),
    )


def _by_verdict(rows: Iterable[Row]) -> "Counter[Verdict]":
    seconds: dict[Verdict, float] = defaultdict(float)
    for row in rows:
        seconds[row.verdict] += row.seconds
    return Counter(seconds)
