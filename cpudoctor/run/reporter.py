"""The half of `run` that can wait until the command has started."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from cpudoctor import console
from cpudoctor.checks import diagnose
from cpudoctor.core.machine.host import Host
from cpudoctor.core.plan.planner import Options, Plan
from cpudoctor.files import write_atomically
from cpudoctor.launch import plans
from cpudoctor.model import documents
from cpudoctor.model.report import Finding, Report
from cpudoctor.model.snapshot import Run
from cpudoctor.probes.privacy import scrub
from cpudoctor.probes.shell import users_shell
from cpudoctor.render.finding import finding_text
from cpudoctor.run import text
from cpudoctor.run.observer import Observer


class Reporter:
    def __init__(
        self,
        pid: int,
        env: dict[str, str],
        events: str | None,
        options: Options,
        saved: Plan | None,
    ) -> None:
        self._host, self._colour = Host(environ=env), console.wants_colour(sys.stderr)
        self._options, self._saved = options, saved
        self.observer = Observer(self._host, pid, events, self._warn)
        self._shell = users_shell(self._host)[0].name

    def _warn(self, finding: Finding) -> None:
        console.aside(f"cpudoctor: {finding_text(finding, self._colour)}\n")

    def conclude(self, status: int, file: Path | None, **facts: Any) -> None:
        """`facts` are the fields of the Run that only the launcher knows."""
        snapshot = self.observer.finish(Run(**facts), status)
        snapshot = replace(
            snapshot, shell=self._shell, options=self._options, plan_file=self._saved
        )
        # The terminal gets real paths, as in a traceback; only the file is made to be passed on.
        console.aside(text.render(snapshot.run or Run(), diagnose(snapshot), self._colour))
        if file:
            snapshot = scrub(snapshot, self._host)
            report = Report(snapshot, tuple(diagnose(snapshot)), plans.plan_for(snapshot))
            write_atomically(file, documents.dumps(documents.report_document(report)).encode())
