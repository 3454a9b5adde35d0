"""Gives back the pages of a mapped checkpoint, once an engine has its own copy of those weights.

They are read from the file again when they are needed. A page that has been written is no longer
the file's, and stays.
"""

from __future__ import annotations

import _thread
import ctypes
import inspect
import mmap
import os
import re
import signal
import sys
import threading
from types import FrameType
from typing import Any, Callable, Iterable

import torch

from ....core.failures import suppress_ours, with_cleanup
from ....core.machine.tasks import mark_thread_as_ours
from ...other_threads import other_frames
from ...stack import is_ours, is_users_file, outwards
from .pages import PAGE
from .tracker import address_ranges

# The top byte of a page's entry in pagemap, as 1 if the page is in memory and is a file's.
_IS_FILES = bytes(top & 0xA0 == 0xA0 for top in range(256))
# Our functions in which a thread waits for a helper or for an engine.
_WAITING = ("_wait_for", "wait")
# An engine copies about 20 MB in this time.
_PAUSE_SECONDS = 0.02


def while_giving_back(weights: Iterable[torch.Tensor], work: Callable[[], Any]) -> Any:
    """Does work that reads each weight once and changes none. The pages go as it gets on, so that
    the checkpoint is never in memory whole beside the engine's copy."""
    tensors = list(weights)
    going, running = _thread.allocate_lock(), _thread.allocate_lock()

    def give_back() -> None:
        mark_thread_as_ours()
        with running, suppress_ours():
            while not going.acquire(timeout=_PAUSE_SECONDS):
                give_back_file_pages(tensors)

    def start() -> Any:
        with suppress_ours(RuntimeError):  # no thread to be had
            _thread.start_new_thread(give_back, ())
        return _reading(work)

    def stop() -> None:
        if going.locked():
            going.release()
        # The program may write to a weight next.
        with running:
            give_back_file_pages(tensors)
            tensors.clear()

    going.acquire()
    return with_cleanup(start, stop)


def _reading(work: Callable[[], Any]) -> Any:
    """A thread with this on its stack writes to no weight."""
    return work()


def give_back_file_pages(weights: Iterable[torch.Tensor]) -> None:
    if sys.platform != "linux" or _has_users_handler():
        return
    advise = ctypes.PyDLL(None).madvise
    advise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    with suppress_ours(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for start, end in address_ranges(list(weights)):
            first, last = -(-start // PAGE), end // PAGE
            # A write that came between reading the entries and dropping the pages would be lost.
            if first >= last or not _is_alone():
                continue
            entries = os.pread(pagemap.fileno(), 8 * (last - first), 8 * first)
            tops = entries[7 * (sys.byteorder == "little") :: 8].translate(_IS_FILES)
            for run in re.finditer(b"\1+", tops):
                if not _is_alone():
                    return
                advise((first + run.start()) * PAGE, len(run[0]) * PAGE, mmap.MADV_DONTNEED)


def _is_alone() -> bool:
    """Whether no other thread can write to a weight now: each is ours, or waits for ours."""
    # tqdm's monitor is left over from loading the checkpoint.
    idle = {one.ident for one in threading.enumerate() if type(one).__module__ == "tqdm._monitor"}
    with other_frames() as frames:
        return all(_is_harmless(frame) for thread, frame in frames.items() if thread not in idle)


def _is_harmless(frame: FrameType) -> bool:
    codes = [one.f_code for one in outwards(frame)]
    if is_ours(codes[0].co_filename) and codes[0].co_name in _WAITING:
        return True
    return _reading.__code__ in codes or all(is_ours(code.co_filename) for code in codes)


def _has_users_handler() -> bool:
    """One may load new weights, between any two steps of ours."""
    handlers = filter(callable, map(signal.getsignal, range(1, signal.NSIG)))
    codes = [getattr(one, "__code__", None) for one in handlers if not inspect.isbuiltin(one)]
    return any(
        not c or (is_users_file(c.co_filename) and not is_ours(c.co_filename)) for c in codes
    )
