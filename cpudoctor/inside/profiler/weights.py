"""Weights that make the operators which read them slow."""

from __future__ import annotations

from typing import Any

_ALIGNMENT = 64
_SAMPLE = 4096
_SMALLEST = 1024


def faults(torch: Any, module: Any) -> dict[str, Any]:
    """Of the module's own weights."""
    found: dict[str, Any] = {}
    for weight in module.parameters(recurse=False):
        plain = type(weight) is torch.nn.Parameter and weight.layout == torch.strided
        if not plain or weight.device.type != "cpu" or not weight.is_floating_point():
            continue
        weight = weight.detach()
        if weight.dim() > 1 and weight.numel() >= _SMALLEST:
            if weight.data_ptr() % _ALIGNMENT:
                found["misaligned"] = True
            if not _is_dense(torch, weight):
                found["strided"] = True
        # Half precision is widened before any arithmetic, which makes it normal.
        if weight.numel() and weight.dtype != torch.float16 and weight.element_size() > 1:
            # An odd step does not keep to one column.
            places = torch.arange(0, weight.numel(), weight.numel() // _SAMPLE | 1, device="cpu")
            sample = weight.take(places).abs()
            share = float(((sample > 0) & (sample < torch.finfo(weight.dtype).tiny)).float().mean())
            if share:
                found["denormal"] = max(share, found.get("denormal", 0))
    return found


def _is_dense(torch: Any, weight: Any) -> bool:
    """A matrix product reads a transposed matrix, or some of a wider one's columns, in place."""
    if weight.dim() == 2:
        return 1 in weight.stride()
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = layouts.get(weight.dim(), torch.contiguous_format)
    return bool(weight.is_contiguous() or weight.is_contiguous(memory_format=layout))
