"""Starts the timing of a program under `tune`, once it has imported torch."""

from __future__ import annotations

import atexit
from typing import Any, Callable

import torch

from ..core.failures import Missing
from .boosts.tuning_budget import tuning_budget
from .stopwatch import Stopwatch
from .tap.calls import tap
from .tap.torch_compat import private
from .timing import read_task


def start(request: dict[str, Any]) -> None:
    (task, folder), kind = read_task(request), Stopwatch
    # A few steps stand for a long run, in which autotuning is long over.
    tuning_budget().at_once = task.stops and not task.ends_probation
    if task.calls:
        # It loads the boosts, which a run of the baseline must not pay for.
        from .rounds import Rounds

        kind = Rounds
    try:
        stopwatch = kind(task, folder)
    except Missing:
        return  # without steps, the command is timed as a whole
    tap().intercept(torch.Tensor, "backward", stopwatch.backward)
    atexit.register(stopwatch.report)

    def in_data_worker(work: Callable[..., object], *arguments: Any, **keywords: Any) -> object:
        stopwatch.steps.close()
        return work(*arguments, **keywords)

    tap().intercept(**private.worker_loop, around=in_data_worker)
