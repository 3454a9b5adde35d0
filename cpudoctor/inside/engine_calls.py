"""Tells the observers of an engine's work, which passes through none of torch's operators."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from .shared import shared

# Is given the engine's name with its precision, and a function that makes the call.
Observer = Callable[[str, Callable[[], Any]], Any]


def observers() -> list[Observer]:
    return shared("engine observers", list)


def call_engine(name: str, runner: Callable[[Sequence[Any]], Any], inputs: Sequence[Any]) -> Any:
    for observer in observers()[-1:]:
        return observer(name, lambda: runner(inputs))
    return runner(inputs)


def engine_set_ups() -> list[str]:
    """An engine's name for each time that preparing a graph has begun, or has ended."""
    return shared("engine set-ups", list)
