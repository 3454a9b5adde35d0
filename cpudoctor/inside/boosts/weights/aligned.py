"""Copies weights that were mapped from a file to memory that starts on a cache line."""

from __future__ import annotations

from typing import Any

from ....core.plan.boosts import ALIGNED
from ..base import Context

_ALIGNMENT = 64


def align(context: Context, model: Any) -> None:
    torch = context.torch
    groups: dict[int, list[Any]] = {}
    for tensor in {id(t): t for t in (*model.parameters(), *model.buffers())}.values():
        dense = (
            type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        )
        if dense and tensor.is_cpu and not tensor.is_quantized and tensor.numel():
            groups.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
    moving = [
        tensor
        for group in groups.values()
        if any(tensor.data_ptr() % _ALIGNMENT for tensor in group) and _own_memory(torch, group)
        for tensor in group
    ]
    size = sum(tensor.numel() * tensor.element_size() for tensor in moving)
    if not moving or not context.has_room(size) or not context.may_change_kernels():
        return
    for tensor in moving:
        # A copy made under inference_mode could never be trained again.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.data = tensor.data.clone()
    context.acted(ALIGNED)


def _own_memory(torch: Any, group: list[Any]) -> bool:
    """Whether nothing else sees these tensors' memory: a view, or another process, would be
    left looking at the old values."""
    storage = group[0].untyped_storage()
    # One use is our own, just above.
    if storage.is_shared() or torch._C._storage_Use_Count(storage._cdata) > len(group) + 1:
        return False
    if not all(tensor.is_contiguous() and tensor.is_leaf for tensor in group):
        return False
    spans = sorted((t.data_ptr(), t.data_ptr() + t.numel() * t.element_size()) for t in group)
    return all(first[1] <= second[0] for first, second in zip(spans, spans[1:]))
