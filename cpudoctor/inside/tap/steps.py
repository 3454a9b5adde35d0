"""Finds a program's steps: optimizer steps, else outermost calls of a model."""

from __future__ import annotations

import importlib
import sys
import threading
from types import FrameType
from typing import Any, Callable

from .calls import compiling_test, intercept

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

    def layer(self, call: Any, module: Any, arguments: Any, keywords: Any) -> Any:
        """Makes a call of a module within another."""
        return call(module, *arguments, **keywords)

    def optimizer_made(self, optimizer: Any) -> None:
        pass

    def optimizer_begins(self, optimizer: Any) -> None:
        pass

    def optimizer_ends(self, optimizer: Any) -> None:
        pass


class Steps:
    """Follows one thread at a time: a call that overlaps another thread's is passed over."""

    def __init__(self, torch: Any, listener: Listener) -> None:
        self.kind: str | None = None
        self._torch, self._listener = torch, listener
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._called: set[int] = set()
        self._patience = 0
        self._stepping: FrameType | None = None
        self._lead: int | None = None
        self._others: set[int] = set()
        self._compiling = compiling_test(torch)
        self._backward_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)
        hooks = importlib.import_module("torch.optim.optimizer")
        self._undo = [
            intercept(torch, torch.nn.Module, "__call__", self._call),
            intercept(torch, torch.optim.Optimizer, "__init__", self._made),
            hooks.register_optimizer_step_pre_hook(self._before_step).remove,
            hooks.register_optimizer_step_post_hook(self._after_step).remove,
        ]

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _call(self, call: Any, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        me = threading.get_ident()
        if self._owner == me:
            return self._listener.layer(call, module, arguments, keywords)
        # A checkpointed layer runs again during the backward pass.
        if self._backward_task() >= 0 or not self._lock.acquire(blocking=False):
            return call(module, *arguments, **keywords)
        try:
            self._owner = me
            if self.kind != OPTIMIZER and self._is_model(module):
                self._model_begins(id(module))
            return self._listener.model(lambda: call(module, *arguments, **keywords), module)
        finally:
            self._owner = None
            self._lock.release()

    def _is_model(self, module: Any) -> bool:
        """Not a loss or a transform. Quantized and frozen models keep their weights elsewhere."""
        if isinstance(module, self._torch.jit.ScriptModule):
            return True
        return any(
            any(weight is not None for weight in part._parameters.values())
            or "_packed_params" in part._modules
            or "_packed_params" in vars(part)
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
