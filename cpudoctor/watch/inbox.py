"""Receives the results of the Pythons in a job, and ends the job when one has seen enough."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from cpudoctor.errors import Failure
from cpudoctor.inside.outbox import GO, READY, STOP


class Inbox:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    @property
    def asks_to_stop(self) -> bool:
        return Path(self.folder, STOP).exists()

    @property
    def is_ready(self) -> bool:
        return Path(self.folder, READY).exists()

    def release(self) -> None:
        Path(self.folder, GO).touch()

    def results(self) -> list[dict[str, Any]]:
        """One for each process that loaded torch."""
        found = []
        for path in sorted(Path(self.folder).glob("*.json")):
            with contextlib.suppress(OSError, ValueError):
                found.append(json.loads(path.read_bytes()))
        return found


@contextlib.contextmanager
def open_inbox() -> Iterator[Inbox]:
    for parent in (None, "/dev/shm"):
        try:
            folder = tempfile.TemporaryDirectory("", "cpudoctor-", parent, True)
        except OSError:
            continue
        with folder as path:
            yield Inbox(path)
        return
    raise Failure("no folder for temporary files can be written; name one in TMPDIR")


def end_tree(pid: int) -> None:
    """Parents first, so that no wrapper goes on to its next line or starts a worker again."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
