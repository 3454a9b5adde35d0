"""Many reports side by side: the ranks of a job, or saved files."""

from dataclasses import dataclass

from cpudoctor.model.report import Finding, Report


@dataclass(frozen=True)
class Member:
    label: str
    report: Report
    # Members with the same job ran at the same time. None stands alone.
    job: str | None = None


@dataclass(frozen=True)
class Difference:
    """One fact of a group against the same fact of the reference group."""

    fact: str
    value: str | None
    reference: str | None
    # "group", "reference", or None where the reports do not tell.
    favours: str | None = None
    why: str = ""
    # For the side that is not favoured; without one, for the group.
    fix: str = ""


@dataclass(frozen=True)
class Group:
    members: tuple[Member, ...]
    # What matters most comes first.
    differences: tuple[Difference, ...] = ()

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(member.label for member in self.members)


@dataclass(frozen=True)
class Folded:
    """A finding, once for all the members that have it."""

    finding: Finding
    labels: tuple[str, ...]


@dataclass(frozen=True)
class Fleet:
    members: tuple[Member, ...]
    # The odd ones first; the last is the reference.
    groups: tuple[Group, ...]
    findings: tuple[Folded, ...]
