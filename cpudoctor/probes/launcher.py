"""This process's place in a job of several ranks, without the name of any host."""

import contextlib
import hashlib
import os
import platform
import re

from cpudoctor.core.machine.cpulist import parse_list
from cpudoctor.core.machine.host import Host
from cpudoctor.core.machine.topology import Machine
from cpudoctor.model.snapshot import Rank

MAX_RANKS = 100_000
# The innermost first: srun often starts mpirun or torchrun. A batch script has SLURM_NTASKS too,
# although it runs alone; only srun's tasks have the count of the step.
LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    "MPI": ("PMI_RANK", "PMI_SIZE"),
}
_JOB = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")


def position(host: Host) -> Rank | None:
    """None without a launcher. Raises ValueError if its variables make no sense."""
    env = host.environ
    found = [(name, *pair) for name, pair in LAUNCHERS.items() if all(map(env.get, pair))]
    # Under MPICH's mpirun, Slurm's step is that of its one helper on each node.
    if "MPI_LOCALNRANKS" in env:
        found = [row for row in found if row[0] != "Slurm"]
    if not found:
        return None
    launcher, *names = found[0]
    number, size = (int(env[n]) if re.fullmatch(r"\s*[0-9]{1,9}\s*", env[n]) else -1 for n in names)
    if not 0 <= number < size <= MAX_RANKS:
        given = " and ".join(f"{name}={env[name][:20]!r}" for name in names)
        raise ValueError(f"{given} do not name one of at most {MAX_RANKS:,} ranks")
    return Rank(number, size, launcher, _digest(str(size), *(env.get(n, "") for n in _JOB)))


def read_rank(host: Host, machine: Machine) -> Rank | None:
    try:
        rank = position(host)
    except ValueError:
        return None
    if rank is None:
        return None
    # Containers on one node have their own host names, and the same boot id.
    boot = host.read("/proc/sys/kernel/random/boot_id") or (host.live and platform.node())
    cgroup = host.read("/proc/self/cgroup")
    if cgroup and host.live:
        with contextlib.suppress(OSError):  # each container calls its own cgroup "/"
            cgroup += os.readlink("/proc/self/ns/cgroup")
    siblings = (
        host.parse(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", parse_list)
        for cpu in machine.allowed_cpus or ()
    )
    return Rank(
        rank.number,
        rank.size,
        rank.launcher,
        rank.job,
        node=_digest(boot) if boot else None,
        cgroup=_digest(boot, cgroup) if boot and cgroup else None,
        cores=tuple(sorted({min(cpus) for cpus in siblings if cpus})),
    )


def _digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
