"""Times a few of a program's steps for `tune`, and notes what the first ones compute."""

from __future__ import annotations

import atexit
import contextlib
from time import perf_counter
from typing import Any, Callable

from ..core.machine.usage import Usage, read_usage
from .boosts.allowance import allowance
from .boosts.outcomes import outcomes
from .contention import Contention
from .outbox import Outbox
from .tap import steps
from .tap.calls import tap
from .tap.torch_compat import private

# After the first model call, which may be a prompt and unlike the rest.
_MORE_WARM_UP = {steps.FORWARD: 2, steps.OPTIMIZER: 0}
_FEWEST_STEPS = 3
_SAMPLES, _SAMPLED_TENSORS, _SAMPLE_SIZE = 3, 2, 32


class Stopwatch(steps.Listener):
    def __init__(self, torch: Any, request: dict[str, Any]) -> None:
        self._torch, self._request, self._outbox = torch, request, Outbox(request["folder"])
        self._seconds: list[float] = []
        self._samples: dict[str, list[list[float]]] = {"loss": [], "output": []}
        self._warm_up, self._faults = 0, 0
        self._began, self._contention = _clock(), Contention()

    def begin(self, kind: str) -> None:
        self._seconds, self._warm_up = [], _MORE_WARM_UP[kind]
        if not self._warm_up:
            self._start()

    def step(self, settled: bool) -> None:
        if self._warm_up:
            self._warm_up = max(self._warm_up - 1, int(not settled))
            if not self._warm_up:
                self._start()
            return
        request, seconds = self._request, self._seconds
        if len(seconds) < request["most_steps"]:
            seconds.append(_clock() - self._began)
        long_enough = len(seconds) >= _FEWEST_STEPS and sum(seconds) >= request["seconds"]
        if request["stop"] and (len(seconds) >= request["most_steps"] or long_enough):
            self.report(stopped=True)
            self._outbox.stop()
        self._began = _clock()

    def _start(self) -> None:
        if self._request["together"]:
            self._outbox.wait_for_the_others()
        self._faults, self._contention = _usage().minor_faults, Contention()
        self._began = _clock()

    def model(self, call: Callable[[], Any], module: Any) -> Any:
        result = call()
        self._sample("output", result)
        return result

    def backward(self, call: Any, loss: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self._sample("loss", loss)
        return call(loss, *arguments, **keywords)

    def _sample(self, kind: str, value: Any) -> None:
        if len(self._samples[kind]) < _SAMPLES:
            numbers: list[float] = []
            with contextlib.suppress(Exception):
                for tensor in self._tensors(value)[:_SAMPLED_TENSORS]:
                    step = tensor.numel() // _SAMPLE_SIZE | 1
                    numbers += tensor.detach().reshape(-1)[::step].double().tolist()
            self._samples[kind].append(numbers)

    def _tensors(self, value: Any) -> list[Any]:
        if isinstance(value, self._torch.Tensor):
            return [value] if value.is_floating_point() and value.numel() else []
        items = value.values() if isinstance(value, dict) else value
        if not isinstance(value, (dict, list, tuple)):
            return []
        return [tensor for item in items for tensor in self._tensors(item)]

    def report(self, stopped: bool = False) -> None:
        usage = _usage()
        waited, stolen = self._contention.shares()
        self._outbox.write(
            {
                "torch": str(self._torch.__version__),
                "seconds": self._seconds,
                "stopped": stopped,
                "samples": self._samples,
                "page_faults": (usage.minor_faults - self._faults) // max(1, len(self._seconds)),
                "peak_memory": usage.peak_memory,
                "waited": waited,
                "stolen": stolen,
                "boosts": sorted(outcomes().acted),
                "racing_seconds": allowance().spent,
            }
        )


def _clock() -> float:
    """Stands still while a boost races kernels or copies weights."""
    return perf_counter() - allowance().spent


def _usage() -> Usage:
    return read_usage() or Usage(0, 0, 0, 0, 0)


def start(torch: Any, request: dict[str, Any]) -> None:
    # A few steps stand for a long run, in which the races are long over.
    allowance().at_once = request["stop"]
    stopwatch = Stopwatch(torch, request)
    found = steps.Steps(torch, stopwatch)
    tap(torch).intercept(torch.Tensor, "backward", stopwatch.backward)
    atexit.register(stopwatch.report)

    def in_data_worker(work: Any, *arguments: Any, **keywords: Any) -> Any:
        found.close()
        return work(*arguments, **keywords)

    tap(torch).intercept(**private.worker_loop, around=in_data_worker)
