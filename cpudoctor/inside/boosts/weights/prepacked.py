"""Keeps a second copy of each weight, in the layout that oneDNN's kernels read.

A write through `.data` leaves no trace, so this needs the user's word that weights are frozen.
Changes that do leave one, such as `load_state_dict`, are still followed.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ..base import Context


class Packer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._kept: dict[int, tuple[Any, Any, Any]] = {}

    def linear(self, source: Any, stored: Any, weight: Any, bias: Any) -> Any:
        """`weight` is `stored`, or its transpose."""
        operators = self._context.torch.ops.mkldnn
        rows = source.numel() // weight.shape[1]
        packed = self.kept(
            stored,
            (weight.stride(),),
            lambda: operators._reorder_linear_weight(weight.contiguous(), rows),
        )
        return operators._linear_pointwise.default(source, packed, bias, "none", [], "")

    def kept(self, weight: Any, others: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        """What `make` gives, until the weight or one of `others` is seen to change."""
        stamp = [self._stamp(value) for value in (weight, *others)]
        entry = self._kept.get(id(weight))
        if entry is None or entry[0] != stamp:
            self.drop(weight)
            if not self._context.has_room(weight.numel() * weight.element_size()):
                raise MemoryError
            key = id(weight)
            watch = weakref.ref(weight, lambda _: self._kept.pop(key, None))
            entry = self._kept[key] = (stamp, make(), watch)
        return entry[1]

    def holds(self, weight: Any) -> bool:
        return id(weight) in self._kept

    def drop(self, weight: Any) -> None:
        self._kept.pop(id(weight), None)

    def _stamp(self, value: Any) -> Any:
        if not isinstance(value, self._context.torch.Tensor):
            return value
        return value.data_ptr(), None if value.is_inference() else value._version
