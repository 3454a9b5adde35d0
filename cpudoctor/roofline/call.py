"""One call of a torch operator, as the profiler describes it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str = "float32"
    itemsize: int = 4
    strides: tuple[int, ...] | None = None
    # None for a dense tensor on the CPU; else mkldnn, sparse, a device or a subclass.
    kind: str | None = None
    # Of a nested tensor, whose shape has the rows of all its sequences.
    lengths: tuple[int, ...] | None = None

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        """An expanded dimension repeats the same memory."""
        steps = self.strides or (1,) * len(self.shape)
        sizes = (
            size if step else min(size, 1) for size, step in zip(self.shape, steps, strict=True)
        )
        return prod(sizes) * self.itemsize

    @property
    def order(self) -> list[int]:
        """The dimensions, from the outermost in memory to the innermost."""
        steps = self.strides or ()
        moving = [axis for axis, step in enumerate(steps) if step and self.shape[axis] > 1]
        return sorted(moving, key=lambda axis: -steps[axis])


@dataclass(frozen=True)
class Call:
    name: str
    # In the order of the operator's schema.
    arguments: Mapping[str, Any]
    results: tuple[Any, ...] = ()
    written: tuple[str, ...] = ()
    pointwise: bool = False

    @classmethod
    def from_json(cls, facts: Mapping[str, Any]) -> "Call":
        return cls(
            facts["name"],
            {name: _value(value) for name, value in facts["arguments"].items()},
            _value(facts["results"]),
            tuple(facts["written"]),
            facts["pointwise"],
        )

    def __getitem__(self, key: str | int) -> Any:
        return self.arguments[key] if isinstance(key, str) else list(self.arguments.values())[key]

    @property
    def inputs(self) -> list[Tensor]:
        return list(tensors(tuple(self.arguments.values())))

    @property
    def outputs(self) -> list[Tensor]:
        """An operator that works in place returns what it wrote, or nothing."""
        written = tuple(self.arguments[name] for name in self.written)
        return list(tensors(self.results)) or list(tensors(written))


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors(item)


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_value, value))
    if isinstance(value, dict):
        return Tensor(**{key: _value(item) for key, item in value.items()})
    return value
