"""One run of a captured graph with its images channels-last.

Only the graph's own operators see those images. An operator that could tell the layout, and the
caller, get each one in the layout that plain torch would have given it.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

from .. import accuracy
from ..capture.graph import Graph, Node, Slots
from ..capture.operators import IGNORE_LAYOUT
from ..context import Context, has_usual_strides
from ..outcomes import Declined
from .convolution import Convolution, as_convolution, as_norm

# Convolves with a stored copy of the weight, or gives None. It gets the convolution's slot too.
Packed = Callable[[int, Convolution], Any]


class ImagePass:
    def __init__(self, context: Context, norms: dict[int, Node], packed: Packed | None) -> None:
        self._context, self._torch, self._norms, self._packed = (
            context,
            context.torch,
            norms,
            packed,
        )
        # The slots whose tensors plain torch would have made with the usual strides.
        self._ours: set[int] = set()
        self._folded: set[int] = set()
        self.has_packed = False

    @property
    def has_folded(self) -> bool:
        return bool(self._folded)

    def run(self, graph: Graph, slots: Slots) -> Any:
        result = graph.run(slots, self._step, functools.partial(self._restore, graph.outputs))
        # How far NaN and infinity spread depends on the kernel, so such a call is left to torch.
        if not all(math.isfinite(t.sum()) for t in accuracy.tensors(self._torch, result)):
            raise Declined
        return result

    def _step(self, node: Node, slots: Slots) -> Any:
        if not node.reads_values:
            return node.evaluate(slots)
        if node.name == "conv2d":
            result = self._convolve(node, slots)
            if result is not None:
                self._ours.add(node.result)
                return result
        elif node.name == "batch_norm" and node.inputs[0] in self._folded:
            self._ours.add(node.result)
            return slots[node.inputs[0]]
        elif node.name in IGNORE_LAYOUT and self._may_keep_layout(node, slots):
            if node.result not in node.inputs:
                self._ours.add(node.result)
            return node.evaluate(slots)
        self._restore(node.inputs, slots)
        return node.evaluate(slots)

    def _may_keep_layout(self, node: Node, slots: Slots) -> bool:
        """Any other operand could have given the plain result a layout of its own."""
        if self._ours.isdisjoint(node.inputs):
            return False
        return all(
            self._is_image(slot, slots)
            or not isinstance(slots[slot], self._torch.Tensor)
            or (slot not in self._ours and slots[slot].dim() < 2)
            for slot in node.inputs
        )

    def _is_image(self, slot: int, slots: Slots) -> bool:
        value = slots[slot]
        fits = self._context.is_plain(value) and value.dim() == 4
        return fits and (slot in self._ours or has_usual_strides(value))

    def _convolve(self, node: Node, slots: Slots) -> Any:
        call = as_convolution(self._context, *node.operands(slots))
        if call is None or not self._is_image(node.inputs[0], slots):
            return None
        pair = self._norms.get(node.result)
        norm = as_norm(self._context, pair.keywords_in(slots), len(call.weight)) if pair else None
        result = self._packed(node.result, call._replace(norm=norm)) if self._packed else None
        self.has_packed = self.has_packed or result is not None
        if result is None:
            # Scaling the weight at every call pays only where it is smaller than the result.
            norm = norm if call.weights_an_output <= 1 else None
            result = call._replace(norm=norm).run(self._torch)
        if norm:
            self._folded.add(node.result)
        return result

    def _restore(self, wanted: tuple[int, ...], slots: Slots) -> None:
        """In the slot, so that all views of the tensor from now on share its memory."""
        for slot in self._ours.intersection(wanted):
            self._ours.remove(slot)
            if not has_usual_strides(slots[slot]):
                slots[slot] = slots[slot].clone(memory_format=self._torch.contiguous_format)
