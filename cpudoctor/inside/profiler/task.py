"""Profiles a whole program, and keeps the doctor's copy of the results fresh in case it dies."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from time import perf_counter
from typing import Any

from ..boosts.allowance import allowance
from ..outbox import Outbox
from ..tap.calls import tap
from ..tap.torch_compat import Missing, private
from .session import Session

# Of the program's time, for writing results.
_COST = 0.01


class _Task:
    def __init__(self, torch: Any, request: dict[str, Any]) -> None:
        self._outbox, self._wanted = Outbox(request["folder"]), request["steps"]
        self._due, self._active = 0.0, True
        self.session = Session(torch, self._after_step)

    def _after_step(self, settled: bool) -> None:
        steps = self.session.measured_steps
        done = settled and self._wanted and steps >= self._wanted
        if done or steps <= 1 or perf_counter() > self._due:
            began = perf_counter()
            with contextlib.suppress(Exception):
                self._outbox.write(self.session.results())
            self._due = began + (perf_counter() - began) / _COST
        if done:
            self._outbox.stop()

    def finish(self) -> None:
        if self._active:
            self._active = False
            with contextlib.suppress(Exception):
                self.session.close()
                self.session.finish()
                self._outbox.write(self.session.results())

    def in_data_worker(self, work: Any, *arguments: Any, **keywords: Any) -> Any:
        """Observed, a worker would be slower, and the program would seem to starve."""
        self._active = False
        self.session.close()
        return work(*arguments, **keywords)

    def in_child_process(self, run: Any, *arguments: Any, **keywords: Any) -> Any:
        """multiprocessing leaves through os._exit, which skips atexit."""
        try:
            return run(*arguments, **keywords)
        finally:
            self.finish()


def start(torch: Any, request: dict[str, Any]) -> None:
    from multiprocessing.process import BaseProcess

    Outbox(request["folder"]).write({})
    try:
        worker_loop = private.worker_loop
        task = _Task(torch, request)
    except Missing as error:
        Outbox(request["folder"]).write({"failure": f"the profiler is off: {error}"})
        return
    # The races then fall into the first step, which is left out.
    allowance().at_once = True
    task.session.open()
    atexit.register(task.finish)
    tap(torch).intercept(**worker_loop, around=task.in_data_worker)
    tap(torch).intercept(BaseProcess, "_bootstrap", task.in_child_process)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=task.session.start_afresh)
