"""Runs the model under bfloat16 autocast, on a CPU that has instructions for it."""

from __future__ import annotations

from typing import Any, Callable

from ...core.machine.detect import read_machine
from ...core.machine.host import Host
from ...core.plan.boosts import BF16
from .base import Context, Handler


def handler(context: Context, inner: Handler | None) -> Handler | None:
    torch = context.torch
    # A plan may have come from another machine.
    if not read_machine(Host()).isa.get("bf16"):
        return inner

    def widened(value: Any) -> Any:
        half = isinstance(value, torch.Tensor) and value.dtype is torch.bfloat16
        return value.float() if half else value

    def call(plain: Callable[[], Any], model: Any, arguments: Any, keywords: Any) -> Any:
        if not (context.may_change_kernels() and context.is_plain(next(model.parameters(), None))):
            return plain()
        with torch.autocast("cpu", torch.bfloat16):
            result = inner(plain, model, arguments, keywords) if inner else plain()
        context.acted(BF16)
        return torch.utils._pytree.tree_map(widened, result)

    return call
