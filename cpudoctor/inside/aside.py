"""Does work in a helper thread, while the calling thread waits.

Signal handlers run only in the main thread. So an exception of theirs cannot leave the work half
done, or be swallowed by a library that does it. It is raised once the helper has ended.
"""

from __future__ import annotations

import contextvars
import importlib
import math
import sys
import threading
import time
from typing import Any, Callable

from ..core.failures import foreign, with_cleanup
from .shared import shared

# Windows delivers Ctrl-C only between waits.
_POLL_SECONDS = 0.02
# A helper that has been told to stop is waited for this long, and then left to end by itself: it
# may be waiting for a C++ compiler.
_GRACE_SECONDS = 2.0
# The request is lost if it arrives in a destructor. A second one should miss the first's cleanup.
_RESEND_SECONDS = 1.0


class TooSlow(Exception):
    """The work was stopped at its time limit."""


class _Stop(BaseException):
    pass


class _Helper(threading.Thread):
    def __init__(self, work: Callable[[], Any]) -> None:
        # No daemon: the interpreter must not shut down under torch's native code.
        super().__init__(name="cpudoctor-helper", daemon=False)
        # Looked up here, since the caller may hold the lock for shared objects.
        self._helpers = helpers()
        self._work, self._variables = work, contextvars.copy_context()
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_working = self.is_cancelled = self.is_done = False
        self._told_at = self._leave_at = math.inf
        # A model may be called while its own module is being imported, and Dynamo imports that
        # module too. The helper would wait for the caller, so it borrows the caller's locks.
        self._borrowed = _import_locks(threading.get_ident())
        # Only for waiting: an interrupt can come between taking a lock and learning of it.
        self.wake = threading.Lock()
        self.wake.acquire()

    def run(self) -> None:
        try:
            self.is_working = True
            self._helpers.add(threading.get_ident())
            if not self.is_cancelled:
                self.give_locks_to(threading.get_ident())
                self.result = self._variables.run(self._work)
        except BaseException as error:  # handed to the thread that waits
            self.error = error
        finally:
            self.is_working, self.is_done = False, True
            self._helpers.discard(threading.get_ident())
            self.wake.release()

    def give_locks_to(self, thread: int) -> None:
        for lock in self._borrowed:
            lock.owner = thread

    def stop(self) -> bool:
        """Asks it to stop, but never within an import. True once it is time to leave it behind."""
        import ctypes

        now, send = time.monotonic(), ctypes.pythonapi.PyThreadState_SetAsyncExc
        target = ctypes.c_ulong(self.ident or 0), ctypes.py_object(_Stop)
        is_due = not 0 <= now - self._told_at < _RESEND_SECONDS
        if any(lock not in self._borrowed for lock in _import_locks(self.ident)):
            self._leave_at = math.inf
        elif is_due and self.is_working:
            send(*target)
            self._told_at, self._leave_at = now, min(self._leave_at, now + _GRACE_SECONDS)
        return now > self._leave_at


def run_aside(work: Callable[[], Any], seconds: float | None = None) -> Any:
    """The result of the work. Given `seconds`, the work is stopped after them, with TooSlow, or by
    an interrupt. Otherwise it always runs to its end."""
    helper, caller = _Helper(work), threading.get_ident()
    with_cleanup(lambda: _wait_for(helper, seconds), lambda: helper.give_locks_to(caller))
    if helper.ident is None:  # the process may start no more threads
        return work()
    if not helper.is_done or isinstance(helper.error, _Stop):
        raise TooSlow(f"it was stopped after {seconds:.0f} s")
    try:
        if helper.error is not None:
            raise helper.error
        return helper.result
    finally:
        helper.error = None  # or it and this frame would keep each other alive


def _wait_for(helper: _Helper, seconds: float | None) -> None:
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    interrupts: list[BaseException] = []
    # An atexit handler is still the program, though the main thread counts as ended there.
    is_ours = threading.current_thread().name.startswith("cpudoctor")
    while helper.is_working or not helper.is_cancelled:
        try:
            if helper.ident is None:
                helper.start()
            while not helper.is_done:
                is_late = interrupts or time.monotonic() > deadline
                is_late = is_late or (is_ours and _has_program_ended())
                if seconds is not None and is_late and helper.stop():
                    break
                helper.wake.acquire(timeout=_POLL_SECONDS)
            break
        except BaseException as error:
            helper.is_cancelled = True
            if helper.ident is not None or foreign(error):
                interrupts.append(error)
    if interrupts:
        raise interrupts.pop()
    if helper.is_done:
        helper.join()


def _has_program_ended() -> bool:
    """Whether Python only waits for threads of ours."""
    if threading.main_thread().is_alive():
        return False
    others = (one for one in threading.enumerate() if one.is_alive() and not one.daemon)
    return all(one.name.startswith("cpudoctor") for one in others)


def import_aside(name: str) -> Any:
    """Imports a module, whole whatever interrupts the program meanwhile."""
    # While torch itself is being imported, an interrupt fails that import anyway.
    if name in sys.modules or any(k.name == "torch" for k in _import_locks(threading.get_ident())):
        return importlib.import_module(name)
    return run_aside(lambda: importlib.import_module(name))


def import_class(package: str, path: str) -> Any:
    """The class that a table names as MODULE.CLASS."""
    module, _, name = path.rpartition(".")
    return getattr(import_aside(f"{package}.{module}"), name)


def helpers() -> set[int]:
    """The helper threads that are at work."""
    return shared("helpers", set)


def _import_locks(thread: int | None) -> list[Any]:
    """One for each module that the thread is in the middle of importing."""
    locks = [
        reference() for reference in sys.modules["_frozen_importlib"]._module_locks.copy().values()
    ]
    return [lock for lock in locks if lock is not None and lock.owner == thread]
