"""Memory over time: the present state, and the worst so far."""

import time
from dataclasses import replace
from typing import TypeVar

from cpudoctor.core.machine.host import Host
from cpudoctor.model.snapshot import Memory
from cpudoctor.probes.memory import PagingSample, read_memory

N = TypeVar("N", int, float)
# Over a shorter time, a single burst of pages would look like a high rate.
_SHORTEST_INTERVAL = 0.2


class MemoryTrend:
    def __init__(self, host: Host) -> None:
        self._host, self._traffic = host, PagingSample(host).swapped
        self._first = self._last = self._traffic()
        self._when = time.monotonic()
        self.worst = read_memory(host)
        self._kills = self._oom_kills(self.worst)
        self.worst = replace(self.worst, oom_kills=None, stall_fraction=None)

    @property
    def swapped(self) -> int | None:
        """Bytes in and out so far."""
        return max(0, sum(self._last) - sum(self._first)) if self._first and self._last else None

    def sample(self) -> Memory:
        """Rates are since the last sample, and kills since the first."""
        now, counters, when = read_memory(self._host), self._traffic(), time.monotonic()
        if counters and self._last:
            seconds = max(_SHORTEST_INTERVAL, when - self._when)
            into, out = (max(0, a - b) / seconds for a, b in zip(counters, self._last, strict=True))
            now = replace(now, swap_in_rate=into, swap_out_rate=out)
        self._last, self._when = counters, when
        kills = self._oom_kills(now)
        since = None if kills is None or self._kills is None else max(0, kills - self._kills)
        now = replace(now, oom_kills=since)
        self._note(now)
        return now

    def _oom_kills(self, memory: Memory) -> int | None:
        if memory.oom_kills is None and self._host.system == "linux":
            return self._host.counters("/proc/vmstat").get("oom_kill")
        return memory.oom_kills

    def _note(self, now: Memory) -> None:
        worst = self.worst
        tighter = _least(now.ram.headroom, worst.ram.headroom) == now.ram.headroom
        busier = max(now, worst, key=lambda m: (m.swap_in_rate or 0) + (m.swap_out_rate or 0))
        self.worst = replace(
            now,
            ram=now.ram if tighter else worst.ram,
            swap_in_rate=busier.swap_in_rate,
            swap_out_rate=busier.swap_out_rate,
            stall_fraction=max(now.stall_fraction or 0, worst.stall_fraction or 0)
            or now.stall_fraction,
            commit_left=_least(now.commit_left, worst.commit_left),
            shm_free=_least(now.shm_free, worst.shm_free),
        )


def _least(a: N | None, b: N | None) -> N | None:
    return min((value for value in (a, b) if value is not None), default=None)
