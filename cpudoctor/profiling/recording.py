"""What the profiler hands over from inside a program."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cpudoctor.model.decode import decode
from cpudoctor.roofline.call import Call


@dataclass(frozen=True)
class Weights:
    misaligned: bool = False
    strided: bool = False
    # The share of the values.
    denormal: float = 0


@dataclass(frozen=True)
class Optimizer:
    at: str | None = None
    fusable: bool = False


@dataclass(frozen=True)
class Data:
    at: str | None = None
    workers: int = 0


@dataclass(frozen=True)
class Program:
    """Times are sums over the profiled steps."""

    python: str = ""
    torch: str = ""
    threads: int = 1
    # forward, optimizer, or None if the whole program stands for one step.
    step_kind: str | None = None
    steps: int = 0
    only_warm_up: bool = False
    seconds: float = 0
    own_seconds: float = 0
    data_seconds: float = 0
    # Of an operator with no work to do.
    call_seconds: float = 0
    # For each recent step: page faults, and CPU seconds in the kernel and in all.
    usage: tuple[tuple[float, ...], ...] = ()
    compiled: bool = False
    compile_may_be_off: bool = False
    other_thread: bool = False
    # By module.
    weights: dict[str, Weights] = field(default_factory=dict)
    # The line of each model's first call.
    models: dict[str, str | None] = field(default_factory=dict)
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    data: Data | None = None
    autocast_at: str | None = None
    half_at: str | None = None


@dataclass(frozen=True)
class Use:
    phase: str
    module: str | None
    calls: int
    seconds: float


@dataclass(frozen=True)
class Operator:
    """One operator with one signature. Without a call it is a view, or was not described."""

    name: str
    uses: tuple[Use, ...]
    call: Call | None = None
    view: bool = False
    overflow: bool = False
    at: str | None = None
    # Bytes of its operands, by the bytes of other data between two of their uses.
    distances: Mapping[float, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Recording:
    program: Program
    operators: tuple[Operator, ...]


def read_recording(results: Mapping[str, Any]) -> Recording:
    operators = tuple(
        Operator(
            facts["name"],
            tuple(Use(*cell) for cell in facts["cells"]),
            Call.from_json(facts) if "arguments" in facts else None,
            facts.get("view", False),
            facts.get("overflow", False),
            facts.get("at"),
            {0.75 * 2 ** int(step): size for step, size in facts.get("reuse", {}).items() if size},
        )
        for facts in results.get("operators", ())
    )
    return Recording(decode(Program, dict(results)), operators)
