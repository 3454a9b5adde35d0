"""Folds the watchers' events into facts, in memory that does not grow with the job."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeVar

from cpudoctor.model.decode import decode
from cpudoctor.model.snapshot import (
    Assignment,
    Churn,
    HalfUse,
    Place,
    Process,
    Run,
    Script,
    ThreadChange,
)

K = TypeVar("K")
V = TypeVar("V")
# Of each kind of fact. A program with more than this has made its point.
_KEPT = 32
_LONGEST_LINE = 1 << 20


class Events:
    def __init__(self, path: str | None) -> None:
        self._path, self._offset = path, 0
        self.living: dict[int, Process] = {}
        self._ended: dict[str, Process] = {}
        # With the value, and the process that set it.
        self._late: dict[tuple[str, str], tuple[Assignment, str, int]] = {}
        self._halves: dict[HalfUse, None] = {}
        self._changes: dict[ThreadChange, int] = {}
        self._forks: dict[str, Place] = {}
        self._safe_forks: dict[str, None] = {}
        self._boosts: dict[str, None] = {}
        self._churn: Churn | None = None
        self._watched = self._workers = False

    @property
    def forks(self) -> tuple[Place, ...]:
        return tuple(place for at, place in self._forks.items() if at not in self._safe_forks)

    def read(self, alive: Collection[int] = ()) -> None:
        """Takes in the new events. Processes that are no longer alive are folded together."""
        gone = self.living.keys() - set(alive)
        try:
            with open(self._path or "", "rb") as file:
                file.seek(self._offset)
                while (line := file.readline(_LONGEST_LINE)).endswith(b"\n"):
                    self._offset += len(line)
                    self._take(line)
        except OSError:
            pass
        for pid in gone:
            process = self.living.pop(pid)
            _keep(self._ended, repr(process), process)

    def _take(self, line: bytes) -> None:
        try:
            event = json.loads(line)
            self._fold(event, event.get("pid", 0))
        except (ValueError, AttributeError, KeyError):
            pass  # Windows does not append atomically

    def _fold(self, event: dict[str, Any], pid: int) -> None:
        self._watched = True
        self._workers = self._workers or "workers" in event
        if "process" in event:
            process = decode(Process, event["process"])
            if pid not in self.living:
                self._credit_late_settings(process, pid)
            self.living[pid] = process
        elif "late" in event:
            late = decode(Assignment, event["late"])
            _keep(self._late, (late.name, late.place.at), (late, event["value"], pid))
        elif "half" in event:
            _keep(self._halves, decode(HalfUse, event["half"]), None)
        elif "change" in event:
            _keep(self._changes, decode(ThreadChange, event["change"]), pid)
        elif "reclaimed" in event:
            # The script has set its own count since.
            self._changes = {change: by for change, by in self._changes.items() if by != pid}
        elif "fork" in event:
            _keep(self._forks, event["fork"]["at"], decode(Place, event["fork"]))
        elif "safe_fork" in event:
            _keep(self._safe_forks, event["safe_fork"], None)
        elif "boost" in event:
            _keep(self._boosts, decode(str, event["boost"]), None)
        elif "churn" in event:
            churn = decode(Churn, event["churn"])
            if self._churn is None or churn.page_faults > self._churn.page_faults:
                self._churn = churn
        elif "started" in event:
            # If it is one that we know, it has started itself again, and all it set is in time.
            self._late = {key: row for key, row in self._late.items() if row[2] != pid}
            self.living.pop(pid, None)

    def _credit_late_settings(self, process: Process, pid: int) -> None:
        """A setting that reached another process in time was probably meant for it."""
        for key, (late, value, setter) in self._late.items():
            if setter != pid and process.env.get(late.name) == value:
                self._late[key] = (replace(late, inherited=True), value, setter)

    def script(self, program: str) -> Script | None:
        assignments = tuple(late for late, _, _ in self._late.values())
        return Script(program, 0, assignments, tuple(self._halves)) if self._watched else None

    def complete(self, run: Run) -> Run:
        processes = {**self._ended, **{repr(process): process for process in self.living.values()}}
        return replace(
            run,
            watched=self._watched,
            processes=tuple(processes.values())[:_KEPT],
            changes=tuple(self._changes),
            forks=self.forks,
            data_loader_workers=self._workers,
            churn=self._churn,
            boosts_that_acted=tuple(self._boosts),
        )


def _keep(facts: dict[K, V], key: K, value: V) -> None:
    if len(facts) < _KEPT:
        facts.setdefault(key, value)
