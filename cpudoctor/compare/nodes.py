"""Which members ran side by side, and what follows from that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cpudoctor.checks import ranks
from cpudoctor.checks.base import Case
from cpudoctor.core.variables import threads
from cpudoctor.core.words import count
from cpudoctor.model.fleet import Folded, Member
from cpudoctor.model.snapshot import Rank, Snapshot


def jobs(members: Sequence[Member]) -> list[list[Member]]:
    """A rank that occurs twice means several runs, whose reports cannot be told apart."""
    found: dict[str, list[Member]] = {}
    for member in members:
        if member.job is not None and member.report.snapshot.rank:
            found.setdefault(member.job, []).append(member)
    return [job for job in found.values() if len({_rank(m).number for m in job}) == len(job)]


def with_true_sharing(members: Sequence[Member]) -> dict[str, Snapshot]:
    """New snapshots, by label, where the launcher's variables miscount who shares a mask.

    LOCAL_WORLD_SIZE counts ranks that have masks of their own, and misses another launcher's.
    """
    changed = {}
    for job in filter(_whole, jobs(members)):
        for node in _nodes(job):
            masks = [ranks.mask(Case(member.report.snapshot)) for member in node]
            sharers, cpus = Counter(masks), len(frozenset().union(*masks))
            for member, mask in zip(node, masks, strict=True):
                snapshot = member.report.snapshot
                machine, options = snapshot.machine, snapshot.options
                if options.processes or (machine.cpu_quota or cpus) < cpus:
                    continue
                if sharers[mask] != threads.sharing(snapshot.env, machine).processes:
                    options = replace(options, processes=sharers[mask])
                    changed[member.label] = replace(snapshot, options=options)
    return changed


def placement(members: Sequence[Member]) -> Iterator[Folded]:
    for job in jobs(members):
        nodes, crowded = _nodes(job), False
        for node in nodes:
            for inside, finding in ranks.on_one_node([Case(m.report.snapshot) for m in node]):
                crowded = True
                yield Folded(finding, tuple(node[index].label for index in inside))
        labels, size = tuple(member.label for member in job), _rank(job[0]).size
        placed = sum(map(len, nodes))
        if placed < size and len(job) > 1:
            summary = f"the CPUs and threads of {size - placed} of the {size} ranks are not known"
            yield Folded(ranks.PLACEMENT("unknown", summary), labels)
        elif placed >= size and not crowded:
            summary = f"{count(size, 'rank')} on {count(len(nodes), 'node')}; none crowds another"
            yield Folded(ranks.PLACEMENT("ok", summary), labels)


def _nodes(job: list[Member]) -> list[list[Member]]:
    nodes: dict[str, list[Member]] = {}
    for member in job:
        case, node = Case(member.report.snapshot), _rank(member).node
        if node and case.machine.allowed_count and ranks.running(case):
            nodes.setdefault(node, []).append(member)
    return list(nodes.values())


def _whole(job: list[Member]) -> bool:
    return sum(map(len, _nodes(job))) == _rank(job[0]).size


def _rank(member: Member) -> Rank:
    return member.report.snapshot.rank or Rank()
