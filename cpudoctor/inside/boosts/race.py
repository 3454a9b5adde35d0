"""Finds out on this machine whether another kernel beats torch's own."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Callable

# A challenger has to take less than this share of the time: a tie goes to torch.
_MARGIN = 0.9
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 9, 0.03


def winner(usual: Callable[[], Any], challengers: dict[str, Callable[[], Any]]) -> str | None:
    """A challenger that fails, or gives another result, has lost."""
    expected = usual()
    tolerance = 1e-4 * float(expected.abs().max())
    times: dict[str | None, list[float]] = {None: []}
    for name, kernel in challengers.items():
        try:
            if float((kernel() - expected).abs().max()) <= tolerance:
                times[name] = []
        except Exception:
            continue
    began = perf_counter()
    for round in range(1, _MOST_ROUNDS + 1):
        if len(times) == 1:
            return None
        for entry, seconds in times.items():
            start = perf_counter()
            (challengers[entry] if entry else usual)()
            seconds.append(perf_counter() - start)
        late = perf_counter() - began > _SECONDS
        # Noise only ever slows a kernel, so the best times are compared.
        bar = min(times[None]) * (_MARGIN if round >= _FEWEST_ROUNDS else 1)
        if late or round == _MOST_ROUNDS:
            times = {entry: s for entry, s in times.items() if not entry or min(s) < bar}
            if round >= _FEWEST_ROUNDS:
                break
    return min(times, key=lambda entry: min(times[entry]))
