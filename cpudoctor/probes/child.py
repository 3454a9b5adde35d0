"""Runs a module of `inside.probes` in another Python, within a time limit and a limit on output."""

import contextlib
import json
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from cpudoctor.inside.probes import start
from cpudoctor.processes import end_tree

_KEPT_CHARACTERS = 16_000
_LONGEST_LINE = 1 << 20
_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "SIGILL (illegal instruction)",
    0xC0000135: "a missing DLL",
    0xC0000409: "a fatal error in the C runtime",
}


@dataclass
class Outcome:
    facts: dict[str, Any] = field(default_factory=dict)
    stage: str = "start"
    stages: list[str] = field(default_factory=lambda: ["start"])
    # What else the process printed, by stage: the end of it, where there was much.
    output: dict[str, str] = field(default_factory=dict)
    # None if the time ran out.
    status: int | None = None

    @property
    def ending(self) -> str:
        status = self.status
        if status is None:
            return "did not finish in time"
        if status in _WINDOWS_CRASHES:
            return f"died of {_WINDOWS_CRASHES[status]}"
        # A wrapper script reports its child's signal as 128 + the number.
        number = -status if status < 0 else status - 128
        if number in list(signal.Signals):
            meaning = (signal.strsignal(number) or "signal").lower()
            return f"died of {signal.Signals(number).name} ({meaning})"
        return f"exited with status {status}"


def run_inside(
    python: str,
    module: str,
    request: Mapping[str, object],
    env: Mapping[str, str],
    timeout: float,
    on_stage: Callable[[str], None] = lambda stage: None,
    *,
    feed: bytes = b"",
    stage_limits: Mapping[str, float] | None = None,
) -> Outcome:
    """`feed` is the child's standard input. Raises OSError if the program cannot be started."""
    # The child prints its stack just before the limit, which tells where it hangs.
    argument = json.dumps({**request, "patience": timeout * 0.85})
    process = subprocess.Popen(
        [python, start.__file__, module, argument],
        stdin=subprocess.PIPE if feed else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**env, "PYTHONIOENCODING": "utf-8:backslashreplace"},
        start_new_session=True,
    )
    outcome = Outcome()
    stages: queue.SimpleQueue[str] = queue.SimpleQueue()
    reader = threading.Thread(target=_read, args=(process.stdout, outcome, stages), daemon=True)
    deadline = latest = time.monotonic() + timeout
    try:
        reader.start()
        if feed:
            threading.Thread(target=_write, args=(process.stdin, feed), daemon=True).start()
        # Not until the pipe closes: a process that the import started may hold it for ever.
        while outcome.stage != "done" and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                on_stage(stage := stages.get(timeout=0.02))
                deadline = min(latest, time.monotonic() + (stage_limits or {}).get(stage, timeout))
            outcome.status = process.poll()
            if outcome.status is not None:
                break
    finally:
        end_tree(process.pid, is_reaped=process.returncode is not None)
        # A process that waits on a dead network disk cannot be ended at all.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
    reader.join(1)
    if outcome.stage == "done":
        outcome.status = 0
    return outcome


def _write(pipe: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(OSError), pipe:
        pipe.write(data)


def _read(pipe: IO[bytes], outcome: Outcome, stages: "queue.SimpleQueue[str]") -> None:
    with pipe:
        while raw := pipe.readline(_LONGEST_LINE):
            line = raw.decode("utf-8", "replace")
            if line.startswith(start.MARK):
                with contextlib.suppress(ValueError):
                    facts = json.loads(line[len(start.MARK) :])
                    outcome.facts.update(facts)
                    if "stage" in facts:
                        outcome.stages.append(facts["stage"])
                        outcome.stage = facts["stage"]
                        stages.put(outcome.stage)
            elif line.strip():
                so_far = outcome.output.get(outcome.stage, "") + line.rstrip() + "\n"
                outcome.output[outcome.stage] = so_far[-_KEPT_CHARACTERS:]
