"""`check --all-ranks`."""

import contextlib
import json
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from cpudoctor import console
from cpudoctor.compare import report as fleet
from cpudoctor.compare.gather import find_meeting, gather
from cpudoctor.core.machine.host import Host
from cpudoctor.errors import BadInput, Failure
from cpudoctor.model import documents
from cpudoctor.model.fleet import Member
from cpudoctor.model.report import Report
from cpudoctor.render.view import View


def run(
    examine: Callable[[], Report], python: str | None, timeout: float, view: View, strict: bool
) -> int:
    host = Host()
    meeting = find_meeting(host)
    with _tidy_end():
        report = examine()
        snapshot, rank = report.snapshot, meeting.rank
        if snapshot.rank:  # a recorded machine keeps its node, and takes this rank's number
            rank = replace(snapshot.rank, number=rank.number, size=rank.size)
        report = replace(report, snapshot=replace(snapshot, rank=rank))
        payloads = gather(host, meeting, documents.report_line(report), snapshot, python, timeout)
    if not payloads:
        return 0
    members = [_member(f"rank {number}", payload) for number, payload in enumerate(payloads)]
    status = fleet.report_on(members, view, strict)
    if status and "TORCHELASTIC_RUN_ID" in host.environ:
        console.note("rank 0 exits with 1 for the findings above; torchrun calls that a failure")
    return status


def _member(label: str, payload: str) -> Member:
    try:
        return Member(label, documents.parse_report(json.loads(payload), label), job="")
    except (ValueError, RecursionError, BadInput) as error:
        raise Failure(f"the report of {label} cannot be read: {error}") from error


@contextlib.contextmanager
def _tidy_end() -> Iterator[None]:
    """A launcher ends its ranks with SIGTERM, which would leave their children behind."""
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
