"""Counts the storages of weights, of their gradients and of optimizers' state."""

from __future__ import annotations

import weakref
from typing import Any, Iterator

import torch

from ....core.failures import suppress_ours
from ...boosts.start import booster
from ...needs import fixed_needs
from ...shared import is_shared
from ...tap.calls import tap
from ...tap.torch_compat import private
from ...weak import forgetting
from ..values import is_tensor

COUNTED = WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimizer"


class Census:
    """It knows every module and optimizer from its making, so also one that was never called."""

    def __init__(self) -> None:
        self._modules: dict[int, weakref.ref[Any]] = {}
        self._optimizers: dict[int, weakref.ref[Any]] = {}
        for name in ("__init__", "__setstate__"):
            tap().intercept(torch.nn.Module, name, self._made)
        tap().intercept(torch.optim.Optimizer, "__init__", self._made)

    def _made(self, make: Any, owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = make(owner, *arguments, **keywords)
        known = self._modules if isinstance(owner, torch.nn.Module) else self._optimizers
        known[id(owner)] = forgetting(owner, known)
        return result

    def optimizers(self) -> list[Any]:
        return _alive(self._optimizers)

    def storages(self) -> dict[int, tuple[str, int]]:
        """Each one's kind and bytes, by the id of its object. Only in the thread that trains."""
        found: dict[int, tuple[str, int]] = {}
        # Kept to the end, since an old torch makes a new object each time, and ids are reused.
        seen: dict[int, Any] = {}
        for kind, tensor in (*self._tensors(), *self._gradients()):
            if is_tensor(tensor) and tensor.is_cpu and tensor.layout is torch.strided:
                with suppress_ours(RuntimeError):  # it has no storage
                    storage = tensor.untyped_storage()
                    if seen.setdefault(private.storage_address(storage), storage) is storage:
                        found.setdefault(id(storage), (kind, storage.nbytes()))
        return found

    def sizes(self) -> dict[str, int]:
        """For any thread, so it makes no Python object for a gradient or a storage. Doing that
        while a backward pass runs can crash the program."""
        sizes = {WEIGHTS: 0, GRADIENTS: 0, OPTIMIZER: 0}
        for kind, tensor in {id(row[1]): row for row in self._tensors()}.values():
            sizes[kind] += _size(tensor)
        return sizes

    def count_gradients(self) -> int:
        """Only in the thread that trains."""
        return sum(map(_size, {id(one): one for _, one in self._gradients()}.values()))

    def needs(self) -> dict[str, int]:
        """What training will take, also before there is any gradient or state."""
        optimizers = self.optimizers()
        groups = (group for one in optimizers for group in vars(one).get("param_groups", ()))
        trained = [weight for group in groups for weight in group["params"]]
        weights = trained or [tensor for kind, tensor in self._tensors() if kind == WEIGHTS]
        plain = {id(one): one for one in weights if is_tensor(one) and one.layout is torch.strided}
        return fixed_needs([one for one in plain.values() if one.is_cpu], optimizers)

    def _gradients(self) -> Iterator[tuple[str, Any]]:
        weights = (one for _, one in self._tensors() if type(one) is torch.nn.Parameter)
        return ((GRADIENTS, weight.grad) for weight in weights)

    def _tensors(self) -> Iterator[tuple[str, Any]]:
        for module in _alive(self._modules):
            for weight in private.own_tensors(module):
                yield WEIGHTS, weight
        for optimizer in self.optimizers():
            for state in list(dict.values(vars(optimizer).get("state") or {})):
                for value in list(state.values()) if type(state) is dict else ():
                    yield OPTIMIZER, value


def copies_of_weights() -> int:
    """The bytes of those that boosts keep. They are made within a model's call."""
    return int(booster().context.store.size) if is_shared("booster") else 0


def _size(tensor: Any) -> int:
    is_dense = is_tensor(tensor) and tensor.is_cpu and tensor.layout is torch.strided
    return tensor.numel() * tensor.element_size() if is_dense else 0


def _alive(table: dict[int, weakref.ref[Any]]) -> list[Any]:
    return [one for one in (ref() for ref in table.copy().values()) if one is not None]
