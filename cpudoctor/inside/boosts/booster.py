"""Turns boosts on. Modules are never altered, so their copies and checkpoints are plain torch:
the boosts step in where a module is called."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Iterable

from ...core.plan import boosts
from ..tap.calls import intercept
from . import bf16, compiled
from .base import Context, Handler, shared_state
from .kernels import fused_optimizer
from .kernels.channels_last import ChannelsLast
from .kernels.fused_gelu import Gelu
from .kernels.onednn_linear import Linear
from .kernels.tied_embedding import TiedEmbedding
from .weights import aligned as aligned_weights


class Booster:
    """One for each set of boosts."""

    def __init__(self, torch: Any, names: frozenset[str]) -> None:
        self._context = context = Context(torch)
        context.names.update(names)
        self.everywhere = False
        self._handlers: dict[int, Handler | None] = {}
        self._weights: set[int] = set()
        self._layers: list[Any] = []
        if names & {boosts.CHANNELS_LAST, boosts.FOLD, boosts.PREPACKED}:
            self._layers.append(ChannelsLast(context))
        if names & {boosts.LINEAR, boosts.PREPACKED}:
            self._layers.append(Linear(context))
        if boosts.GELU in names:
            self._layers.append(Gelu(context))
        self._tied = TiedEmbedding(context) if boosts.TIED in names else None
        if boosts.FUSED in names:
            fused_optimizer.install(context, lambda p: self.everywhere or id(p) in self._weights)
        if names - {boosts.FUSED}:
            intercept(torch, torch.nn.Module, "__call__", self._call)

    def adopt(self, model: Any) -> None:
        """Boosts this model, and the optimizers of its weights."""
        for weight in model.parameters():
            if id(weight) not in self._weights:
                self._weights.add(id(weight))
                weakref.finalize(weight, self._weights.discard, id(weight)).atexit = False
        self._meet(model)

    def _call(self, call: Any, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        tracing = self._context.torch._C._get_tracing_state
        if self.everywhere and id(module) not in self._handlers and not tracing():
            self._meet(module)
        handler = self._handlers.get(id(module))
        # While tracing, even a size is a tensor.
        if handler is None or tracing():
            return call(module, *arguments, **keywords)
        plain = functools.partial(call, module, *arguments, **keywords)
        return handler(plain, module, arguments, keywords)

    def _meet(self, model: Any) -> None:
        context = self._context
        self._remember(model)
        with contextlib.suppress(Exception):
            if boosts.ALIGNED in context.names:
                aligned_weights.align(context, model)
        with contextlib.suppress(Exception):
            for module in model.modules():
                self._remember(module)
                handlers = (boost.handler_for(module) for boost in self._layers)
                self._handlers[id(module)] = next(filter(None, handlers), None)
            for key, training in (self._tied.handlers(model) if self._tied else {}).items():
                self._handlers[key] = functools.partial(
                    self._by_mode, training, self._handlers[key]
                )
            for name, boost in ((boosts.COMPILE, compiled), (boosts.BF16, bf16)):
                if name in context.names and next(model.parameters(), None) is not None:
                    self._handlers[id(model)] = boost.handler(context, self._handlers[id(model)])

    def _by_mode(self, training: Handler, inference: Handler | None, plain: Any, *call: Any) -> Any:
        handler = training if self._context.torch.is_grad_enabled() else inference
        return handler(plain, *call) if handler else plain()

    def _remember(self, module: Any) -> None:
        if id(module) not in self._handlers:
            self._handlers[id(module)] = None
            weakref.finalize(module, self._handlers.pop, id(module), None).atexit = False


def booster(torch: Any, names: Iterable[str]) -> Booster:
    """Names from a later release are passed over."""
    known = frozenset(names).intersection(boosts.BOOSTS)
    running: dict[frozenset[str], Booster] = shared_state().setdefault("boosters", {})
    if known not in running:
        running[known] = Booster(torch, known)
    return running[known]
