"""Ending a process that we started, with all that it has started."""

import contextlib
import os
import signal
import sys


def end_tree(pid: int, *, is_reaped: bool = False) -> None:
    """Kills the process, its descendants, and the process group if it leads one.

    Once the process has been waited for, its id may be another's, so only its group is left.
    """
    if not is_reaped:
        import psutil  # too slow to load for every command

        with contextlib.suppress(psutil.Error, OSError):
            root = psutil.Process(pid)
            # Parents first, so that no wrapper goes on to its next line or restarts a worker.
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.Error, OSError):
                    process.kill()
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
