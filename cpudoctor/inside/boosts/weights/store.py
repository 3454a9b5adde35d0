"""Every second copy of a weight, under one budget of bytes.

It refers to no tensor of the program's, not even weakly, which would break `swap_tensors`.
"""

from __future__ import annotations

import os
import threading
from typing import Any, Callable, Hashable, Iterable

import torch

from ....core.machine.detect import read_ram
from ....core.machine.host import Host
from ...aside import import_aside
from ...tap.torch_compat import private
from ...weak import ByIdentity
from .. import outcomes as why
from ..tuning_budget import TuningBudget
from .tracker import Tracker

# The copies get half of what is free beyond this, within the cgroup's limit.
_RESERVE = 256 << 20


class _Copy:
    def __init__(self, sources: list[Any], size: int, make: Callable[[], Any]) -> None:
        originals = list(filter(_is_tensor, sources))
        self.size, self.stamp = size, list(map(_stamp, sources))
        self._tracker = Tracker(originals)
        self.value = make()
        self.users: set[Hashable] = set()
        # While these last, no other storage can have the address that is in the stamp.
        reference = import_aside("torch.multiprocessing.reductions").StorageWeakRef
        self._storages = [reference(tensor.untyped_storage()) for tensor in originals]

    def is_of(self, sources: list[Any]) -> bool:
        is_same = self.stamp == list(map(_stamp, sources))
        return is_same and self._tracker.is_unchanged(filter(_is_tensor, sources))


class Store:
    def __init__(self, budget: TuningBudget, host: Host | None = None) -> None:
        self._budget, self._host, self._pid = budget, host, os.getpid()
        self._copies: ByIdentity[dict[Hashable, _Copy]] = ByIdentity()
        self._lock = threading.Lock()
        self.made = 0

    @property
    def size(self) -> int:
        return sum(copy.size for _, _, copy in self._all())

    def copy(
        self,
        owner: Any,
        key: Hashable,
        user: Hashable,
        sources: Iterable[Any],
        make: Callable[[], Any],
    ) -> Any:
        """What `make` gives, until a tensor or setting among `sources` changes. The first is the
        weight. The copy lasts until its owner goes or all its users release it."""
        sources = list(sources)
        copy = self._copies.get(owner, {}).get(key)
        if copy is None or not copy.is_of(sources):
            if os.getpid() != self._pid:
                raise why.Declined(why.FORKED)
            with self._lock:
                copy = self._budget.charge(lambda: self._make(owner, key, sources, make))
        copy.users.add(user)
        return copy.value

    def release(self, user: Hashable) -> None:
        for copies, key, copy in self._all():
            if user in copy.users:
                copy.users.discard(user)
                if not copy.users:
                    copies.pop(key, None)

    def forget(self, weights: Iterable[torch.Tensor], unless: Any) -> None:
        """Drops the copies of these weights, but for those of one owner."""
        for copies, key, _ in self._of(weights, unless):
            copies.pop(key, None)

    def size_of(self, weights: Iterable[torch.Tensor], unless: Any) -> int:
        """The bytes that `forget` would free."""
        return sum(copy.size for _, _, copy in self._of(weights, unless))

    def require_room(self, size: int) -> None:
        held, headroom = self.size, read_ram(self._host or Host()).headroom
        if headroom is None or held + size > (held + headroom - _RESERVE) // 2:
            raise why.Declined(why.NO_MEMORY)

    def adopt(self) -> None:
        """Lets a forked worker make copies, since the user has asked for an engine in it."""
        self._pid = os.getpid()

    def _make(
        self, owner: Any, key: Hashable, sources: list[Any], make: Callable[[], Any]
    ) -> _Copy:
        copies = self._copies.setdefault(owner, {})
        # Another thread may have made it while this one waited.
        copy = copies.pop(key, None)
        if copy is None or not copy.is_of(sources):
            del copy
            size = sources[0].numel() * sources[0].element_size()
            self.require_room(size)
            copy = _Copy(sources, size, make)
            self.made += 1
        copies[key] = copy
        return copy

    def _of(self, weights: Iterable[torch.Tensor], unless: Any) -> list[tuple[Any, Any, _Copy]]:
        addresses, own = {weight.data_ptr() for weight in weights}, self._copies.get(unless)
        return [row for row in self._all() if row[2].stamp[0][1] in addresses and row[0] is not own]

    def _all(self) -> list[tuple[dict[Hashable, _Copy], Hashable, _Copy]]:
        tables = self._copies.values()
        return [(copies, key, copy) for copies in tables for key, copy in list(copies.items())]


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "untyped_storage")


def _stamp(value: Any) -> Any:
    if not _is_tensor(value):
        return value
    address = private.storage_address(value.untyped_storage())
    return address, value.data_ptr(), value.shape, value.stride(), value.dtype
