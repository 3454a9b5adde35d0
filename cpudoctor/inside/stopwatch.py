"""Times a few of a program's steps for `tune`, and notes what the first ones compute."""

from __future__ import annotations

import threading
from time import perf_counter
from typing import Any, Callable

import torch

from ..core.failures import suppress_ours
from ..core.machine.usage import Usage, read_usage
from .boosts.numerics import tensors_in
from .boosts.outcomes import Outcomes, outcomes
from .boosts.tuning_budget import tuning_budget
from .contention import Contention
from .outbox import Outbox
from .tap.steps import FORWARD, OPTIMIZER, Listener, Steps
from .timing import MIN_STEPS, Task, Timing, report

# After the first model call, which may be a prompt and unlike the rest.
_MORE_WARM_UP = {FORWARD: 2, OPTIMIZER: 0}
_SAMPLES, _SAMPLED_TENSORS, _SAMPLE_SIZE = 3, 2, 32


class Stopwatch(Listener):
    def __init__(self, task: Task, folder: str) -> None:
        self._task, self._folder = task, folder
        self._seconds: list[float] = []
        self._samples: dict[str, list[list[float]]] = {"loss": [], "output": []}
        self._warm_up, self._faults = 0, 0
        self._began, self._contention = clock(), Contention()
        # In calls of models: in the timed steps, and in this step so far.
        self._in_model, self._latest = 0.0, 0.0
        # Of the tuning budget, when this step began.
        self._spent = 0.0
        self.steps = Steps(self)

    def begin(self, kind: str) -> None:
        self._seconds, self._warm_up = [], _MORE_WARM_UP[kind]
        if not self._warm_up:
            self.start_timing()

    def step(self, settled: bool) -> None:
        if self._warm_up:
            self._warm_up = max(self._warm_up - 1, int(not settled))
            if not self._warm_up:
                self.start_timing()
            return
        task, seconds = self._task, self._seconds
        if not self._waits_for_an_engine() and len(seconds) < task.max_steps:
            seconds.append(clock() - self._began)
            self._in_model += self._latest
        long_enough = len(seconds) >= MIN_STEPS and sum(seconds) >= task.enough_seconds
        if task.stops and (len(seconds) >= task.max_steps or long_enough):
            self.finish()
        self._began, self._spent, self._latest = clock(), tuning_budget().spent, 0

    def _waits_for_an_engine(self) -> bool:
        """Calls run at torch's speed while one is prepared, by any thread, or compared with torch.
        Training is never given more steps, which would take it closer to its save."""
        if not self._task.has_engine or self.steps.kind == OPTIMIZER:
            return False
        is_open = self._task.ends_probation or not is_settled(outcomes())
        is_autotuning = tuning_budget().spent != self._spent and is_open
        return is_autotuning or bool(tuning_budget().under_way) or clock() <= self._began

    def finish(self) -> None:
        """Ends the program, since enough steps have been timed."""
        self.report(stopped=True)
        Outbox(self._folder).stop()

    def start_timing(self) -> None:
        if self._task.together:
            Outbox(self._folder).wait_for_the_others()
        self._faults, self._contention = _usage().minor_faults, Contention()
        self._began, self._spent = clock(), tuning_budget().spent
        self._in_model = self._latest = 0

    def model(self, call: Callable[[], Any], module: torch.nn.Module) -> Any:
        began = clock()
        result = call()
        self._latest += clock() - began
        # A server's threads get their requests in any order.
        if threading.current_thread() is threading.main_thread():
            self._sample("output", result)
        return result

    def backward(
        self, call: Callable[..., object], loss: torch.Tensor, /, *arguments: Any, **keywords: Any
    ) -> object:
        self._sample("loss", loss)
        return call(loss, *arguments, **keywords)

    def _sample(self, kind: str, value: object) -> None:
        if len(self._samples[kind]) < _SAMPLES:
            numbers: list[float] = []
            # Sparse, nested and meta tensors cannot be read like this, nor can those under vmap.
            with suppress_ours(), suppress_ours(RuntimeError):
                for tensor in first_tensors(value):
                    step = tensor.numel() // _SAMPLE_SIZE | 1
                    numbers += tensor.reshape(-1)[::step].double().tolist()
            self._samples[kind].append(numbers)

    def report(self, stopped: bool = False) -> None:
        report(self._folder, self.timing(stopped, outcomes()))

    def timing(self, stopped: bool, boosts: Outcomes) -> Timing:
        usage = _usage()
        waited, stolen = self._contention.shares()
        won = {f"{row['engine']} {row['precision']}" for row in _graphs(boosts) if "engine" in row}
        return Timing(
            torch=str(torch.__version__),
            seconds=self._seconds,
            in_model=self._in_model / (sum(self._seconds) or 1),
            trains=self.steps.kind == OPTIMIZER,
            stopped=stopped,
            samples=self._samples,
            page_faults=(usage.minor_faults - self._faults) // max(1, len(self._seconds)),
            peak_memory=usage.peak_memory,
            waited=waited,
            stolen=stolen,
            boosts=sorted(boosts.acted),
            engines=sorted(won),
            setup_seconds=tuning_budget().spent,
        )


def first_tensors(value: object) -> list[torch.Tensor]:
    """The tensors by which a result is compared."""
    found = [one for one in tensors_in(value) if one.is_floating_point() and one.numel()]
    return [tensor.detach() for tensor in found[:_SAMPLED_TENSORS]]


def is_settled(boosts: Outcomes) -> bool:
    """Whether each graph has its engine, or is known to get none."""
    return all(row["settled"] for row in _graphs(boosts))


def clock() -> float:
    """The program's own time, which stands still while a boost autotunes or copies weights."""
    return perf_counter() - tuning_budget().spent


def _graphs(boosts: Outcomes) -> list[dict[str, Any]]:
    return [row for model in list(boosts.models.values()) for row in model["graphs"]]


def _usage() -> Usage:
    return read_usage() or Usage(0, 0, 0, 0, 0)
