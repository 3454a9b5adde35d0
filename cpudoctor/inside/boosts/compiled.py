"""Runs the model through torch.compile. That takes a minute and can lose, so `tune` decides."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ...core.plan.boosts import COMPILE
from .base import Context, Handler


def handler(context: Context, fallback: Handler | None) -> Handler:
    torch = context.torch
    state: dict[str, Any] = {}

    def call(plain: Callable[[], Any], model: Any, arguments: Any, keywords: Any) -> Any:
        if not state:
            state["compiled"] = _compile(torch, model)
        if state["compiled"]:
            try:
                result = state["compiled"](*arguments, **keywords)
                context.acted(COMPILE)
                return result
            except torch._dynamo.exc.BackendCompilerFailed:  # no C++ compiler, for one
                state["compiled"] = None
        return fallback(plain, model, arguments, keywords) if fallback else plain()

    return call


def _compile(torch: Any, model: Any) -> Any:
    if hasattr(model, "_orig_mod") or isinstance(model, torch.jit.ScriptModule):
        return None
    # A strong reference would keep the model for ever.
    reference = weakref.ref(model)
    try:
        compiled = torch.compile(type(model)._call_impl)
    except RuntimeError:  # not for this Python or system
        return None
    return lambda *arguments, **keywords: compiled(reference(), *arguments, **keywords)
