"""All that a captured call has read, so that a later call can tell whether it would do the same.

A read holds no module and no tensor. Each call follows the reads from the module afresh, which
also finds the weights that it has now.
"""

from __future__ import annotations

from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Callable

from ...tap.torch_compat import private
from .graph import Slots

MODULE, ARGUMENTS, KEYWORDS = range(3)
ABSENT = object()
Getter = Callable[[Any, Any], Any]
_CONSTANTS = (type(None), bool, int, float, str)


class Reads:
    def __init__(self, torch: Any) -> None:
        self._constants = (*_CONSTANTS, torch.dtype, torch.memory_format, torch.Size)
        self._module = torch.nn.Module
        # The slot to fill, the slot to read from, how, and a token of what has to be found.
        self._steps: list[tuple[int, int, Getter, Any, Any]] = []

    def add(self, slot: int, holder: int, getter: Getter, key: Any, value: Any) -> None:
        self._steps.append((slot, holder, getter, key, self._token(value)))

    def add_same(self, slot: int, other: int) -> None:
        self._steps.append((slot, other, _same, None, None))

    def follow(self, module: Any, arguments: Any, keywords: Any) -> Slots | None:
        """None if anything has changed that the capture relied on."""
        slots, token = {MODULE: module, ARGUMENTS: arguments, KEYWORDS: keywords}, self._token
        for slot, holder, getter, key, expected in self._steps:
            if getter is _same:
                if slots[slot] is not slots[holder]:
                    return None
                continue
            value = slots[slot] = getter(slots[holder], key)
            if token(value) != expected:
                return None
        return slots

    def is_constant(self, value: Any) -> bool:
        if type(value) in (tuple, list):
            return all(map(self.is_constant, value))
        return type(value) in self._constants

    def _token(self, value: Any) -> Any:
        """Equal for two values that captured code cannot tell apart without another read."""
        kind = type(value)
        if kind in self._constants:
            return kind, value
        if kind is FunctionType:
            return value, value.__code__, value.__defaults__, value.__kwdefaults__
        if kind is MethodType:
            return kind, self._token(value.__func__), type(value.__self__)
        if kind in (tuple, list) and self.is_constant(value):
            return kind, kind(value)
        if kind in (ModuleType, BuiltinFunctionType, type) or value is ABSENT:
            return (value,)
        return kind


def _same(holder: Any, key: Any) -> None:
    pass


def attribute(module: Any, name: str) -> Any:
    return getattr(module, name, ABSENT)


def inherited(module: Any, key: tuple[type, str]) -> Any:
    return getattr(super(key[0], module), key[1], ABSENT)


def variable(_: Any, key: tuple[dict[str, Any], str]) -> Any:
    return key[0].get(key[1], ABSENT)


def item(holder: Any, key: Any) -> Any:
    return holder[key]


def names(holder: Any, _: Any) -> Any:
    """Of the keywords; for the positional arguments, their numbers."""
    return tuple(holder if type(holder) is dict else range(len(holder)))


def child_names(module: Any, _: Any) -> Any:
    return tuple(private.children(module))


def child(module: Any, name: str) -> Any:
    return private.children(module)[name]


def has_hooks(module: Any, _: Any) -> bool:
    """Or anything else between a call of the module and its `forward`."""
    hooked = any(private.hooks(module)) or any(private.global_hooks())
    return hooked or bool(private.is_compiled(module))
