"""Which findings a command shows, in which form, and the exit status that follows."""

from collections.abc import Iterable
from dataclasses import dataclass

from cpudoctor.checks import CATALOGUE, diagnose, worst_first
from cpudoctor.model.report import Finding
from cpudoctor.model.snapshot import Snapshot


@dataclass(frozen=True)
class View:
    json: bool
    markdown: bool
    only: frozenset[str]
    skip: frozenset[str]
    shell: str | None = None

    def shows(self, finding: Finding) -> bool:
        return finding.id not in self.skip and (not self.only or finding.id in self.only)


def judged(snapshot: Snapshot, saved: Iterable[Finding]) -> tuple[Finding, ...]:
    """The checks' findings, and those of a saved report that no check here could make again."""
    kept = [finding for finding in saved if finding.id not in CATALOGUE]
    return tuple(worst_first([*diagnose(snapshot), *kept]))


def exit_status(findings: Iterable[Finding], strict: bool) -> int:
    return int(any(f.status == "fail" or (strict and f.status == "warn") for f in findings))
