"""Makes the calls of a program that torch or Python computes, outside the engine.

A host node's `function` is "size.NAME" for a formula, "own.NAME" for one of this file's, or an
operator such as "aten.add.Tensor". In its `arguments` and `keywords`, {"name": ...} is an earlier
result and {"torch": ...} an attribute of torch. `types` are those of its results.
"""

from __future__ import annotations

from operator import attrgetter, itemgetter
from typing import Any, Callable, Dict

import torch

from .lowering import sizes
from .lowering.program import Node

# The tensors and the sizes of one call, by name.
Values = Dict[str, Any]


class Alarm(Exception):
    """A call has values or sizes for which only torch's own answer will do."""


def step(node: Node) -> Callable[[Values], None]:
    """A function that adds the node's results to the values."""
    settings, outputs = node.attributes, node.outputs
    function, read = _function(settings), _reader(settings["arguments"])
    named = {key: _reader(value) for key, value in settings["keywords"].items()}
    types = [getattr(torch, name) for name in settings.get("types", ())]

    def run(values: Values) -> None:
        found = function(*read(values), **{key: one(values) for key, one in named.items()})
        if not types:
            values[outputs[0]] = found
            return
        for name, dtype, tensor in zip(
            outputs, types, found if isinstance(found, (list, tuple)) else (found,)
        ):
            # They differ for a half type, which is computed in float32.
            values[name] = tensor if tensor.dtype is dtype else tensor.to(dtype)

    return run


def _function(settings: dict[str, Any]) -> Callable[..., Any]:
    group, _, name = settings["function"].partition(".")
    if group == "own":
        return _OWN[name]
    if group == "size":
        formula = sizes.FUNCTIONS[name]
        return (lambda *given: round(formula(*given))) if settings.get("is_whole") else formula
    operator: Callable[..., Any] = attrgetter(settings["function"])(torch.ops)
    if settings.get("in_place"):
        return lambda first, *rest, **named: operator(first.clone(), *rest, **named)
    return operator


def _reader(argument: Any) -> Callable[[Values], Any]:
    if isinstance(argument, dict):
        if "name" in argument:
            return itemgetter(argument["name"])
        argument = getattr(torch, argument["torch"])
    elif isinstance(argument, list) and any(isinstance(part, (dict, list)) for part in argument):
        parts = [_reader(part) for part in argument]
        return lambda values: [part(values) for part in parts]
    return lambda _: argument


def _require_size(size: float, low: float, high: int) -> None:
    if not low <= size <= high:
        raise Alarm


def _require_above(tensor: torch.Tensor, low: float) -> None:
    if not tensor.min() > low:
        raise Alarm


def _tensor(numbers: Any, dtype: str) -> Any:
    return torch.tensor(numbers, dtype=getattr(torch, dtype), device="cpu")


def _converted(tensor: torch.Tensor, dtype: str) -> Any:
    return tensor.to(getattr(torch, dtype))


def _result(tensor: torch.Tensor, dtype: str, _: int) -> Any:
    """A copy, since the tensor may be a view of an input, or be kept for the next call."""
    return tensor.to(getattr(torch, dtype), copy=True, memory_format=torch.contiguous_format)


def _appended(earlier: torch.Tensor, rows: torch.Tensor, dim: int, _: int) -> Any:
    return torch.cat((earlier, rows), dim).contiguous()


def _positions(indices: list[Any], lengths: list[int], wraps: bool) -> Any:
    """The indices into several dimensions, as one index into those made into one."""
    flat = None
    for index, length in zip(indices, lengths):
        low, high = map(int, index.aminmax())
        if high >= length or low < (-length if wraps else 0):
            raise Alarm
        index = index.to(torch.int32)
        index = index % length if low < 0 else index
        flat = index if flat is None else flat * length + index
    return flat


def _gathered(index: torch.Tensor, dim: int, shape: list[int]) -> Any:
    """The positions that `gather` reads in a flattened tensor of this shape."""
    indices = [
        torch.arange(size, device="cpu").view(-1, *[1] * (index.dim() - axis - 1))
        for axis, size in enumerate(index.shape)
    ]
    indices[dim] = index
    return _positions(indices, shape, wraps=False)


_OWN: dict[str, Callable[..., Any]] = {
    "require_size": _require_size,
    "require_above": _require_above,
    "tensor": _tensor,
    "converted": _converted,
    "result": _result,
    "appended": _appended,
    "positions": _positions,
    "gathered": _gathered,
}
