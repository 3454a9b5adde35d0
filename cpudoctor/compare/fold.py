"""Folds members that are alike into groups, and findings that are alike into one."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from cpudoctor.checks import ranks
from cpudoctor.checks.base import lines
from cpudoctor.compare import nodes
from cpudoctor.compare.traits import TRAITS, Side, similar_sizes, variables
from cpudoctor.model.fleet import Difference, Fleet, Folded, Group, Member
from cpudoctor.model.report import WORST_FIRST, Finding

# One rank's guesses at what a finding about its whole node says.
_SUPERSEDED = ("threads.over-shared", "threads.too-many-processes")
_COSTLY = {trait.name for trait in TRAITS if trait.costly}
_FIGURE = re.compile(r"[\d.]+( [KMGT]?i?B)?")


def fold(members: Sequence[Member], wanted: Callable[[Finding], bool]) -> Fleet:
    """Labels must be unique. The groups do not depend on which findings are wanted."""
    groups = _groups(members)
    placed = [folded for folded in nodes.placement(members) if wanted(folded.finding)]
    crowded = {label for f in placed if f.finding.status == "warn" for label in f.labels}
    own = (
        Folded(finding, (member.label,))
        for member in members
        for finding in member.report.findings
        if finding.status != "ok"
        and wanted(finding)
        and not (finding.id in _SUPERSEDED and member.label in crowded)
    )
    odd = [folded for folded in _differing(groups) if wanted(folded.finding)]
    findings = sorted(
        [*_merge(placed), *odd, *_merge(own)],
        key=lambda folded: (WORST_FIRST.index(folded.finding.status), len(folded.labels)),
    )
    return Fleet(tuple(members), groups, tuple(findings))


def _groups(members: Sequence[Member]) -> tuple[Group, ...]:
    sizes = similar_sizes([member.report for member in members])
    alike: dict[object, list[Member]] = {}
    for member in members:
        side = Side(member.report, sizes)
        key = (*(trait.read(side) for trait in TRAITS), *sorted(variables(side).items()))
        alike.setdefault(key, []).append(member)
    sides = [(group, Side(group[0].report, sizes)) for group in alike.values()]
    # Among the largest groups, the reference is one that the costly differences favour.
    usual, reference = sides[0]
    for group, side in sides[1:]:
        if len(group) > len(usual) or (len(group) == len(usual) and _ahead(side, reference)):
            usual, reference = group, side
    odd = [
        Group(tuple(group), tuple(_differences(side, reference)))
        for group, side in sides
        if group is not usual
    ]
    odd.sort(key=lambda group: (not _behind(group), len(group.members)))
    return (*odd, Group(tuple(usual)))


def _ahead(side: Side, other: Side) -> bool:
    for trait in TRAITS:
        ours, theirs = trait.read(side), trait.read(other)
        if ours != theirs and (favoured := _favours(trait.beats, side, other, ours, theirs)):
            return favoured == "group"
    return False


def _favours(
    beats: Callable[[Side, Side], bool], side: Side, reference: Side, *values: str | None
) -> str | None:
    if None in values:
        return None
    return "reference" if beats(reference, side) else "group" if beats(side, reference) else None


def _differences(side: Side, reference: Side) -> Iterator[Difference]:
    for trait in TRAITS:
        ours, theirs = trait.read(side), trait.read(reference)
        if ours == theirs:
            continue
        if ours is None or theirs is None:
            yield Difference(trait.name, ours, theirs)
            continue
        favours = _favours(trait.beats, side, reference)
        if trait.costly and not favours:
            # Such as more threads than there are cores for, which has an entry of its own.
            yield Difference(trait.name, ours, theirs)
            continue
        fix = trait.fix(reference, side) if favours == "group" else trait.fix(side, reference)
        yield Difference(trait.name, ours, theirs, favours, trait.why, fix)
    here, there = variables(side), variables(reference)
    for name in sorted(here.keys() | there.keys()):
        if here.get(name) != there.get(name):
            yield Difference(name, here.get(name, "not set"), there.get(name, "not set"))


def _behind(group: Group) -> bool:
    return any(d.favours == "reference" and d.fact in _COSTLY for d in group.differences)


def _differing(groups: Sequence[Group]) -> Iterator[Folded]:
    *odd, usual = groups
    usual_jobs = {member.job for member in usual.members} - {None}
    for group in odd:
        one_job = any(member.job in usual_jobs for member in group.members)
        unplanned = one_job or len(group.members) < len(usual.members)
        facts = [difference.fact for difference in group.differences]
        more = f" and {len(facts) - 4} more" if len(facts) > 4 else ""
        fixes = (d.fix for d in group.differences if d.favours == "reference" and d.fix)
        finding = ranks.DIFFER(
            "warn" if unplanned and _behind(group) else "info",
            f"unlike {_inline(usual.members[0].label)} in: {', '.join(facts[:4])}{more}",
            fix=next(fixes, ""),
        )
        yield Folded(finding, group.labels)


def _inline(label: str) -> str:
    """A line end in a file's name must not start a line of the report."""
    return label.replace("\n", "\\n")


def _merge(found: Iterable[Folded]) -> Iterator[Folded]:
    """Findings that differ only in their figures are one, if the same fix cures them."""
    alike: dict[object, list[Folded]] = {}
    for folded in found:
        finding = folded.finding
        key = (finding.id, finding.status, finding.fix, _FIGURE.sub("", finding.summary))
        alike.setdefault(key, []).append(folded)
    for first, *rest in alike.values():
        finding = first.finding
        if any(other.finding != finding for other in rest):
            note = f"the details are those of {_inline(first.labels[0])}"
            finding = replace(finding, evidence=lines(finding.evidence, note))
        labels = (label for folded in (first, *rest) for label in folded.labels)
        yield Folded(finding, tuple(dict.fromkeys(labels)))
