"""Limits from control groups, v1 and v2, wherever they are mounted."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .cpulist import parse_list
from .host import Host

# v1 writes "no limit" as a number near the largest 64-bit one.
_UNLIMITED = 1 << 60
_CPUSET_FILES = ("cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.cpus", "cpus")


@dataclass(frozen=True)
class Mount:
    root: str
    point: str
    kind: str
    options: tuple[str, ...]


@dataclass(frozen=True)
class Quota:
    cpus: float
    source: str
    periods: int
    throttled_periods: int

    @property
    def throttled_fraction(self) -> float | None:
        return self.throttled_periods / self.periods if self.periods else None


@dataclass(frozen=True)
class Allowance:
    """A limit and how much of it is taken, in the group that has the least left."""

    limit: int
    used: int | None
    file: str
    folder: str

    @property
    def left(self) -> int:
        return max(0, self.limit - (self.used or 0))


def mounts(host: Host) -> list[Mount]:
    def mount(root: str, point: str, kind: str, options: str) -> Mount:
        root, point = (
            re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
            for path in (root, point)
        )
        return Mount(root, point, kind, tuple(options.split(",")))

    found = []
    for line in (host.read("/proc/self/mountinfo") or "").splitlines():
        before, _, after = (part.split(" ") for part in line.partition(" - "))
        if len(before) >= 5 and len(after) >= 3:
            found.append(mount(before[3], before[4], after[0], after[2]))
    if not found:
        table = host.read("/proc/mounts") or host.read("/proc/self/mounts") or ""
        rows = (line.split() for line in table.splitlines())
        found = [mount("/", *row[1:4]) for row in rows if len(row) >= 4]
    return found


def folders(host: Host, controller: str) -> list[str]:
    """This process's group and its ancestors, innermost first.

    The mount's root is always among them: a container often has its own group there,
    while /proc/self/cgroup names the path on the host.
    """
    own = {}
    for line in (host.read("/proc/self/cgroup") or "").splitlines():
        parts = line.split(":", 2)
        if len(parts) == 3:
            own.update(dict.fromkeys(parts[1].split(","), parts[2]))
    fallback = (controller == "cpuset" and host.read("/proc/self/cpuset")) or "/"
    hierarchies = [m for m in mounts(host) if m.kind in ("cgroup", "cgroup2", "cpuset")] or [
        Mount("/", f"/sys/fs/cgroup/{name}", "cgroup", tuple(name.split(",")))
        for name in (controller, "cpu,cpuacct")
    ] + [Mount("/", "/sys/fs/cgroup", "cgroup2", ())]

    found = []
    for mount in hierarchies:
        if mount.kind == "cgroup2":
            path = own.get("", fallback)
        elif controller in mount.options or controller == mount.kind:
            path = own.get(controller, fallback)
        else:
            continue
        steps, root = ([step for step in p.split("/") if step] for p in (path, mount.root))
        steps = steps[len(root) :] if steps[: len(root)] == root else []
        if ".." not in steps:
            found += ["/".join([mount.point, *steps[:n]]) for n in range(len(steps), 0, -1)]
        found.append(mount.point)
    return [folder for folder in dict.fromkeys(found) if host.exists(folder)]


def cpu_quota(host: Host) -> Quota | None:
    """The tightest quota of this group and its ancestors."""
    quotas = []
    for folder in folders(host, "cpu"):
        name, pair = "cpu.max", host.parse(f"{folder}/cpu.max", _parse_cpu_max)
        if pair is None:
            name = "cpu.cfs_quota_us"
            pair = (
                host.parse(f"{folder}/{name}", _parse_limit) or 0,
                host.parse(f"{folder}/cpu.cfs_period_us", _parse_limit) or 0,
            )
        quota, period = pair
        if quota and period:
            stat = host.counters(f"{folder}/cpu.stat")
            periods = stat.get("nr_periods", 0), stat.get("nr_throttled", 0)
            quotas.append(Quota(quota / period, f"{name} is {quota}/{period}", *periods))
    return min(quotas, key=lambda found: found.cpus, default=None)


def cpuset(host: Host) -> frozenset[int]:
    for folder in folders(host, "cpuset"):
        for name in _CPUSET_FILES:
            cpus = host.parse(f"{folder}/{name}", parse_list)
            if cpus:
                return cpus
    return frozenset()


def memory(host: Host) -> Allowance | None:
    """Usage leaves out the file cache, which the kernel gives back on demand."""
    found = []
    for folder in folders(host, "memory"):
        for name, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit = host.parse(f"{folder}/{name}", _parse_limit)
            if limit is not None:
                used = host.parse(f"{folder}/{usage}", _parse_limit)
                stat = host.counters(f"{folder}/memory.stat")
                cache = sum(stat.get(prefix + key, 0) for key in ("inactive_file", "active_file"))
                found.append(Allowance(limit, used and max(0, used - cache), name, folder))
    return min(found, key=lambda allowance: allowance.left, default=None)


def tasks(host: Host) -> Allowance | None:
    found = []
    for folder in folders(host, "pids"):
        limit = host.parse(f"{folder}/pids.max", _parse_limit)
        if limit is not None:
            used = host.parse(f"{folder}/pids.current", _parse_limit)
            found.append(Allowance(limit, used, "pids.max", folder))
    return min(found, key=lambda allowance: allowance.left, default=None)


def _parse_limit(text: str) -> int | None:
    return None if text == "max" or not 0 <= int(text) < _UNLIMITED else int(text)


def _parse_cpu_max(text: str) -> tuple[int, int]:
    quota, period = (*text.split(), "100000")[:2]
    if not 0 < int(period) < _UNLIMITED:
        raise ValueError("not a period")
    return _parse_limit(quota) or 0, int(period)
