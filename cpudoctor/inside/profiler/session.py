"""Divides what the recorder sees into steps and modules, and leaves out loading and warm-up."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections import deque
from time import perf_counter
from typing import Any, Callable, Iterator

from ...core.machine.usage import read_usage
from ..tap import steps
from ..tap.calls import tap
from ..tap.torch_compat import private
from .clues import Clues
from .recorder import FORWARD, OPTIMIZER, OTHER, Recorder
from .reuse import Reuse

# Distances between uses are taken in the first steps only, since that is slow.
_REUSE_STEPS = 1
_RECENT_STEPS, _MOST_MARKS = 101, 100_000


class Session(steps.Listener):
    def __init__(self, torch: Any, after_step: Callable[[bool], None] = lambda _: None) -> None:
        self._torch, self._after_step = torch, after_step
        private.require("dispatch_modes", "pop_mode", "loader_iterator", "own_weights", "children")
        self._recorder = Recorder(torch)
        self._call_seconds, self._unseen_seconds = self._recorder.calibrate()
        # By id, as not every module has a hash.
        self._names: dict[int, str] = {}
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_gradients = torch.is_grad_enabled
        self._next_node: Any = private.get("next_node_number")
        self._thread = threading.current_thread()
        self._clues = Clues(torch)
        self._warm = False
        self._reset_totals()
        self._begin_step()

    def open(self) -> None:
        torch, data = self._torch, self._torch.utils.data
        self._steps = steps.Steps(torch, self)
        self._undo = [
            self._steps.close,
            *self._clues.watch(),
            tap(torch).intercept(data.DataLoader, "__iter__", self._wait),
            tap(torch).intercept(private.loader_iterator, "__next__", self._wait),
        ]
        self._recorder.mode.__enter__()

    def close(self) -> None:
        self._recorder.paused = True
        while self._undo:
            self._undo.pop()()
        # Another mode may stand on ours. Paused, ours only passes calls on.
        stack = private.dispatch_modes()
        if stack and stack[-1] is self._recorder.mode:
            self._recorder.mode.__exit__(None, None, None)

    def start_afresh(self) -> None:
        """For a forked child, whose parent reports what came before."""
        self._recorder.forget()
        self._thread = threading.current_thread()
        self._warm = False
        self._reset_totals()
        self._begin_step()

    # Steps.

    def begin(self, kind: str) -> None:
        if kind == steps.FORWARD:
            self._clues.loading(cell.facts for cell in self._recorder.cells.values())
            self._recorder.forget()
        else:
            self._warm = False
            self._end_step()
            self._after_step(False)
        self._begin_step()

    def step(self, settled: bool) -> None:
        self._end_step()
        self._after_step(settled)
        self._begin_step()

    def _reset_totals(self) -> None:
        self.steps = 0
        self._seconds = self._own = self._waited = 0.0
        self._recent: deque[list[float]] = deque(maxlen=_RECENT_STEPS)
        self._only_warm_up = False

    def _begin_step(self) -> None:
        recorder = self._recorder
        if self.steps < _REUSE_STEPS or self._only_warm_up:
            recorder.reuse = recorder.reuse or Reuse(self._torch)
        else:
            recorder.reuse = None
        del recorder.first_nodes[:], recorder.node_modules[:]
        recorder.own_seconds = self._waiting = self._model_ended = 0.0
        self._usage, self._began = _usage(), perf_counter()

    def _end_step(self, ended: float | None = None) -> None:
        """With `ended`, what came after the model's work is left out."""
        recorder, seconds = self._recorder, (ended or perf_counter()) - self._began
        usage = [now - before for now, before in zip(_usage(), self._usage)]
        # The warm-up is kept until there is a better step.
        if self._only_warm_up or not self._warm:
            self._reset_totals()
            for cell in recorder.cells.values():
                cell.kept_calls, cell.kept_seconds = 0, 0.0
        self._only_warm_up, self._warm = not self._warm, True
        calls = 0
        for cell in recorder.touched:
            calls += cell.calls
            if not (ended and cell.phase == OTHER):
                cell.kept_calls += cell.calls
                cell.kept_seconds += cell.seconds
            cell.calls, cell.seconds = 0, 0.0
        del recorder.touched[:]
        self.steps += 1
        self._seconds += seconds
        self._own += recorder.own_seconds + calls * self._unseen_seconds
        self._waited += self._waiting
        self._recent.append(usage)
        if self._only_warm_up:
            self._inspect()

    @property
    def measured_steps(self) -> int:
        return 0 if self._only_warm_up else self.steps

    def finish(self) -> None:
        """Takes in the last step, if it is whole or there is no other."""
        ended = self._model_ended and max(self._model_ended, self._recorder.backward_ended)
        if not self.steps or (self._steps.kind == steps.FORWARD and ended):
            self._end_step(ended or None)

    # Modules and optimizers.

    def model(self, call: Callable[[], Any], module: Any) -> Any:
        recorder = self._recorder
        if recorder.paused:
            return call()
        with contextlib.suppress(Exception):
            if id(module) not in self._names:
                self._name(tap(self._torch).root(module))
        phase, recorder.phase = recorder.phase, FORWARD
        try:
            with self._in_this_thread():
                result = self.layer(call, module)
        finally:
            recorder.phase = phase
        self._model_ended = perf_counter()
        return result

    def layer(self, call: Callable[[], Any], module: Any) -> Any:
        recorder, marking = self._recorder, self._next_node and self._has_gradients()
        outer, recorder.module = recorder.module, self._names.get(id(module), recorder.module)
        if marking:
            self._mark()
        try:
            return call()
        finally:
            recorder.module = outer
            if marking:
                self._mark()

    def _mark(self) -> None:
        recorder = self._recorder
        if len(recorder.first_nodes) < _MOST_MARKS:
            recorder.first_nodes.append(self._next_node())
            recorder.node_modules.append(recorder.module)

    def _name(self, model: Any) -> None:
        root, names, modules = type(model).__name__, self._names, self._modules
        self._clues.model(model)
        for path, module in model.named_modules():
            if id(module) not in names:
                weakref.finalize(module, names.pop, id(module), None).atexit = False
            names[id(module)], modules[id(module)] = f"{root}.{path}" if path else root, module

    def optimizer_made(self, optimizer: Any) -> None:
        self._clues.optimizer(optimizer, is_stepping=False)

    def optimizer_begins(self, optimizer: Any) -> None:
        self._recorder.phase = OPTIMIZER
        self._clues.optimizer(optimizer, is_stepping=True)
        if threading.current_thread() is not self._thread:
            self._clues.facts["other_thread"] = True

    def optimizer_ends(self, optimizer: Any) -> None:
        self._recorder.phase = OTHER

    @contextlib.contextmanager
    def _in_this_thread(self) -> Iterator[None]:
        """A mode belongs to one thread, and a server calls its model from others."""
        if threading.current_thread() is self._thread:
            yield
        else:
            with self._recorder.mode:
                yield

    # Time that is not the model's.

    def _wait(self, call: Any, source: Any) -> Any:
        recorder = self._recorder
        if recorder.paused or threading.current_thread() is not self._thread:
            return call(source)
        began = perf_counter()
        try:
            with self._unobserved():
                return call(source)
        finally:
            self._waiting += perf_counter() - began
            self._clues.batches(source)

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        """Off the stack if possible, since even a paused mode slows small operators down."""
        recorder, stack = self._recorder, private.dispatch_modes()
        paused, recorder.paused = recorder.paused, True
        on_top = stack and stack[-1] is recorder.mode
        if on_top:
            private.pop_mode()
        try:
            yield
        finally:
            if on_top:
                private.push_mode(recorder.mode)
            recorder.paused = paused

    def _inspect(self) -> None:
        with self._unobserved():
            for key, module in list(self._modules.items()):
                self._clues.weights(self._names.get(key, ""), module)

    def results(self) -> dict[str, Any]:
        signatures: dict[int, dict[str, Any]] = {}
        for cell in list(self._recorder.cells.values()):
            if cell.kept_calls:
                row = signatures.setdefault(id(cell.facts), {**cell.facts, "cells": []})
                row["cells"].append([cell.phase, cell.module, cell.kept_calls, cell.kept_seconds])
        return {
            "python": sys.executable,
            "torch": str(self._torch.__version__),
            "threads": self._torch.get_num_threads(),
            "step_kind": self._steps.kind,
            "steps": self.steps,
            "only_warm_up": self._only_warm_up,
            "seconds": self._seconds,
            "own_seconds": self._own,
            "data_seconds": self._waited,
            "call_seconds": self._call_seconds,
            "usage": list(self._recent),
            "operators": list(signatures.values()),
            **self._clues.results(),
        }


def _usage() -> list[float]:
    """Page faults, and seconds in the kernel and in all."""
    usage = read_usage()
    return [usage.minor_faults, usage.kernel_seconds, usage.cpu_seconds] if usage else []
