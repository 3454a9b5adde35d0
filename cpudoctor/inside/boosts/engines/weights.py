"""The tensors that an ONNX model needs, as each engine spells out the layers."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import torch

from ....core.plan.inference import INT8
from ..weights.file_pages import give_back_file_pages
from .base import Variant
from .graph import Graph
from .lowering.program import LINEAR, Node, Port, type_name

# A smaller layer gains nothing in 8 bits, and is often the classifier, where an error shows most.
MIN_WEIGHT = 1 << 15
_VALUES_AT_ONCE = 1 << 18


def in_rows(matrix: torch.Tensor) -> Sequence[torch.Tensor]:
    """Pieces of a weight whose copies are too small to show in the peak."""
    return torch.split(matrix, max(1, _VALUES_AT_ONCE // max(1, matrix.shape[1])))


class Weights:
    def __init__(self, graph: Graph, variant: Variant) -> None:
        assert graph.program
        self.graph, self.variant = graph, variant
        self._ports = {port.name: port for port in graph.program.weights}
        self.tensors: dict[str, Any] = {}

    def spelt_out(self, node: Node) -> list[Node]:
        return self.linear(node) if node.op == LINEAR else [node]

    def linear(self, node: Node) -> list[Node]:
        """The engine's own operators for a Linear node. It adds what they need to `tensors`."""
        raise NotImplementedError

    def described(self, needed: set[str]) -> Iterable[Port]:
        for name in sorted(needed.intersection(self._ports)):
            self.tensors[name] = self.graph.weights[self._ports[name].position].contiguous()
        return [Port(n, -1, type_name(t.dtype), list(t.shape)) for n, t in self.tensors.items()]

    def of(self, node: Node) -> tuple[Any, bool]:
        """A Linear node's weight as torch holds it, and whether it is to be quantized."""
        position = self._ports[node.inputs[1]].position
        weight = self.graph.weights[position].contiguous()
        spared = position in self.variant.spared or weight.numel() < MIN_WEIGHT
        return weight, self.variant.precision == INT8 and not spared

    def smoothing(self, node: Node) -> Any:
        layer = (self.graph.layers or {}).get(self._ports[node.inputs[1]].position)
        return layer.smoothing if layer else torch.ones(1, dtype=torch.float32)

    def quantized(
        self, node: Node, block: int | None = None, levels: int = 127, smoothing: Any = None
    ) -> tuple[Any, Any]:
        """int8 values as [out, blocks, block], and their scales as [out, blocks]."""
        weight = self.of(node)[0]
        weight = weight.t() if node.attributes["transposed"] else weight
        rows, columns = weight.shape
        block = block or columns
        values = torch.empty(rows, columns // block, block, dtype=torch.int8)
        scales = torch.empty(rows, columns // block, dtype=torch.float32)
        step = max(1, _VALUES_AT_ONCE // columns)
        room = torch.empty(2, min(step, rows), columns, dtype=torch.float32)
        for part, into, scale in zip(*(torch.split(x, step) for x in (weight, values, scales))):
            wide, magnitudes = room[:, : len(part)]
            wide.copy_(part) if smoothing is None else torch.mul(part, smoothing, out=wide)
            torch.amax(torch.abs(wide, out=magnitudes).view(into.shape), -1, out=scale)
            scale.div_(levels).clamp_(min=1e-30)
            into.copy_(wide.view(into.shape).div_(scale[..., None]).round_())
        give_back_file_pages([weight])
        return values, scales

    def unsigned(self, values: torch.Tensor) -> Any:
        """The int8 values as uint8, with 128 for zero."""
        return values.view(torch.uint8).bitwise_xor_(128)
