"""Limits on tasks, open files and address space."""

import re
import sys
from dataclasses import replace

from cpudoctor.core.machine import cgroup
from cpudoctor.core.machine.host import Host
from cpudoctor.model.snapshot import Limit, Limits

_ROWS = {
    "processes": "Max processes",
    "open_files": "Max open files",
    "address_space": "Max address space",
    "data": "Max data size",
    "stack": "Max stack size",
}
# Counting a user's tasks reads a file for each process, so it is done only near a low limit.
_WORTH_COUNTING = 8192


def read_limits(host: Host) -> Limits:
    if host.system == "macos" and sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        unlimited = resource.RLIM_INFINITY
        files = None if soft == unlimited else Limit(soft, None if hard == unlimited else hard)
        return Limits(open_files=files)
    if host.system != "linux":
        return Limits()
    table = host.read("/proc/self/limits") or ""
    found = {}
    for field, label in _ROWS.items():
        if match := re.search(rf"^{label} +([0-9]{{1,19}}) +([0-9]{{1,19}})?", table, re.MULTILINE):
            found[field] = Limit(int(match[1]), int(match[2]) if match[2] else None)
    user = host.counters("/proc/self/status").get("Uid")
    processes = found.get("processes")
    if processes and user and host.live and processes.soft < _WORTH_COUNTING:
        found["processes"] = replace(processes, used=_tasks_of(user))
    tasks = cgroup.tasks(host)
    return Limits(
        cgroup_tasks=Limit(tasks.limit, tasks.limit, tasks.used) if tasks else None,
        superuser=None if user is None else user == 0,
        **found,
    )


def _tasks_of(user: int) -> int:
    host = Host()  # a host of its own: processes that hide or end meanwhile are not worth a note
    states = (host.counters(f"/proc/{p}/status") for p in host.listdir("/proc") if p.isdecimal())
    return sum(state.get("Threads", 1) for state in states if state.get("Uid") == user)
