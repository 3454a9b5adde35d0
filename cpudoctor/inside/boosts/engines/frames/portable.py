"""Names Python's objects in ways that hold from one process to the next."""

from __future__ import annotations

import base64
import builtins
import enum
import hashlib
import logging
import marshal
import math
import sys
import types
from collections import OrderedDict
from operator import attrgetter
from typing import Any, Iterable

import torch

from .....core.failures import reraise_foreign, suppress_ours
from ....aside import import_aside
from ...definitions import CACHED, without_tap

_PLAIN = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
_NATIVE = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
_CODE_FIELDS = attrgetter(
    *("co_code", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_flags"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount"),
)
_MAX_DEPTH, _MAX_ITEMS = 6, 4096
# The same for `run`'s copy of this package as for a hook's.
_PACKAGE = __name__.partition(".")[0]


class NotPortable(Exception):
    """The message completes "the graph cannot be stored, as"."""


def fingerprint(value: Any, is_strict: bool = True, depth: int = _MAX_DEPTH) -> str:
    """Equal for two objects that a graph cannot tell apart. Unless `is_strict`, the class stands
    for an object that has no such name."""
    kind = type(value)
    if kind in _PLAIN:
        return repr(value)
    parts = _parts(value) if depth else None
    if parts is None and is_strict and depth and is_plain(kind):
        parts = "", [kind, getattr(value, "__dict__", None)], ()
    if parts is None and is_strict:
        raise NotPortable(f"it depends on the identity of a {kind.__name__}")
    name, inner, hidden = parts or ("", (), ())
    found = [fingerprint(one, is_strict, depth - 1) for one in inner]
    found = sorted(found) if kind in (set, frozenset) else found
    found += [fingerprint(one, False, min(depth - 1, 2)) for one in hidden]
    text = f"{_name(kind)} {name}({', '.join(found)})"
    return text if len(text) < 64 else _digest(text.encode("utf-8", "backslashreplace"))


def _parts(value: Any) -> tuple[str, Iterable[Any], Iterable[Any]] | None:
    """Its name, what it consists of, and what it refers to besides."""
    kind = type(value)
    if kind in (tuple, list, set, frozenset, dict, OrderedDict):
        items = list(value.items() if isinstance(value, dict) else value)
        return ("", items, ()) if len(items) <= _MAX_ITEMS else None
    if issubclass(kind, type):
        return " ".join(map(_name, value.__mro__)), (), ()
    if issubclass(kind, types.ModuleType):
        return _module_name(value.__name__), (), ()
    if kind is types.CodeType:
        return _of_code(value), (), ()
    if kind is types.FunctionType:
        if without_tap(value) is not value:
            return "", [without_tap(value)], ()
        return _name(value), [value.__code__], _cells(value)
    if kind is types.BuiltinFunctionType:
        owner = value.__self__
        is_free = owner is None or isinstance(owner, (type, types.ModuleType))
        # pybind11 binds each function to a record of its own.
        is_free = is_free or type(owner).__name__.startswith(("PyCapsule", "pybind11"))
        return (f"{value.__module__}.{value.__name__}", (), ()) if is_free else None
    if kind in _NATIVE:
        return value.__name__, [value.__objclass__], ()
    if kind in (staticmethod, classmethod, property, CACHED):
        names = ("__func__", "fget", "__wrapped__")
        return "", (), [getattr(value, name, None) for name in names]
    if issubclass(kind, enum.Enum):
        return str(value.name), (), [value.value]
    if kind.__module__ in ("torch._ops", "typing") or kind is types.GenericAlias:
        return str(value), (), ()
    if kind.__module__ == "numpy" and not hasattr(kind, "__len__"):
        return repr(value), (), ()
    return (value.name, (), ()) if kind is logging.Logger else None


def is_plain(kind: Any) -> bool:
    """Whether all the state of such an object is in its `__dict__`."""
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__new__ is object.__new__ and not has_slots


def _cells(function: types.FunctionType) -> list[Any]:
    found = []
    for cell in function.__closure__ or ():
        with suppress_ours(ValueError):  # it is empty
            found.append(cell.cell_contents)
    return found


def _of_code(code: types.CodeType) -> str:
    constants = [fingerprint(one) for one in code.co_consts]
    return _digest(
        ascii([_CODE_FIELDS(code), constants, getattr(code, "co_exceptiontable", 0)]).encode()
    )


def _name(value: Any) -> str:
    return f"{_module_name(str(value.__module__))}.{value.__qualname__}"


def _module_name(name: str) -> str:
    package, dot, rest = name.partition(".")
    return dot + rest if package.strip("_").startswith("cpudoctor") else name


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def reference(value: Any) -> list[str]:
    """How `resolve` finds a global of generated code again."""
    if value is vars(builtins):
        return ["builtins", "__dict__"]
    if type(value) in (*_PLAIN, tuple, frozenset):
        with suppress_ours(NameError, SyntaxError):
            if fingerprint(resolve([repr(value)])) == fingerprint(value):
                return [repr(value)]
    is_module = isinstance(value, types.ModuleType)
    names = ("__name__",) if is_module else ("__module__", "__qualname__")
    found = [str(getattr(value, name, "")) for name in names]
    found = [_module_name(found[0]), *found[1:], *[""] * is_module]
    with suppress_ours(KeyError, AttributeError, ImportError):
        if resolve(found) is value:
            return found
    raise NotPortable(f"it refers to a {type(value).__name__} that cannot be imported")


def resolve(found: list[str]) -> Any:
    """Raises KeyError for a module that the program has not imported yet."""
    if len(found) == 1:
        return eval(found[0], {"torch": torch, "device": torch.device, **vars(math)})
    name, member = found
    name = _PACKAGE + name if name.startswith(".") else name
    module = import_aside(name) if name.startswith("torch.") else sys.modules[name]
    return attrgetter(member)(module) if member else module


def references(code: types.CodeType, scope: dict[str, Any]) -> dict[str, list[str]]:
    return {name: reference(scope[name]) for name in code.co_names if name in scope}


def without_objects(code: types.CodeType) -> tuple[types.CodeType, dict[int, list[str]]]:
    """Dynamo puts objects such as a dtype among the constants, where `marshal` refuses them."""
    constants, objects = list(code.co_consts), {}
    for at, constant in enumerate(constants):
        try:
            marshal.dumps(constant)
        except ValueError as error:
            reraise_foreign(error)
            constants[at], objects[at] = None, reference(constant)
    return code.replace(co_consts=tuple(constants)), objects


def with_objects(code: types.CodeType, objects: dict[int, list[str]]) -> types.CodeType:
    found = (resolve(objects[at]) if at in objects else c for at, c in enumerate(code.co_consts))
    return code.replace(co_consts=tuple(found))


def packed(value: Any) -> str:
    return base64.b64encode(marshal.dumps(value)).decode()


def unpacked(text: str) -> Any:
    return marshal.loads(base64.b64decode(text))


def source_digests(modules: Iterable[str]) -> dict[str, str | None]:
    """What each loaded module's file holds now."""
    found: dict[str, str | None] = dict.fromkeys(modules)
    for name in found:
        with suppress_ours(OSError, KeyError), open(vars(sys.modules[name])["__file__"], "rb") as f:
            found[name] = _digest(f.read())
    return found
