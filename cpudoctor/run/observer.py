"""Watches a running command from outside, warns while there is time, and sums up at the end."""

import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from cpudoctor.checks import diagnose, memory_alarms
from cpudoctor.core.machine import cgroup
from cpudoctor.core.machine.host import Host
from cpudoctor.core.machine.usage import read_usage
from cpudoctor.model.report import Finding
from cpudoctor.model.snapshot import Run, Snapshot
from cpudoctor.probes.collect import examine
from cpudoctor.probes.trend import MemoryTrend
from cpudoctor.run.events import Events
from cpudoctor.run.tree import Tree

# Sampling takes at most this share of one CPU, however large the tree or the machine.
_COST = 0.01
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0


class Observer:
    def __init__(
        self, host: Host, pid: int, events: str | None, warn: Callable[[Finding], None]
    ) -> None:
        self._host, self._warn = host, warn
        self._quota = cgroup.cpu_quota(host)
        self._trend, self._tree, self._events = MemoryTrend(host), Tree(pid), Events(events)
        self.snapshot = examine(host, None)
        self._warned: set[str] = set()

    def watch(self, until: threading.Event) -> None:
        # The first sample also pays for imports, so its cost says nothing of the others'.
        if not until.is_set():
            self.sample()
            until.wait(_SHORTEST_PAUSE)
        while not until.is_set():
            began = time.thread_time()
            self.sample()
            cost = time.thread_time() - began
            until.wait(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, cost / _COST)))

    def sample(self) -> None:
        # A fork counts once its child has had a pause in which to make itself safe.
        earlier = self._events.forks
        self._tree.sample({pid: p.threads or 0 for pid, p in self._events.living.items()})
        self._events.read(self._tree.alive)
        alarms = memory_alarms(replace(self.snapshot, memory=self._trend.sample()))
        forks = tuple(place for place in self._events.forks if place in earlier)
        if forks and "run.unsafe-fork" not in self._warned:
            findings = diagnose(replace(self.snapshot, run=Run(forks=forks)))
            alarms += [finding for finding in findings if finding.id == "run.unsafe-fork"]
        for finding in alarms:
            if finding.id not in self._warned:
                self._warned.add(finding.id)
                self._warn(finding)

    def finish(self, run: Run, status: int) -> Snapshot:
        self._events.read(self._tree.alive)
        self._trend.sample()
        run = replace(
            self._events.complete(run),
            exit_status=status if status >= 0 else None,
            signal=_signal_name(-status) if status < 0 else None,
            peak_memory=self._tree.peak_memory,
            swapped=self._trend.swapped,
            throttled_fraction=self._throttled(),
            crowd=self._tree.crowd,
        )
        machine = self.snapshot.machine
        return replace(
            self.snapshot,
            machine=replace(machine, throttled_fraction=run.throttled_fraction),
            memory=self._trend.worst,
            script=self._events.script(run.program),
            run=_with_usage(run),
        )

    def _throttled(self) -> float | None:
        before, after = self._quota, cgroup.cpu_quota(self._host)
        if not before or not after or after.periods <= before.periods:
            return None
        throttled = max(0, after.throttled_periods - before.throttled_periods)
        return throttled / (after.periods - before.periods)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _with_usage(run: Run) -> Run:
    """The kernel's totals for all the descendants that were waited for."""
    usage = read_usage(children=True)
    if usage is None:
        return run
    return replace(
        run,
        cpu_seconds=usage.cpu_seconds,
        peak_memory=max(usage.peak_memory, run.peak_memory or 0),
        page_faults=usage.minor_faults + usage.major_faults,
        major_page_faults=usage.major_faults,
    )
