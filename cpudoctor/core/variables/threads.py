"""Thread counts: what the variables ask for, who shares the CPUs, and what fits."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Mapping

from ..machine.topology import Machine
from .table import read_count

# In order of precedence, for a torch built with MKL.
COUNT_VARIABLES = ("MKL_NUM_THREADS", "MKL_DOMAIN_NUM_THREADS", "OMP_NUM_THREADS")
WORKLOADS = ("general", "lm", "vision")


@dataclass(frozen=True)
class Sharing:
    """How many processes run on the same CPUs, and what says so."""

    processes: int = 1
    source: str | None = None


def requests(env: Mapping[str, str]) -> dict[str, int]:
    """The count that each variable asks of torch, the winner first."""
    found = {}
    for name in COUNT_VARIABLES:
        value = env.get(name)
        if value is not None:
            number = domain_count(value, "ALL") if "DOMAIN" in name else read_count(name, value)
            if number:
                found[name] = number
    return found


def predict(env: Mapping[str, str], machine: Machine) -> int | None:
    """The count that the usual build of torch takes, for where none could be asked."""
    asked = next(iter(requests(env).values()), None)
    if asked is None:
        return machine.allowed_cores
    unclamped = env.get("MKL_DYNAMIC", "").strip(" ") in ("FALSE", "false")
    if unclamped or machine.arch not in ("x86_64", None):
        return asked
    return min(asked, machine.allowed_cores or asked)


def sharing(env: Mapping[str, str], machine: Machine, given: int | None = None) -> Sharing:
    if given:
        return Sharing(given, f"--processes {given}")
    # MPI and Slurm usually give each task a mask of its own, which must not be divided again.
    allowed = machine.allowed_count or 0
    whole = allowed >= (whole_number(env, "SLURM_CPUS_ON_NODE") or machine.logical_cpus or 0)
    names = ["LOCAL_WORLD_SIZE", "WEB_CONCURRENCY", "UVICORN_WORKERS"]
    if whole:
        names += ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"]
        names += ["SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"]
    for name in names:
        number = whole_number(env, name)
        if number:
            return Sharing(number, f"{name}={number}")
    return Sharing()


def share(machine: Machine, processes: int) -> int | None:
    """The most threads that one of the processes may run."""
    return machine.budget and max(1, machine.budget // processes)


def recommended(machine: Machine, workload: str = "general", processes: int = 1) -> int | None:
    budget = machine.budget
    if budget is None:
        return None
    logical = machine.allowed_count or budget
    cores = machine.allowed_cores or logical
    # Matrix products peak at about two thirds of the SMT threads, convolutions at all of them.
    wanted = {"general": cores, "lm": max(cores, logical * 2 // 3), "vision": logical}[workload]
    return max(1, min(wanted, budget) // processes)


def whole_number(env: Mapping[str, str], name: str) -> int | None:
    """Also reads the first count of a Slurm list such as `4(x2),3`."""
    match = re.match(r"\s*([0-9]{1,6})\s*($|[(,])", env.get(name, ""))
    return int(match[1]) or None if match else None


def domain_count(value: str, domain: str) -> int | None:
    """One domain's count in MKL_DOMAIN_NUM_THREADS."""
    match = re.search(rf"MKL_DOMAIN_{domain}\s*[= ]\s*([0-9]{{1,9}})", value)
    return int(match[1]) if match else None
