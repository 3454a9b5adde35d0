"""Which findings a command shows, in which form, and the exit status that follows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from cpudoctor.checks import CATALOGUE, diagnose, worst_first
from cpudoctor.cli.explain import matching_ids
from cpudoctor.errors import BadInput
from cpudoctor.model.report import Finding
from cpudoctor.model.snapshot import Snapshot


@dataclass(frozen=True)
class View:
    json: bool
    markdown: bool
    only: list[str]
    skip: list[str]
    shell: str | None = None

    def __post_init__(self) -> None:
        if self.json and self.markdown:
            raise BadInput("--json and --markdown cannot be used together")
        self.filter()

    def filter(self) -> Callable[[Finding], bool]:
        only, skip = (
            {id for given in names for name in given.split(",") for id in matching_ids(name)}
            for names in (self.only, self.skip)
        )
        return lambda finding: finding.id not in skip and (not only or finding.id in only)


def judged(snapshot: Snapshot, saved: Iterable[Finding]) -> tuple[Finding, ...]:
    """The checks' findings, and those of a saved report that no check here could make again."""
    kept = [finding for finding in saved if finding.id not in CATALOGUE]
    return tuple(worst_first([*diagnose(snapshot), *kept]))


def exit_status(findings: Iterable[Finding], strict: bool) -> int:
    return int(any(f.status == "fail" or (strict and f.status == "warn") for f in findings))
