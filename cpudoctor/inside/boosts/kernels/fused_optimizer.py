"""Runs Adam, AdamW, SGD and Adagrad with their fused kernels, where the user made no choice.

The choice is made at each step and never stored, so the optimizer's state stays as it was.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable

from ....core.plan.boosts import FUSED
from ...tap.calls import intercept
from ..base import Context

_KINDS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "adagrad": "Adagrad"}
_REFUSALS = ("differentiable", "capturable", "has_complex", "has_sparse_grad")


def install(context: Context, covers: Callable[[Any], bool]) -> None:
    for name in _KINDS:
        module = sys.modules.get("torch.optim." + name)
        if hasattr(module, name) and _has_kernel(context.torch, name):
            intercept(context.torch, module, name, functools.partial(_step, context, covers))


def could_fuse(torch: Any, optimizer: Any) -> bool:
    """Whether `fused=True` would work for this optimizer, and is not given."""
    name = next(
        (n for n, kind in _KINDS.items() if type(optimizer) is getattr(torch.optim, kind)), ""
    )
    return bool(name and _has_kernel(torch, name)) and all(
        not any(group.get(key) for key in ("fused", *_REFUSALS))
        and all(
            p.is_cpu and p.is_floating_point() and not (p.grad is not None and p.grad.is_sparse)
            for p in group["params"]
        )
        for group in optimizer.param_groups
    )


def _has_kernel(torch: Any, name: str) -> bool:
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::_fused_{name}_", "CPU"))
    except (AttributeError, RuntimeError):
        return False


def _step(
    context: Context, covers: Callable[[Any], bool], step: Any, /, *lists: Any, **options: Any
) -> Any:
    fits = False
    with contextlib.suppress(Exception):
        fits = _fits(context, lists, options) and any(map(covers, lists[0]))
    if not fits:
        return step(*lists, **options)
    result = step(*lists, **{**options, "fused": True})
    # Autograd must still notice that a weight which it saved has changed.
    for weight in lists[0]:
        context.torch.autograd.graph.increment_version(weight)
    context.acted(FUSED)
    return result


def _fits(context: Context, lists: Any, options: dict[str, Any]) -> bool:
    """`lists` are the weights, their gradients, and each kind of state."""
    torch = context.torch
    chosen = options.get("fused", False) is not None or options.get("foreach") is not None
    if chosen or any(options.get(key) for key in _REFUSALS) or torch._C._get_tracing_state():
        return False
    if any(isinstance(value, torch.Tensor) for value in options.values()):
        return False
    # Plain SGD is one pass as it is.
    if options.get("momentum") == 0:
        return False
    for weight, *others in zip(*filter(None, lists)):
        if not (context.is_plain(weight) and _is_dense(torch, weight)):
            return False
        # The kernel walks all of a weight's tensors as flat arrays. Scalars count the steps.
        for other in others:
            if not context.is_plain(other):
                return False
            flat = other.is_contiguous() and weight.is_contiguous()
            if other.dim() and not (flat or other.stride() == weight.stride()):
                return False
    return True


def _is_dense(torch: Any, weight: Any) -> bool:
    return bool(weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
