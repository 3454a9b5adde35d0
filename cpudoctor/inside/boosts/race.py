"""Finds out on this machine whether another kernel beats torch's own."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Callable

# A challenger has to take less than this share of the time: a tie goes to torch.
_MARGIN, _AUDIT_MARGIN, _AUDITS = 0.9, 0.97, 5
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


class Audit:
    """Times a challenger in the program's own calls, which it shares with torch's way for a
    while. A race finds its weight in the cache, and a real call seldom does."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self._seconds: list[float] = []

    def run(self, usual: Callable[[], Any], challenger: Callable[[], Any]) -> Any:
        seconds = self._seconds
        if len(seconds) >= 2 * _AUDITS:
            return challenger()
        began = perf_counter()
        result = usual() if len(seconds) % 2 else challenger()
        seconds.append(perf_counter() - began)
        if len(seconds) == 2 * _AUDITS:
            ratios = sorted(
                ours / max(theirs, 1e-9) for ours, theirs in zip(seconds[::2], seconds[1::2])
            )
            if ratios[_AUDITS // 2] > _AUDIT_MARGIN:
                self.name = None
        return result
