"""Samples from replays, in live processes of the user's command.

Setups that differ only in boosts and threads share a worker. A round is one timed replay, and a
worker is suspended between its rounds.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from cpudoctor.inside.timing import Order, Setting, Task, Timing, send_order
from cpudoctor.launch.inbox import open_inbox
from cpudoctor.tune import copies
from cpudoctor.tune.candidates import Space
from cpudoctor.tune.runner import KILLED, NO_MEMORY, Runner, failure
from cpudoctor.tune.trial import OUT_OF_TIME, CannotReplay, Setup, Trial, timed

_RECORDED_SECONDS, _LONG_STEP = 0.4, 0.5
# In peaks of the baseline's memory: to start a process or to copy its weights, and to begin at all.
_ROOM_TO_GROW, _ROOM_TO_BEGIN = 2, 5
_CROWDED = "there is too little memory for two copies of the command"


def can_replay(first: Trial) -> bool:
    """Whether replays can stand for this run of the baseline, which was timed in steps. They have
    no backward pass, and nothing else that happens between the model's calls."""
    trains = first.trains or first.samples.get("loss")
    return first.processes == 1 and first.in_model >= 0.5 and not trains


class _Ended(Exception):
    """A worker gave no answer."""

    def __init__(self, ending: copies.Ending) -> None:
        self.ending = ending


class _Worker:
    def __init__(self, runner: Runner, setup: Setup, task: Task, threads: int | None) -> None:
        with contextlib.ExitStack() as stack:
            self._inbox = inbox = stack.enter_context(open_inbox())
            env = runner.environment(setup.unboosted, task)(inbox)
            self._copy = copies.Copy(runner.undo.spawn, runner.command, env, inbox)
            stack.callback(self._copy.end)
            self.close = stack.pop_all().close
        self._round, self.threads = 0, threads
        self.prepared: dict[Setup, Trial] = {}

    def send(self, order: Order) -> None:
        self._round += 1
        send_order(self._inbox.folder, self._round, order)
        self._copy.suspend(False)

    def receive(self, deadline: float, tick: Callable[[], None]) -> Timing:
        """The answer to the latest order, or the sign that the worker is ready for its first."""

        def answers() -> list[Timing]:
            timings = (Timing(**found) for found in self._inbox.results())
            return [timing for timing in timings if timing.round == self._round]

        starved = copies.wait([self._copy], deadline, tick, lambda: bool(answers()))
        for timing in answers():
            # Spinning threads and data loaders would run in another worker's round.
            self._copy.suspend(True)
            return timing
        status = self._copy.status
        self.close()
        raise _Ended(self._copy.ending(status, starved))


class WorkerPool:
    """Its methods raise CannotReplay where there is memory for one process but not for several."""

    def __init__(self, runner: Runner, space: Space, first: Trial, folder: str) -> None:
        """The recorded calls are kept in `folder`."""
        self._runner, self._space, self._first = runner, space, first
        # The one that was used last comes last.
        self._workers: dict[Setup, _Worker] = {}
        wanted = max(1 + (first.cost < _LONG_STEP), round(_RECORDED_SECONDS / first.cost))
        self._task = Task(min(runner.steps, wanted), calls=os.path.join(folder, "calls"))
        self._require_room(_ROOM_TO_BEGIN)

    def prepare(self, setup: Setup, label: str, limit: float) -> Trial:
        """Starts the setup's worker and lets its boosts and engines settle, unless that is done."""
        return self._attempt(setup, label, limit, is_timed=False)

    def measure(self, setup: Setup, label: str, limit: float) -> Trial:
        return self._attempt(setup, label, limit, is_timed=True)

    def keep_only(self, setups: Iterable[Setup]) -> None:
        with contextlib.ExitStack() as stack:
            for key in self._workers.keys() - {setup.process for setup in setups}:
                stack.callback(self._workers.pop(key).close)

    def _attempt(self, setup: Setup, label: str, limit: float, is_timed: bool) -> Trial:
        left = self._runner.time_left()
        if left <= 0:
            return Trial(setup, failure=OUT_OF_TIME)
        deadline = time.monotonic() + min(limit, left)

        def receive(worker: _Worker) -> Timing:
            return worker.receive(deadline, lambda: self._runner.show(label))

        try:
            worker = self._worker(setup, receive)
            if setup not in worker.prepared:
                if setup.boosts:
                    # An engine that lacked memory because of our own copies would lose unfairly.
                    self._require_room(_ROOM_TO_GROW)
                worker.prepared[setup] = self._round(worker, setup, True, receive)
            first = worker.prepared[setup]
            if not is_timed:
                return first
            trial = self._round(worker, setup, False, receive)
            return replace(trial, error=first.error, peak_memory=first.peak_memory)
        except _Ended as ended:
            del self._workers[setup.process]
            why = failure(ended.ending, limit, left)
            if why in (NO_MEMORY, KILLED):
                raise CannotReplay(_CROWDED) from None
            return Trial(setup, failure=why if ended.ending.status != 0 else "ended early")

    def _worker(self, setup: Setup, receive: Callable[[_Worker], Timing]) -> _Worker:
        key, workers = setup.process, self._workers
        if key in workers:
            workers[key] = workers.pop(key)
            return workers[key]
        if not self._has_room(2 * _ROOM_TO_GROW):
            self.keep_only([*workers][-1:])
        self._require_room(_ROOM_TO_GROW)
        self._runner.undo.restore(job_is_alive=bool(workers))
        worker = _Worker(self._runner, setup, self._task, self._space.plan(setup).threads)
        workers[key] = worker
        receive(worker)
        return worker

    def _round(
        self, worker: _Worker, setup: Setup, warms_up: bool, receive: Callable[[_Worker], Timing]
    ) -> Trial:
        plan, began = self._space.plan(setup), time.monotonic()
        threads = None if plan.threads == worker.threads else plan.threads
        setting = Setting(threads, plan.boosts, plan.frozen_weights, plan.inference)
        worker.send(Order(setting, warms_up))
        timing = receive(worker)
        # No setup is taken to change what a step spends outside its model calls.
        cost = timing.replay_seconds + self._first.cost * (1 - self._first.in_model)
        return timed(setup, timing, cost, time.monotonic() - began)

    def _require_room(self, peaks: int) -> None:
        if not self._has_room(peaks):
            raise CannotReplay(_CROWDED)

    def _has_room(self, peaks: int) -> bool:
        return copies.headroom() >= peaks * (self._first.peak_memory or 0)
