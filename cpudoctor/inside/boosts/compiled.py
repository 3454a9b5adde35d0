"""Runs the model through torch.compile. That takes a minute and can lose, so `tune` decides."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ..tap.torch_compat import private
from .base import Boost, Handler
from .outcomes import Reason

_NEW_HOOKS = Reason("a hook was added or removed after the model was compiled")
_FAILED = Reason("torch.compile failed", "install a C++ compiler, such as g++")
_NO_GRAPH = Reason("torch.compile found nothing to compile", rank=0)


class _Model:
    def __init__(self) -> None:
        self.compiled: Callable[..., Any] | None = None
        self.hooks: list[Any] = []
        self.has_failed = False


class Compile(Boost):
    name = "compile"
    effect = "the model was compiled"
    by_hand = "model = torch.compile(model)"
    needs_tuning = True
    needs = ("backward_pass",)

    def model(self, module: Any) -> Handler | None:
        if private.is_compiled(module) or next(module.parameters(), None) is None:
            return None
        return functools.partial(self._call, _Model())

    def _call(
        self, state: _Model, plain: Callable[[], Any], model: Any, arguments: Any, keywords: Any
    ) -> Any:
        # A checkpointed layer that runs again must save the same tensors as the first time.
        if private.backward_pass() >= 0:
            return plain()
        outcomes, hooks = self._context.outcomes, _hooks(model)
        if state.compiled is None and not state.has_failed:
            state.compiled, state.hooks = self._compile(), hooks
            state.has_failed = state.compiled is None
        # Compiled code does not notice a new hook, and would skip it.
        obstacle = self._context.watched() or (_NEW_HOOKS if hooks != state.hooks else None)
        if state.compiled and not obstacle:
            before = private.graphs_compiled()
            try:
                result = state.compiled(model, arguments, keywords)
            except private.backend_failed:
                state.compiled, state.has_failed = None, True
            else:
                if private.graphs_compiled() > before:
                    outcomes.act(self.name)
                outcomes.step_aside([self.name], _NO_GRAPH)
                return result
        outcomes.step_aside([self.name], obstacle or _FAILED)
        return plain()

    def _compile(self) -> Any:
        # The compiler skips a function of torch's own, and limits the graphs of one code object.
        call = private.call_with_hooks

        def run(model: Any, arguments: Any, keywords: Any) -> Any:
            return call(model, *arguments, **keywords)

        run.__code__ = run.__code__.replace()
        try:
            private.require("backend_failed")
            # Dropout then draws the same numbers as it does in plain torch.
            return self._torch.compile(run, options={"fallback_random": True})
        except Exception:  # not for this Python or system
            return None


def _hooks(model: Any) -> list[Any]:
    """Each hook has a number of its own."""
    tables = [table for part in model.modules() for table in private.hooks(part)]
    return [number for table in (*tables, *private.global_hooks()) for number in table]
