"""The ranks of one job against the CPUs of the node that they share."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cpudoctor.checks.base import Case, Kind, lines
from cpudoctor.core.machine.cpulist import MAX_CPUS, format_list
from cpudoctor.core.variables import threads
from cpudoctor.core.words import count
from cpudoctor.model.report import Finding
from cpudoctor.model.snapshot import Rank

PLACEMENT = Kind(
    "ranks.placement",
    "Whether the threads of all the ranks on each node fit the CPUs that they may use.",
    "A single rank's report cannot show this: it lacks the other ranks' affinity masks and thread "
    "counts.",
    "If the result is unknown, run `cpudoctor check --all-ranks` under the job's own launcher.",
)
OVERSUBSCRIBED = Kind(
    "ranks.oversubscribed",
    "The ranks on a node together run more threads than their CPUs or their quota allow.",
    "These ranks compete for CPU time, and every other rank of the job waits for them at each "
    "collective.",
    "Divide the CPUs among the ranks with OMP_NUM_THREADS, or start fewer ranks on the node.",
)
SHARED_CORES = Kind(
    "ranks.shared-cores",
    "Affinity masks pin several ranks to the same cores, although the node has other cores.",
    "The scheduler cannot move pinned ranks apart, so they compete for those cores while others "
    "are free.",
    "Remove the CPU pinning from the launch command, or pin each rank to its own cores.",
)
DIFFER = Kind(
    "ranks.differ",
    "Some ranks or reports differ from the rest in hardware, limits, software or settings.",
    "A synchronous job runs at the pace of its slowest rank. The finding is a warning if the "
    "difference costs speed, and affects either some ranks of one job or a smaller group of the "
    "reports.",
    "Apply the fix listed with each difference, starting from the top.",
)

# The positions of the ranks that a finding is about, and the finding.
Placed = tuple[list[int], Finding]


def running(case: Case) -> int | None:
    return case.torch.threads or threads.predict(case.env, case.machine)


def mask(case: Case) -> frozenset[int]:
    machine = case.machine
    return frozenset(machine.allowed_cpus or range(machine.logical_cpus or 0))


def on_one_node(cases: Sequence[Case]) -> list[Placed]:
    """Each case has a known mask and thread count."""
    masks = [mask(case) for case in cases]
    found = [*_over_masks(cases, masks)] or [*_on_siblings(cases, masks)]
    over_quota = [*_over_quota(cases, masks)]
    # The quota is the tighter limit, and its fix cures both.
    covered = {index for inside, _ in over_quota for index in inside}
    return over_quota + [
        (inside, finding)
        for inside, finding in found
        if finding.id == SHARED_CORES.id or not covered.issuperset(inside)
    ]


def _over_masks(cases: Sequence[Case], masks: list[frozenset[int]]) -> Iterator[Placed]:
    """A set of CPUs is too small if the ranks that cannot leave it have more threads."""
    load: Counter[frozenset[int]] = Counter()
    for case, cpus in zip(cases, masks, strict=True):
        load[cpus] += running(case) or 0
    told: set[int] = set()
    for cpus in sorted({*load, *_joined(list(load))}, key=lambda c: (-len(c), min(c))):
        if cpus & told or sum(n for inner, n in load.items() if inner <= cpus) <= len(cpus):
            continue
        inside = [index for index, inner in enumerate(masks) if inner <= cpus]
        if len(inside) < 2:
            continue  # one rank's own report says so
        told |= cpus
        crowd = [cases[index] for index in inside]
        if _room(cases, masks, crowd[0]) > len(cpus):
            summary = f"{_together(crowd)} on the same {count(len(cpus), 'CPU')}"
            evidence = f"together, their affinity masks are {format_list(cpus)}"
            yield inside, SHARED_CORES("warn", summary, evidence, _unpin(crowd[0], len(cases)))
        else:
            summary = f"{_together(crowd)} on a node where they have {count(len(cpus), 'CPU')}"
            allowed = f"the allowed CPUs are {format_list(cpus)}"
            yield inside, _oversubscribed(crowd, len(cpus), summary, allowed)


def _joined(masks: list[frozenset[int]]) -> list[frozenset[int]]:
    """The unions of masks that overlap."""
    unions: list[frozenset[int]] = []
    for cpus in masks:
        touching = [union for union in unions if union & cpus]
        unions = [union for union in unions if not union & cpus] + [cpus.union(*touching)]
    return unions


def _room(cases: Sequence[Case], masks: list[frozenset[int]], case: Case) -> int:
    """The CPUs that a rank could be given, less those that other ranks keep busy."""
    machine, own = case.machine, mask(case)
    possible = frozenset(machine.cpuset or range(machine.logical_cpus or 0))
    granted = threads.whole_number(case.env, "SLURM_CPUS_ON_NODE") or len(possible)
    elsewhere = sum(
        running(other) or 0
        for other, cpus in zip(cases, masks, strict=True)
        if cpus <= possible and not cpus & own
    )
    return int(min(len(possible), granted, machine.cpu_quota or granted)) - elsewhere


def _on_siblings(cases: Sequence[Case], masks: list[frozenset[int]]) -> Iterator[Placed]:
    """Masks that look separate, and are the SMT threads of the same cores."""
    cores = [frozenset(_rank(case).cores) for case in cases]
    in_use = len(frozenset().union(*cores))
    for shared in _joined([own for own in dict.fromkeys(cores) if own]):
        inside = [index for index, own in enumerate(cores) if own & shared]
        crowd, first = [cases[index] for index in inside], cases[inside[0]]
        machine = first.machine
        width = (machine.logical_cpus or 1) // (machine.physical_cores or 1) or 1
        if (
            len({masks[index] for index in inside}) > 1
            and sum(running(case) or 0 for case in crowd) > len(shared)
            and _room([], [], first) // width > in_use
        ):
            summary = f"{_together(crowd)} on the same {count(len(shared), 'core')}"
            cpus = format_list(cpu for index in inside for cpu in masks[index])
            evidence = f"CPUs {cpus} are SMT threads of those cores, and other cores are left out"
            yield inside, SHARED_CORES("warn", summary, evidence, _unpin(first, len(cases)))


def _over_quota(cases: Sequence[Case], masks: list[frozenset[int]]) -> Iterator[Placed]:
    """Ranks in different containers have a quota each."""
    groups: dict[str, list[int]] = {}
    for index, case in enumerate(cases):
        if case.machine.cpu_quota and (cgroup := _rank(case).cgroup):
            groups.setdefault(cgroup, []).append(index)
    for inside in groups.values():
        crowd = [cases[index] for index in inside]
        machine = crowd[0].machine
        quota = machine.cpu_quota or 0
        binds = quota < len(frozenset().union(*(masks[index] for index in inside)))
        if len(crowd) > 1 and binds and sum(running(case) or 0 for case in crowd) > quota:
            summary = f"{_together(crowd)} under one quota of {count(quota, 'CPU')}"
            budget = max(1, int(quota))
            yield inside, _oversubscribed(crowd, budget, summary, machine.quota_source)


def _oversubscribed(crowd: list[Case], budget: int, summary: str, limit: str | None) -> Finding:
    busiest = max(crowd, key=lambda case: running(case) or 0)
    name = next(iter(threads.requests(busiest.env)), None)
    cause = (
        f"{busiest.setting.show(name)} sets the count" if name else "the count is torch's default"
    )
    if len(crowd) > budget:
        fix = f"start at most {count(budget, 'rank')} there, or give the job more CPUs"
    else:
        each = min(budget // len(crowd), threads.recommended(busiest.machine) or budget)
        changes = {k: v for case in crowd for k, v in case.threads_fix(each).items()}
        fix = busiest.shell.fix(changes)
    if set_at := busiest.torch.threads_set_at:
        cause = f"torch.set_num_threads() is called at {set_at}"
        fix = f"remove that call, and {fix}"
    return OVERSUBSCRIBED("warn", summary, lines(limit, cause), fix)


def _unpin(case: Case, ranks: int) -> str:
    """Without a mask torch would take every core in each rank, so the count is part of the fix."""
    room = min(_room([], [], case), case.machine.physical_cores or MAX_CPUS)
    how = {
        "Slurm": "with `srun --cpu-bind=none`",
        "Open MPI": "with `mpirun --bind-to none`",
    }.get(_rank(case).launcher or "", "without taskset, numactl or the launcher's binding")
    return (
        f"start the ranks {how}, after: {case.shell.fix(case.threads_fix(max(1, room // ranks)))}"
    )


def _together(crowd: list[Case]) -> str:
    return f"{len(crowd)} ranks run {sum(running(case) or 0 for case in crowd)} threads"


def _rank(case: Case) -> Rank:
    return case.snapshot.rank or Rank()
