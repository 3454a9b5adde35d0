"""How much of the memory grows with the batch."""

from __future__ import annotations

import weakref
from types import FrameType
from typing import Any, Iterable

import torch

from ....core.machine.usage import heap_use, resident_memory
from ....core.stacks import Line
from ...engine_calls import engine_set_ups
from ..values import variables
from .census import copies_of_weights

# In copies of the largest activation. A loss's backward pass makes two. Before the forward pass has
# ended, the logits and their logarithms are yet to come, and the program may drop the logits.
_IN_BACKWARD, _YET_TO_COME = 2, 3.5


class _Step:
    """From a model's call to the backward pass, or else to the call's end."""

    def __init__(self, module: torch.nn.Module, first: torch.Tensor, line: Line | None) -> None:
        self.module, self.line, self.trains = weakref.ref(module), line, torch.is_grad_enabled()
        self.rows, self.values = len(first), first.numel()
        parts = list(module.modules())
        kinds = torch.nn.RNNBase, torch.nn.TransformerEncoder, torch.nn.TransformerDecoder
        recurrent = (part for part in parts if isinstance(part, kinds))
        inner = (vars(one) for part in recurrent for one in part.modules())
        self.is_batch_first = all(one.get("batch_first", True) for one in inner)
        heads = [part.out_features for part in parts if type(part) is torch.nn.Linear]
        positions = self.rows if first.is_floating_point() else self.values
        # The bytes of the largest result. The logits may never leave the model.
        self.largest = 4 * positions * sum(heads[-1:])
        self.resident, self.in_use = resident_memory() or 0, _in_use()
        # What it had saved when its backward pass began.
        self.saved: int | None = None


class Batches:
    def __init__(self) -> None:
        self._present: _Step | None = None
        self._largest: _Step | None = None
        # Whether a call with gradients has not had its backward pass yet.
        self.has_graph = False

    def calling(self, module: torch.nn.Module, inputs: list[Any], line: Line | None) -> None:
        trains, best = torch.is_grad_enabled(), self._largest
        if trains and self.has_graph:
            return
        self.has_graph = self.has_graph or trains
        first = next((tensor for _, tensor in inputs if tensor.dim() > 1), None)
        if first is None or (best and best.saved is not None and not trains):
            self._present = None
        elif best is None or first.numel() > best.values or trains > best.trains:
            self._present = self._largest = _Step(module, first, line)
        elif first.numel() == best.values:
            self._present = best

    def called(self, outputs: Iterable[torch.Tensor]) -> None:
        step = self._present
        if step and step.saved is None:
            dense = (one for one in outputs if one.layout is torch.strided and not one.is_nested)
            step.largest = max([step.largest, *(one.numel() * one.element_size() for one in dense)])

    def differentiating(self) -> None:
        step, self.has_graph = self._present, False
        if step and step.saved is None:
            step.saved = max(0, _in_use() - step.in_use)

    def progress(self, frames: Iterable[FrameType]) -> float:
        """`frames` has the innermost first."""
        step = self._largest
        is_needed = step and step.trains and step.saved is None
        return _progress(step.module(), frames) if step and is_needed else 1.0

    def figures(self, activations: int, progress: float | None, asked: int) -> Any:
        """`activations` are those at the peak. `progress` is given for a step that may not end, and
        `asked` is the allocation that has failed in it."""
        step = self._largest
        # An engine's memory does not show which part of it grows with the batch.
        if step is None or (engine_set_ups() and not step.trains):
            return None
        if step.saved is not None:
            size = max(activations, step.saved + _IN_BACKWARD * step.largest)
        elif not progress:
            size = activations
        else:
            so_far, largest = max(0, (resident_memory() or 0) - step.resident), step.largest
            size = int(so_far / progress + _YET_TO_COME * max(asked, largest))
        return {
            "rows": step.rows,
            "is_batch_first": step.is_batch_first,
            "bytes": size,
            "trains": step.saved is not None or bool(progress and step.trains),
            "line": step.line,
        }


def _in_use() -> int:
    heap = heap_use()
    return (heap.used if heap else resident_memory() or 0) - copies_of_weights()


def _progress(model: torch.nn.Module | None, frames: Iterable[FrameType]) -> float:
    """The share of the model's layers that come before the one that is running."""
    order = {id(part): at for at, part in enumerate(model.modules())} if model is not None else {}
    for frame in frames:
        at = frame.f_code.co_name == "forward" and order.get(id(variables(frame).get("self")))
        if at:
            return (at + 1) / len(order)
    return 1.0
