"""Swap, paging, the commit limit and shared memory."""

import os
import re
import shutil
import time
from dataclasses import replace

from cpudoctor.core.machine import cgroup, macos
from cpudoctor.core.machine.detect import Ram, read_ram
from cpudoctor.core.machine.host import Host
from cpudoctor.core.machine.win32 import Win32
from cpudoctor.model.snapshot import Memory, Swap

_SHORTEST_SAMPLE = 0.25
_MEMORY_KEY = (
    r"HKEY_LOCAL_MACHINE\SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"
)
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def read_memory(host: Host) -> Memory:
    ram = read_ram(host)
    if host.win32:
        return _windows(host.win32, ram)
    if host.system == "macos":
        usage = macos.sysctl(host, "vm.swapusage").get("vm.swapusage", "")
        match = re.search(r"total = ([\d.]+)M +used = ([\d.]+)M", usage)
        if not match:
            return Memory(ram)
        size, used = (int(float(megabytes) * _UNITS["m"]) for megabytes in match.groups())
        return Memory(ram, swaps=(Swap("swap files", "disk", size, used),) if size else ())
    return _linux(host, ram)


class PagingSample:
    """Swap traffic between its creation and `finish`."""

    def __init__(self, host: Host) -> None:
        self._host, self._began = host, time.monotonic()
        self._before = self.swapped()

    def finish(self, memory: Memory) -> Memory:
        if memory.swaps == () and self._host.system == "linux":
            return replace(memory, swap_in_rate=0.0, swap_out_rate=0.0)
        if self._before is None:
            return memory
        time.sleep(max(0, self._began + _SHORTEST_SAMPLE - time.monotonic()))
        after, seconds = self.swapped(), time.monotonic() - self._began
        if after is None:
            return memory
        into, out = (
            max(0, new - old) / seconds for old, new in zip(self._before, after, strict=True)
        )
        return replace(memory, swap_in_rate=into, swap_out_rate=out)

    def swapped(self) -> tuple[int, int] | None:
        """Bytes in and out since boot."""
        host = self._host
        if host.system == "macos":
            # psutil reports all paging here, of mapped files too.
            pattern = r"page size of (\d+) bytes.*Swapins: +(\d+).*Swapouts: +(\d+)"
            match = re.search(pattern, host.run("/usr/bin/vm_stat") or "", re.DOTALL)
            return (int(match[1]) * int(match[2]), int(match[1]) * int(match[3])) if match else None
        counters = host.counters("/proc/vmstat") if host.live and host.system == "linux" else {}
        if "pswpin" not in counters or "pswpout" not in counters:
            return None
        page = os.sysconf("SC_PAGE_SIZE")
        return counters["pswpin"] * page, counters["pswpout"] * page


def _windows(api: Win32, ram: Ram) -> Memory:
    status = api.memory()
    files = api.registry(_MEMORY_KEY, "PagingFiles")
    if status is None:
        return Memory(ram)
    total, _, limit, left = status
    # The commit limit is RAM plus the page files, as large as they are now.
    page_file = any(files) if isinstance(files, list) else limit > total
    return Memory(ram, commit_limit=limit, commit_left=left, page_file=page_file)


def _linux(host: Host, ram: Ram) -> Memory:
    info = host.counters("/proc/meminfo")
    swaps = host.parse("/proc/swaps", parse_swaps)
    if not swaps and "SwapTotal" in info:
        size = info["SwapTotal"]
        used = max(0, size - info.get("SwapFree", size))
        swaps = (Swap("swap", "unknown", size, used),) if size else ()
    limit = left = None
    if host.read("/proc/sys/vm/overcommit_memory") == "2" and "CommitLimit" in info:
        limit = info["CommitLimit"]
        left = max(0, limit - info.get("Committed_AS", 0))
    stall = kills = None
    if group := cgroup.memory(host):
        stall = host.parse(f"{group.folder}/memory.pressure", _parse_pressure)
        events = "memory.oom_control" if "bytes" in group.file else "memory.events"
        kills = host.counters(f"{group.folder}/{events}").get("oom_kill")
    if stall is None:
        stall = host.parse("/proc/pressure/memory", _parse_pressure)
    shm_size, shm_free = _shared_memory(host, ram)
    return Memory(
        ram,
        swaps=swaps,
        swappiness=host.number("/proc/sys/vm/swappiness"),
        stall_fraction=stall,
        oom_kills=kills,
        commit_limit=limit,
        commit_left=left,
        shm_size=shm_size,
        shm_free=shm_free,
    )


def parse_swaps(text: str) -> tuple[Swap, ...]:
    swaps = []
    for line in text.splitlines()[1:]:
        name, _, size, used, _ = line.rsplit(None, 4)
        kind = "zram" if "zram" in name else "disk"
        swaps.append(Swap(name, kind, abs(int(size)) * 1024, abs(int(used)) * 1024))
    return tuple(swaps)


def _parse_pressure(text: str) -> float:
    return float(re.findall(r"some avg10=(\d{1,3}\.\d+)", text)[0]) / 100


def _shared_memory(host: Host, ram: Ram) -> tuple[int | None, int | None]:
    if host.live:
        try:
            usage = shutil.disk_usage("/dev/shm")
        except OSError:
            return None, None
        # A tmpfs without a limit reports a size of zero.
        return (usage.total, usage.free) if usage.total else (None, None)
    for mount in reversed(cgroup.mounts(host)):
        if mount.point == "/dev/shm":
            for option in mount.options:
                if match := re.fullmatch(r"size=([0-9]{1,12})([kmg]?)", option.lower()):
                    return int(match[1]) * _UNITS[match[2]] or None, None
            return ram.total and ram.total // 2, None  # the default size of a tmpfs
    return None, None
