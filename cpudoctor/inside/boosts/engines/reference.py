"""torch's own results for a graph, to check an engine against."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from ...tap.torch_compat import private
from .graph import Graph
from .weights import in_rows


def expected(graph: Graph, inputs: Sequence[Any]) -> Sequence[Any]:
    """A half-precision graph is computed in float32, as the engines do: torch's own rounding
    there is larger than the errors that are to be found."""
    if not graph.half:
        return list(graph.forward(*inputs))
    outputs = in_float32(graph, inputs, lambda *_: None)
    return [
        output.to(getattr(torch, dtype)) if dtype else output
        for output, dtype in zip(outputs, graph.outline.output_types)
    ]


def in_float32(graph: Graph, inputs: Sequence[Any], note: Callable[..., None]) -> Any:
    """`note` hears of each operator: its name, its arguments, those in float32 but for a
    layer's weight, and its result."""
    halves = (torch.float16, torch.bfloat16)

    def widen(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return list(map(widen, value))
        if isinstance(value, torch.Tensor):
            return value.float() if value.dtype in halves else value
        return torch.float32 if isinstance(value, torch.dtype) and value in halves else value

    def dispatch(_: Any, func: Any, __: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = func.__name__.partition(".")[0]
        # A view stays one, and an embedding table need not be widened whole.
        if name == "embedding" or (func.is_view and name != "to"):
            return func(*arguments, **(keywords or {}))
        if name == "linear" and len(arguments) == 2 and not keywords and arguments[1].dim() == 2:
            # Whole, a language model's head in float32 would raise the peak by a sixth.
            widened = [widen(arguments[0]), arguments[1]]
            result = torch.cat([func(widened[0], widen(rows)) for rows in in_rows(widened[1])], -1)
        else:
            widened = widen(arguments)
            result = func(*widened, **{key: widen(one) for key, one in (keywords or {}).items()})
        if private.schema(func).is_mutable and widened[0] is not arguments[0]:
            return arguments[0].copy_(result)
        note(name, arguments, widened, result)
        return widen(result) if name == "embedding" else result

    with torch.inference_mode(), private.observing_mode("Float32", __torch_dispatch__=dispatch):
        return graph.forward(*inputs)
