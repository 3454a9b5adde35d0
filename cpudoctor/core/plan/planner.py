"""The one plan behind every command: which variables to set or unset, and why."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Mapping

from ..machine.detect import Ram
from ..machine.topology import Machine
from ..variables import record, threads
from ..variables.review import review, settle
from ..variables.setting import Setting
from ..variables.table import RECORD, VARIABLES, preload_variable, read_count, split_preloads
from ..variables.vendors import NATIVE, native_library
from ..words import count
from . import allocator
from .inference import Inference

# For libgomp, and for LLVM's and Intel's runtimes: a millisecond or less.
_BRIEFLY = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}
# These go together: with MKL_DYNAMIC=FALSE and no count, MKL would take every SMT thread.
COUNT_AND_CLAMP = ("OMP_NUM_THREADS", "MKL_DYNAMIC")


class PlanError(Exception):
    """The options ask for something that this machine does not have."""


@dataclass(frozen=True)
class Options:
    """What the user has asked for. None leaves the choice to cpudoctor."""

    workload: str | None = None
    threads: int | None = None
    processes: int | None = None
    wait_policy: str | None = None
    allocator: str | None = None


@dataclass(frozen=True)
class Plan:
    threads: int | None = None
    # None unsets.
    env: dict[str, str | None] = field(default_factory=dict)
    boosts: tuple[str, ...] = ()
    reasons: dict[str, str] = field(default_factory=dict)
    # From `tune`: the CPUs to keep to, and the cpu, budget and torch that it measured.
    cpus: tuple[int, ...] = ()
    tuned_on: dict[str, str] = field(default_factory=dict)
    # Without it no boost copies a weight, as that takes memory.
    frozen_weights: bool = False
    engine: str | None = None
    precision: str | None = None
    tolerance: float | None = None
    # As the user wrote it, since a percentage is of each machine's memory.
    max_memory: str | None = None

    @property
    def inference(self) -> Inference:
        return Inference(self.engine, self.precision, self.tolerance)

    @property
    def count(self) -> int | None:
        """A plan file may give its thread count in either place."""
        return self.threads or read_count("OMP_NUM_THREADS", self.env.get("OMP_NUM_THREADS") or "")

    def misfits(self, here: Mapping[str, str]) -> list[str]:
        """A warning for each fact that is not as it was when the plan was tuned."""
        return [
            f"the plan was tuned with {key} {self.tuned_on[key]}, but here it is {value}; "
            "it may be slower, so run `cpudoctor tune` again"
            for key, value in here.items()
            if self.tuned_on.get(key, value) != value
        ]


def tuned_on(machine: Machine, torch: str | None = None) -> dict[str, str]:
    facts = {"cpu": machine.model, "budget": machine.budget, "torch": torch}
    return {key: str(value) for key, value in facts.items() if value}


class _Draft:
    def __init__(self) -> None:
        self.env: dict[str, str | None] = {}
        self.reasons: dict[str, str] = {}
        self.ours: dict[str, str] = {}

    def put(self, name: str, value: str | None, reason: str, ours: bool = True) -> None:
        self.env[name], self.reasons[name] = value, reason
        self.ours.pop(name, None)
        if ours and value is not None:
            self.ours[name] = value

    def value(self, name: str, env: Mapping[str, str]) -> str:
        return self.env.get(name, env.get(name)) or ""


def make_plan(
    setting: Setting,
    ram: Ram,
    libc: str | None,
    options: Options,
    saved: Plan | None = None,
    with_engine: bool = False,
    with_boosts: bool = False,
) -> Plan:
    """`saved` is a plan file. It overrides the defaults, and the options override it."""
    present = setting.env
    own = record.users_own(present, setting.machine.system)
    sharing = threads.sharing(own, setting.machine, options.processes)
    setting = replace(setting, env=own, processes=sharing.processes)

    draft = _Draft()
    number, reason, users = _thread_count(setting, options, saved)
    if number:
        draft.put("OMP_NUM_THREADS", str(number), reason, ours=not users)
    draft.put("MKL_NUM_THREADS", None, "it would override OMP_NUM_THREADS, also one set later")
    if "MKL_DOMAIN_NUM_THREADS" in own:
        draft.put("MKL_DOMAIN_NUM_THREADS", None, "it would override OMP_NUM_THREADS")
    fixed = {"OMP_DYNAMIC": "keep the thread count steady under load"}
    # Only where MKL would lower the count: left to itself, it divides some matmuls better.
    cores = None if setting.machine.performance_cores else setting.machine.allowed_cores
    if not (number and cores and number <= cores):
        fixed["MKL_DYNAMIC"] = "let MKL run the thread count as given"
    for name, why in fixed.items():
        draft.put(name, "FALSE", why, ours=own.get(name) != "FALSE")
    for name, (value, why) in settle(setting).items():
        if name not in draft.env:
            draft.put(name, value, why, ours=False)
    limit = read_count("OMP_THREAD_LIMIT", draft.value("OMP_THREAD_LIMIT", own))
    if limit and number and limit < number:
        draft.put("OMP_THREAD_LIMIT", None, "it would cap the planned threads")

    for name, value in (saved.env if saved else {}).items():
        if name != RECORD and not (name == "OMP_NUM_THREADS" and value and number):
            draft.put(name, value, "from the plan file")
    if options.wait_policy:
        draft.put("OMP_WAIT_POLICY", options.wait_policy.upper(), "asked for with --wait-policy")
    if with_engine and not any(draft.value(name, own) for name in ("OMP_WAIT_POLICY", *_BRIEFLY)):
        for name, value in _BRIEFLY.items():
            draft.put(name, value, "torch's idle threads would spin against the engine's")
    if options.allocator or not saved:
        settings = allocator.settings(ram, libc, sharing.on_node, with_boosts and not with_engine)
        _allocate(draft, setting, libc, options.allocator or "auto", settings)

    for name in present:
        if name != RECORD and name not in draft.env and own.get(name) != present[name]:
            draft.put(name, own.get(name) or None, "an earlier plan set it", ours=False)
    draft.put(RECORD, record.encode(draft.ours) or None, "so that these are not taken for yours")
    return replace(saved or Plan(), threads=number, env=draft.env, reasons=draft.reasons)


def _thread_count(
    setting: Setting, options: Options, saved: Plan | None
) -> tuple[int | None, str, bool]:
    """The count, the reason for it, and whether it is the user's own."""
    if options.threads:
        return options.threads, "asked for with --threads", False
    machine, processes = setting.machine, setting.processes
    if not (options.workload or options.processes):
        if saved and saved.count:
            return saved.count, "from the plan file", False
        warned = {name for c in review(setting) if c.status == "warn" for name in c.changes}
        share = threads.share(machine, processes)
        for name, number in threads.requests(setting.env).items():
            if name not in warned and VARIABLES[name].accepts(setting.env[name]):
                if share is None or number <= share:
                    return number, f"your own count, from {name}", True
                break
    workload = options.workload or "general"
    reason = {
        "general": "one thread for each physical core",
        "lm": "two thirds of the logical CPUs, and no fewer than the cores",
        "vision": "one thread for each logical CPU",
    }[workload]
    if machine.system == "macos" and machine.performance_cores:
        reason = "one thread for each performance core"
    reason += f", within the budget of {count(machine.budget or 0, 'CPU')}"
    if processes > 1:
        reason += f", divided among {processes} processes"
    return threads.recommended(machine, workload, processes), reason, False


