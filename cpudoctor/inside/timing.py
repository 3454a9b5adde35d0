"""What `tune` and a program that it times tell each other."""

from __future__ import annotations

import json
import os
import time
from typing import Any, Mapping, NamedTuple, Sequence

from ..core.plan.inference import Inference
from .outbox import Outbox

# With fewer steps, a command is timed as a whole.
MIN_STEPS = 3
# After a minute without an order, the doctor has gone. Time spent suspended does not count.
_PAUSE, _MAX_PAUSES = 0.002, 30_000


class Task(NamedTuple):
    """Tells a process which steps to time."""

    max_steps: int
    # Fewer steps do, once they have taken this long.
    enough_seconds: float = float("inf")
    # Whether the process is then stopped, and whether it first waits for its copies.
    stops: bool = True
    together: bool = False
    # Whether steps count only once an engine is ready.
    has_engine: bool = False
    # For a worker: the file of the calls that it records and then replays.
    calls: str | None = None
    # Whether it runs as under `run`, until an engine's results are no longer compared at each step.
    ends_probation: bool = False


class Timing(NamedTuple):
    """One process's report."""

    torch: str | None = None
    # Each timed step's, and the share of them that was spent in calls of models.
    seconds: Sequence[float] = ()
    in_model: float = 0
    trains: bool = False
    # Whether it had run enough steps, and did not end by itself.
    stopped: bool = False
    # A few numbers from each of the first losses and outputs.
    samples: Mapping[str, Sequence[Sequence[float]]] = {}
    page_faults: int | None = None
    peak_memory: int = 0
    # Shares of the time: in the run queue, and taken by the hypervisor.
    waited: float = 0
    stolen: float = 0
    # The boosts that acted, and the engines that won a graph.
    boosts: Sequence[str] | None = None
    engines: Sequence[str] = ()
    # Spent on choosing kernels and preparing engines, and left out of the steps.
    setup_seconds: float | None = None
    # From a worker: the order that this answers, a replayed step's time, and the results' error.
    round: int | None = None
    replay_seconds: float = 0
    error: float | None = None


class Setting(NamedTuple):
    """The part of a plan that a running process can change."""

    # None is the program's own count.
    threads: int | None
    boosts: tuple[str, ...]
    frozen_weights: bool
    inference: Inference


class Order(NamedTuple):
    """Tells a worker to replay its calls."""

    setting: Setting
    warms_up: bool


def read_task(request: Mapping[str, Any]) -> tuple[Task, str]:
    """The task in a process's request, and the folder for its reports."""
    return Task(*request["timing"]), request["folder"]


def send_order(folder: str, number: int, order: Order) -> None:
    path = _order_file(folder, number)
    with open(path + ".part", "w") as file:
        json.dump(order, file)
    os.replace(path + ".part", path)


def report(folder: str, timing: Timing) -> None:
    Outbox(folder).write(timing._asdict())


def answer(folder: str, number: int, timing: Timing) -> Order:
    """Reports on the round with this number, and waits for the next order. The first is 1."""
    report(folder, timing._replace(round=number))
    path = _order_file(folder, number + 1)
    for _ in range(_MAX_PAUSES):
        if os.path.exists(path):
            with open(path) as file:
                (threads, boosts, frozen, inference), warms_up = json.load(file)
            return Order(Setting(threads, tuple(boosts), frozen, Inference(*inference)), warms_up)
        time.sleep(_PAUSE)
    os._exit(1)


def _order_file(folder: str, number: int) -> str:
    return os.path.join(folder, f"order{number}")
