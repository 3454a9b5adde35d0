"""Runs a GELU that is spelt out with tanh, in eight operators, as torch's single one."""

from __future__ import annotations

import dis
from typing import Any, Callable

from ....core.plan.boosts import GELU
from ..base import Context, Handler

# Code that uses no other name, and no branch, depends on its input alone and changes nothing.
_ARITHMETIC = frozenset(("torch", "math", "tanh", "sqrt", "pow", "pi"))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Gelu:
    def __init__(self, context: Context) -> None:
        self._context, self._torch = context, context.torch
        self._known: dict[Any, bool] = {}

    def handler_for(self, module: Any) -> Handler | None:
        forward = getattr(type(module), "forward", None) if not module._modules else None
        code = getattr(forward, "__code__", None)
        if code is None or "tanh" not in code.co_names:
            return None
        if forward not in self._known:
            self._known[forward] = self._is_gelu(forward)
        return self._call if self._known[forward] else None

    def _is_gelu(self, forward: Any) -> bool:
        """By what it computes, whatever it is called."""
        torch, code = self._torch, forward.__code__
        branches = any("JUMP" in step.opname for step in dis.get_instructions(code))
        if (
            branches
            or code.co_argcount != 2
            or code.co_freevars
            or set(code.co_names) - _ARITHMETIC
        ):
            return False
        points = torch.linspace(-12, 12, 257, dtype=torch.float64, device="cpu")
        probe, expected = points.clone(), torch.nn.functional.gelu(points, approximate="tanh")
        try:
            alike = torch.allclose(forward(None, probe), expected, rtol=0, atol=1e-7)
        except Exception:
            return False
        return bool(alike and torch.equal(probe, points))

    def _call(self, plain: Callable[[], Any], module: Any, arguments: Any, keywords: Any) -> Any:
        context, torch = self._context, self._torch
        everyones = torch.nn.modules.module
        hooked = any(
            getattr(module, name) or getattr(everyones, "_global" + name) for name in _HOOKS
        )
        if hooked or keywords or len(arguments) != 1 or "forward" in vars(module):
            return plain()
        ours = self._known.get(type(module).forward) and context.is_plain(arguments[0])
        if not (ours and context.may_change_kernels()):
            return plain()
        context.acted(GELU)
        return torch.nn.functional.gelu(arguments[0], approximate="tanh")
