"""Notices every change to the values of weights, for whatever keeps a copy of them.

torch's version counter misses writes through `.data` or numpy, fused optimizers, and everything
under `inference_mode`. So the memory itself is compared: small pieces byte for byte, and whole
pages by a checksum. The checksum is skipped while the page tables show that nothing was written.
"""

from __future__ import annotations

import ctypes
import os
from operator import methodcaller
from typing import Any, Iterable

import torch

from ....core.failures import suppress_ours
from .pages import PAGE, Span, pages

# Comparing fewer bytes is as quick as asking the kernel about them.
_MIN_SPAN = 1 << 15
_WORDS_IN_A_ROW = 512
_ADDRESS, _COUNT = methodcaller("data_ptr"), methodcaller("numel")


class Tracker:
    """Tracks dense tensors on the CPU. It refers to none of them, not even weakly, which would
    break `swap_tensors`."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        tensors = list(tensors)
        self._places, self._pages = _places(tensors), pages()
        self._pieces: list[memoryview] = []
        self._blocks: list[_Block] = []
        # A device writes to pinned memory without a page fault.
        can_be_watched = not any(tensor.is_pinned() for tensor in tensors)
        for start, end in address_ranges(tensors):
            memory = memoryview((ctypes.c_char * (end - start)).from_address(start)).cast("B")
            first, last = -start % PAGE, end - start - end % PAGE
            if last - first < _MIN_SPAN:
                self._pieces.append(memory)
                continue
            span = Span(start + first, start + last)
            span.can_be_watched = can_be_watched
            self._pieces += filter(len, (memory[:first], memory[last:]))
            self._blocks.append(_Block(span, memory[first:last]))
        self._bytes = list(map(bytes, self._pieces))
        self._faults: object = None
        self._files = dict.fromkeys(name for block in self._blocks for name in block.span.files)
        self._states = list(map(_state, self._files))
        for block in self._blocks:
            block.is_unchanged()

    @property
    def unwatched_bytes(self) -> int:
        """How many bytes each check must read for a checksum."""
        spans = (block.span for block in self._blocks)
        return sum(span.end - span.start for span in spans if not span.can_be_watched)

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    def is_unchanged(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether these tensors are where the tracked ones were, and hold the same values."""
        # First, since the memory may have been freed.
        if _places(list(tensors)) != self._places:
            return False
        if not all(map(bytes.startswith, self._bytes, self._pieces)):
            return False
        return not self._blocks or self._are_blocks_unchanged()

    def _are_blocks_unchanged(self) -> bool:
        faults, states = self._pages.faults(), list(map(_state, self._files))
        if states != self._states:
            self._faults = None
            for block in self._blocks:
                block.span.doubt = object()
            self._states = states
        if faults == self._faults:
            return True
        if not all(map(_Block.is_unchanged, self._blocks)):
            return False
        self._faults = None if self.unwatched_bytes else faults
        return True


class _Block:
    """Whole pages, and their checksum at the first check."""

    def __init__(self, span: Span, memory: memoryview) -> None:
        self.span, self._memory = span, memory
        self._sums: list[Any] | None = None
        pages().arm(span)

    def is_unchanged(self) -> bool:
        span, check = self.span, self.span.is_unwritten
        if check and check() and span.doubt is None:
            return True
        # Other threads must not trust the pages until the sums are in.
        doubt = span.doubt = object()
        pages().arm(span)
        words = torch.frombuffer(self._memory, dtype=torch.int64).view(-1, _WORDS_IN_A_ROW)
        # By row and by column, so that values that have only changed places show too.
        sums = [words.sum(1), words.sum(0)]
        self._sums = self._sums or sums
        if not all(map(torch.equal, sums, self._sums)):
            return False
        if span.doubt is doubt:
            span.doubt = None
        return True


def _places(tensors: list[torch.Tensor]) -> tuple[list[int], list[int]]:
    return list(map(_ADDRESS, tensors)), list(map(_COUNT, tensors))


def address_ranges(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    """The tensors' addresses. Neighbours, as in a mapped checkpoint, make one range."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted(_range(tensor) for tensor in tensors if tensor.numel()):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _range(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _state(file: str) -> object:
    with suppress_ours(OSError):
        status = os.stat(file)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
