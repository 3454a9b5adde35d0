"""Finds a program's steps: optimizer steps, else outermost calls of a model."""

from __future__ import annotations

import importlib
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable

from .calls import ModuleListener, tap
from .torch_compat import private

FORWARD, OPTIMIZER = "forward", "optimizer"
_MOST_MODELS = 1000
# More calls than gradient accumulation takes: this optimizer is not going to step in our sight.
_PATIENCE = 200


class Listener:
    """Hears of steps. It must not raise."""

    def begin(self, kind: str) -> None:
        """The first step of this kind begins now. What came before was loading or warm-up."""

    def step(self, settled: bool) -> None:
        """One step ends and the next begins. Unless settled, an optimizer may yet take over."""

    def model(self, call: Callable[[], Any], module: Any) -> Any:
        """Makes an outermost call of a module."""
        return call()

    def layer(self, call: Callable[[], Any], module: Any) -> Any:
        """Makes a call of a module within another."""
        return call()

    def optimizer_made(self, optimizer: Any) -> None:
        pass

    def optimizer_begins(self, optimizer: Any) -> None:
        pass

    def optimizer_ends(self, optimizer: Any) -> None:
        pass


class Steps(ModuleListener):
    """Follows one thread at a time: a call that overlaps another thread's is passed over."""

    def __init__(self, torch: Any, listener: Listener) -> None:
        self.kind: str | None = None
        self._torch, self._listener = torch, listener
        self._unlock()
        self._called: set[int] = set()
        self._patience = 0
        self._stepping: FrameType | None = None
        self._lead: int | None = None
        self._others: set[int] = set()
        private.require("own_weights", "children")
        self._compiling = tap(torch).compiling
        self._backward_task = private.get("backward_pass", lambda: -1)
        hooks = importlib.import_module("torch.optim.optimizer")
        self._undo = [
            tap(torch).follow(self),
            tap(torch).intercept(torch.optim.Optimizer, "__init__", self._made),
            hooks.register_optimizer_step_pre_hook(self._before_step).remove,
            hooks.register_optimizer_step_post_hook(self._after_step).remove,
        ]
        if sys.platform != "win32":
            unlock = weakref.WeakMethod(self._unlock)
            os.register_at_fork(after_in_child=lambda: (unlock() or bool)())

    def _unlock(self) -> None:
        """A forked child lacks the thread that was in a model."""
        self._lock = threading.Lock()
        self._owner: int | None = None

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def model(self, call: Callable[[], Any], module: Any, arguments: Any, keywords: Any) -> Any:
        lock = self._lock
        # A checkpointed layer runs again during the backward pass.
        if self._backward_task() >= 0 or not lock.acquire(blocking=False):
            return call()
        try:
            self._owner = threading.get_ident()
            if self.kind != OPTIMIZER and self._is_model(module):
                self._model_begins(id(module))
            return self._listener.model(call, module)
        finally:
            self._owner = None
            lock.release()

    def layer(self, call: Callable[[], Any], module: Any, arguments: Any, keywords: Any) -> Any:
        followed = self._owner == threading.get_ident()
        return self._listener.layer(call, module) if followed else call()

    def _is_model(self, module: Any) -> bool:
        """Not a loss or a transform. Quantized and frozen models keep their weights elsewhere."""
        if isinstance(module, self._torch.jit.ScriptModule):
            return True
        return any(
            any(weight is not None for weight in private.own_weights(part).values())
            or private.is_quantized(part)
            for part in module.modules()
        )

    def _model_begins(self, model: int) -> None:
        # An encoder and a decoder make one step, which ends when one of them comes again.
        if self.kind is None:
            self.kind = FORWARD
            self._listener.begin(FORWARD)
        elif model in self._called or len(self._called) >= _MOST_MODELS:
            self._called.clear()
            self._patience -= 1
            self._listener.step(self._patience < 0)
        self._called.add(model)

    def _made(self, make: Any, optimizer: Any, /, *arguments: Any, **keywords: Any) -> None:
        make(optimizer, *arguments, **keywords)
        self._patience = _PATIENCE
        self._listener.optimizer_made(optimizer)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if self._compiling():
            return
        # One optimizer may wrap another. A step that raised has left the stack.
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self._stepping:
            frame = frame.f_back
        if frame is None:
            self._stepping = sys._getframe(1)
            self._listener.optimizer_begins(optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._compiling() or sys._getframe(1) is not self._stepping:
            return
        self._stepping = None
        self._listener.optimizer_ends(optimizer)
        # With several optimizers, the first one ends the step, until it has fallen silent.
        if self.kind != OPTIMIZER:
            self.kind, self._lead = OPTIMIZER, id(optimizer)
            self._listener.begin(OPTIMIZER)
        elif id(optimizer) == self._lead or id(optimizer) in self._others:
            self._lead = id(optimizer)
            self._others.clear()
            self._listener.step(True)
        elif len(self._others) < _MOST_MODELS:
            self._others.add(id(optimizer))