def _allocate(
    draft: _Draft,
    setting: Setting,
    libc: str | None,
    choice: str,
    settings: dict[str, tuple[str, str]],
) -> None:
    system, own = setting.machine.system, setting.env
    variable = preload_variable(system)
    entries = split_preloads(draft.value(variable, own), system)
    others = [e for e in entries if getattr(native_library(e), "kind", None) != "allocator"]
    glibc = system == "linux" and libc != "musl"

    if choice == "auto":
        tuned = any(draft.value(name, own) for name in allocator.GLIBC_VARIABLES)
        tunables = own.get(allocator.TUNABLES, "")
        tuned = tuned or any(key in tunables for key in ("_threshold", "top_pad"))
        if tuned or others != entries:
            return
    elif choice in ("system", "glibc"):
        if choice == "glibc" and not glibc:
            raise PlanError("--allocator glibc needs Linux with glibc")
        if others != entries:
            draft.put(variable, ":".join(others) or None, "asked for with --allocator", ours=False)
        if choice == "system":
            for name in allocator.GLIBC_VARIABLES:
                if draft.value(name, own):
                    draft.put(name, None, "asked for with --allocator")
            return
    else:
        library = _installed(setting, choice)
        draft.put(variable, ":".join([library, *others]), "asked for with --allocator", ours=False)
        if library not in entries:
            draft.ours[variable] = library
        return
    if draft.value(allocator.TUNABLES, own) or draft.value(allocator.TORCH_HUGE_PAGES, own):
        settings.pop(allocator.TUNABLES, None)
    for name, (value, reason) in settings.items() if glibc else ():
        draft.put(name, value, reason)


def _installed(setting: Setting, name: str) -> str:
    if name in setting.allocators:
        return setting.allocators[name]
    if setting.machine.system == "windows":
        raise PlanError(f"--allocator {name}: Windows cannot preload an allocator")
    package = next(native.debian_package for native in NATIVE if native.name == name)
    raise PlanError(
        f"--allocator {name}: not installed; on Debian or Ubuntu: sudo apt-get install {package}"
    )
