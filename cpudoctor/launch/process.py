"""Starts the command and stands in for it: its signals and its end are ours.

This is on the path to every launch, so it imports little.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
# systemd and Slurm signal each process in turn.
_GRACE = 0.05


class _Witness:
    """An idle process in our group, which dies of any signal that the whole group gets.

    Such a signal, Ctrl-C for one, has reached the command already, and must not reach it twice.
    """

    def __init__(self) -> None:
        self._process = self._start()

    def _start(self) -> "subprocess.Popen[bytes] | None":
        with contextlib.suppress(OSError):
            return subprocess.Popen(
                ["/bin/sh", "-c", "ulimit -c 0; read line"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
            )
        return None

    def saw(self, number: int) -> bool:
        deadline = time.monotonic() + _GRACE
        while self._process and time.monotonic() < deadline:
            status = self._process.poll()
            if status is not None:
                self.end()
                self._process = self._start()
                return status == -number
            time.sleep(0.002)
        return False

    def end(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()


def run_command(
    command: Sequence[str],
    env: Mapping[str, str],
    on_start: Callable[[int], None],
    stdout: int | None = None,
) -> int:
    """The exit status, or minus the signal. Raises OSError if the command cannot be started."""
    witness: _Witness | None = None
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        # Windows sends Ctrl-C to every process of the console.
        if sys.platform == "win32":
            return
        if witness is None:
            early.append(number)
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if not (witness.saw(number) and os.getpgid(child.pid) == os.getpgrp()):
                os.kill(child.pid, number)

    names = ("SIGINT", "SIGBREAK") if sys.platform == "win32" else _FORWARDED
    previous = {n: signal.getsignal(n) for n in (getattr(signal, name) for name in names)}
    try:
        # The command inherits what nohup has ignored, and may still set a handler for it.
        for number, handler in previous.items():
            if handler != signal.SIG_IGN:
                signal.signal(number, forward)
        child = subprocess.Popen(command, env=env, stdout=stdout, close_fds=False)
        for number in previous:
            signal.signal(number, forward)
        witness = None if sys.platform == "win32" else _Witness()
        for number in early:
            child.send_signal(number)
        on_start(child.pid)
        return child.wait()
    finally:
        if witness:
            witness.end()
        for number, handler in previous.items():
            # A second Ctrl-C must not cost the findings.
            signal.signal(number, signal.SIG_IGN if number == signal.SIGINT else handler)


def leave_signals_to_main_thread() -> None:
    """A signal taken by another thread would not wake the one that forwards it."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def exit_like(status: int) -> NoReturn:
    """Dies of the same signal, so that a shell loop stops on Ctrl-C as it would have."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        status = 128 - status  # a container's first process cannot signal itself
    # Windows' crash codes are unsigned, and os._exit takes a C int.
    os._exit(status - (1 << 32) if status >= 1 << 31 else status)
