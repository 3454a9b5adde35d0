"""Prepares engines, one at a time, on a thread of its own while the program goes on."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import time
import weakref
from typing import Any, Callable, Sequence

import torch

from ....core.failures import reraise_foreign, suppress_ours, swallow
from ....core.machine.usage import anonymous_memory, give_memory_back
from ...engine_calls import engine_set_ups
from ...weak import ByIdentity
from .. import outcomes as why
from ..context import Context
from ..numerics import Errors
from . import live
from .base import Engine, Runner, Variant
from .graph import Graph
from .lowering.program import Unsupported

# An engine may hold a packed copy of the weights, and another while it makes that.
_COPIES = 2
# An engine's native code cannot be stopped, but after this long nothing waits for it.
_MAX_SECONDS, _POLL_SECONDS = 60.0, 0.02


class Candidate:
    """A variant to be prepared and timed. When it `is_ready`, it has a runner or a failure."""

    def __init__(self, variant: Variant, errors: Errors) -> None:
        self.variant, self.errors = variant, errors
        self.runner: Runner | None = None
        self.failure = ""
        self.is_ready = False
        # Whether the weights changed while the engine was copying them.
        self.is_stale = False
        self.deadline = time.monotonic() + _MAX_SECONDS
        # What preparing it has taken.
        self.seconds, self.is_counted = 0.0, False
        # What the process grew by, without the pages of files.
        self.memory: int | None = None
        # Against torch, once that is known.
        self.speedup: float | None = None

    @property
    def has_passed(self) -> bool:
        """Whether its results have been compared, and are within the tolerance so far."""
        return bool(self.errors.calls) and self.errors.excess <= 1

    @property
    def uncounted_seconds(self) -> float:
        return 0 if self.is_counted else self.seconds

    @property
    def is_over(self) -> bool:
        """Whether there is nothing more to wait for."""
        return self.is_ready or time.monotonic() > self.deadline


class BackgroundCompiler:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._starting = threading.Lock()
        # The thread that prepares, and when it is given up.
        self._thread: threading.Thread | None = None
        self._deadline = 0.0
        self._made: ByIdentity[weakref.ref[Candidate]] = ByIdentity()
        self._working = context.budget.engines_coming
        # An engine's threads do not exist in a forked child, which must prepare its graphs anew.
        self.forks = 0
        self.obstacle: why.Reason | None = None
        # The engines that would wait for the parent's threads even then, and those that will.
        self.lost_in_fork: set[str] = set()
        self._with_own_threads: set[str] = set()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._in_child)

    @property
    def is_busy(self) -> bool:
        return bool(self._thread and time.monotonic() < self._deadline)

    def start(self, engine: Engine, graph: Graph, owner: Any, candidate: Candidate) -> bool:
        """False if it is busy. Graphs with the same `owner` share their copies of weights."""
        if not engine.survives_fork:
            self._with_own_threads.add(engine.name)
        self._made[candidate] = weakref.ref(candidate)
        work = functools.partial(self._prepare, engine, graph, owner, candidate)
        if not engine.needs_program:
            work()  # within the capture, which has its own thread and time limit
            return True
        with self._starting:
            if self.is_busy:
                return False
            self._deadline = candidate.deadline = time.monotonic() + _MAX_SECONDS
            # No daemon: the interpreter must not shut down under an engine's native code.
            self._thread = threading.Thread(target=work, name="cpudoctor", daemon=False)
            try:
                self._thread.start()
            except RuntimeError as error:
                reraise_foreign(error)
                candidate.failure = failure(candidate.variant, error)
                candidate.is_ready, self._thread = True, None
        return True

    def beside(self, work: Callable[[], Any]) -> threading.Thread | None:
        """Starts other work that no request should wait for. None if there is no thread for it."""

        def run() -> None:
            self._working.append(None)
            try:
                work()
            finally:
                self._working.pop()

        thread = threading.Thread(target=run, name="cpudoctor", daemon=False)
        with suppress_ours(RuntimeError):
            thread.start()
            return thread
        return None

    def wait(self) -> None:
        while self.is_busy:
            time.sleep(_POLL_SECONDS)

    def require_room(self, size: int) -> None:
        self._context.store.require_room(_COPIES * size)

    def drop_other_copies(self, graph: Graph, owner: Any) -> None:
        """The boosts of single layers have no more use for theirs."""
        self._context.store.forget(graph.weights.values(), unless=owner)
        give_memory_back()

    def discard(self, candidate: Candidate) -> None:
        candidate.runner = None
        self._context.store.release(id(candidate))
        give_memory_back()

    def _prepare(self, engine: Engine, graph: Graph, owner: Any, candidate: Candidate) -> None:
        give_memory_back()
        store, began, before = self._context.store, time.perf_counter(), None
        engine_set_ups().append(engine.name)

        def keep(key: str, weight: torch.Tensor, make: Any) -> Any:
            return store.copy(owner, (key, weight.data_ptr()), id(candidate), [weight], make)

        try:
            graph.without_file_pages(engine.load)
            before = anonymous_memory()
            store.adopt()
            self.require_room(graph.size)
            with torch.no_grad():
                is_live = candidate.variant.recipe == live.RECIPE
                given = live.view(graph) if is_live else graph, candidate.variant, keep
                runner = graph.without_file_pages(lambda: engine.prepare(*given))
            candidate.is_stale = not (is_live or graph.tracked.are_in(graph.weights))
            candidate.runner = functools.partial(_first_run, weakref.ref(candidate), graph, runner)
        except why.Declined as error:
            candidate.failure = (error.reason or why.NO_MEMORY).text
        except Unsupported as error:
            candidate.failure = str(error)
        except Exception as error:
            swallow(error)
            candidate.failure = failure(candidate.variant, error)
        finally:
            give_memory_back()
            after = anonymous_memory()
            candidate.memory = max(0, after - before) if after and before else None
            candidate.seconds, candidate.is_ready = time.perf_counter() - began, True
            engine_set_ups().append(engine.name)
            if self._thread is threading.current_thread():
                self._thread = None

    def _in_child(self) -> None:
        self.forks += 1
        self.lost_in_fork = set(self._with_own_threads)
        if self._thread or self._working:
            self.obstacle = why.FORKED_ENGINE
        for reference in self._made.values():
            # Freeing one would join its threads.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(reference()))


def _first_run(
    owner: weakref.ref[Candidate], graph: Graph, runner: Runner, inputs: Sequence[Any]
) -> Any:
    """An engine may pack its weights only when it knows the shapes."""
    give_memory_back()
    before, candidate = anonymous_memory(), owner()
    outputs = graph.without_file_pages(lambda: runner(inputs))
    give_memory_back()
    if candidate and candidate.runner:
        candidate.runner = runner
        if before and candidate.memory is not None:
            candidate.memory += max(0, (anonymous_memory() or 0) - before)
    return outputs


def failure(variant: Variant, error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    lines: Sequence[str] = str(error).strip().splitlines() or [repr(error)]
    return f"{variant.engine} failed ({' '.join(lines[-1].split())[:200]})"


def overdue(variant: Variant) -> str:
    return f"{variant.engine} took more than {_MAX_SECONDS:g} s to prepare it"
