"""Notices when a function or a method that a graph was traced from is replaced.

Dynamo's guards miss most of that: a patched `forward` of a class, a method that a subclass is given
later, a patched method of Tensor, and new code in an old function, as IPython's autoreload makes.
"""

from __future__ import annotations

import dis
import functools
import inspect
import types
from itertools import repeat
from typing import Any, Iterable

import torch

from ...core.failures import suppress_ours
from ..stack import is_ours, is_users_file

_CODE = (types.FunctionType, types.BuiltinFunctionType, type, types.ModuleType)
_METHODS = (
    *(types.FunctionType, staticmethod, classmethod, property),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)
_CONSTANTS = (bool, int, float, str, tuple, type(None))
CACHED = type(functools.lru_cache(id))
# Of Module, at the first capture in a process. It goes on tracing the originals.
_DYNAMO_WRAPS = ("__init__", "__setstate__")
_CAN_BE_PATCHED = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class Unguarded(Exception):
    """A change to something that the graph depends on would go unnoticed."""


class Definitions:
    def __init__(self, seen: Iterable[Any], traced: Iterable[types.CodeType]) -> None:
        """`seen` is what `kept` has given for the objects that Dynamo looked at."""
        # All the tap's wrappers have one code, and another command wraps other functions.
        seen, self._traced = list(seen), {code for code in traced if not is_ours(code.co_filename)}
        self._scopes = {one.__name__: vars(one) for one in seen if type(one) is types.ModuleType}
        self._attributes: dict[tuple[int, str], Any] = {}
        self._globals: dict[tuple[int, str], dict[str, Any]] = {}
        self._functions: set[types.FunctionType] = set()
        names = {"forward", "__call__"}.union(*(code.co_names for code in self._traced))
        self._constants: list[tuple[Any, str, Any]] = []
        for kind in {one for one in seen if isinstance(one, type)}:
            self._add_class(kind, names)
        self._add_class(torch.Tensor, names.union(n for n in dir(torch.Tensor) if n[:2] == "__"))
        for function in (one for one in seen if isinstance(one, types.FunctionType)):
            self._add_function(function)
        self._owners, self._scopes_read = [*self._attributes.values()], [*self._globals.values()]
        self._names = [[name for _, name in table] for table in (self._attributes, self._globals)]
        self._values = self._now()

    def are_unchanged(self) -> bool:
        with suppress_ours(Exception):  # comparing the program's objects may raise
            now = self._now()
            if now == self._values:
                return True
            # The watcher wraps and unwraps some of torch's functions as the program runs.
            if list(map(without_tap, now)) == list(map(without_tap, self._values)):
                self._values = now
                return True
        return False

    def rows(self) -> list[tuple[Any, str, Any]]:
        """Each owner, name and value, for another process to compare its own with. That includes
        the constants of classes, which Dynamo may have read without a guard."""
        scopes = (scope.get("__name__") for scope in self._scopes_read)
        names, values = [*self._names[0], *self._names[1]], map(without_tap, self._values)
        return [*zip([*self._owners, *scopes], names, values), *self._constants]

    def _now(self) -> list[Any]:
        return [
            *map(getattr, self._owners, self._names[0], repeat(None)),
            *map(dict.get, self._scopes_read, self._names[1]),
        ]

    def _add_class(self, kind: type, names: set[str]) -> None:
        members: dict[str, Any] = {}
        for base in reversed(kind.__mro__) if kind.__flags__ & _CAN_BE_PATCHED else ():
            own = dict(vars(base))
            members.update(own)
            for name in _DYNAMO_WRAPS if base is torch.nn.Module else ():
                del own[name], members[name]
            # `super()` reaches these.
            for name, member in own.items() if base is not kind else ():
                if any(function.__code__ in self._traced for function in _within(member)):
                    self._attributes[id(base), name] = base
        for name, member in members.items():
            if name in names:
                require_uncached(member)
                self._constants += [(kind, name, member)] * isinstance(member, _CONSTANTS)
            traced = [function for function in _within(member) if function.__code__ in self._traced]
            if traced or (name in names and isinstance(member, _METHODS)):
                self._attributes[id(kind), name] = kind
            for function in traced:
                self._add_function(function)

    def _add_function(self, function: types.FunctionType) -> None:
        if function in self._functions or is_ours(function.__code__.co_filename):
            return
        self._functions.add(function)
        # A closure may hold the model, which must stay free to go.
        if not function.__closure__ or function.__code__.co_freevars == ("__class__",):
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._attributes[id(function), name] = function
        scope, names = function.__globals__, function.__code__.co_names
        # Dynamo guards a global in the module of that name, which may be another one by now.
        guarded = self._scopes.get(scope.get("__name__", ""), scope)
        is_unguarded = function.__code__ in self._traced and guarded is not scope
        for name in filter(scope.__contains__, names):
            if isinstance(scope[name], (*_CODE, *_CONSTANTS) if is_unguarded else _CODE):
                self._globals[id(scope), name] = scope
                self._add_members(scope[name], names)
            elif is_unguarded and _reads(function, name):
                raise Unguarded(f"it reads {name} in a module that has been replaced")

    def _add_members(self, owner: Any, names: tuple[str, ...]) -> None:
        """Watches a module's members, such as `torch.layer_norm` in a function that Dynamo does not
        look into."""
        for name in names if isinstance(owner, types.ModuleType) else ():
            member = vars(owner).get(name)
            if isinstance(member, _CODE) and (id(vars(owner)), name) not in self._globals:
                self._globals[id(vars(owner)), name] = vars(owner)
                self._add_members(member, names)


def kept(value: Any) -> Any:
    """What matters here of an object: a function, a class or a module, but no instance."""
    while type(value) in (types.MethodType, functools.partial):
        value = value.func if type(value) is functools.partial else value.__func__
    return value if issubclass(type(value), _CODE) else type(value)


def require_uncached(value: Any) -> None:
    """Raises Unguarded for a function of the user's under `lru_cache`. Dynamo traces the function
    itself, whose result may by now differ from the one in the cache."""
    function = value.__func__ if type(value) is types.MethodType else value
    if type(function) is CACHED:
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code and is_users_file(code.co_filename):
            raise Unguarded(f"it calls {code.co_name}, whose results are cached")


def without_tap(value: Any) -> Any:
    """The function under cpudoctor's own wrappers."""
    while inspect.isfunction(value) and is_ours(value.__code__.co_filename):
        if not hasattr(value, "__wrapped__"):
            break
        value = value.__wrapped__
    return value


def _reads(function: types.FunctionType, name: str) -> bool:
    return any(
        (step.opname, step.argval) == ("LOAD_GLOBAL", name)
        for step in dis.get_instructions(function)
    )


def _within(member: Any) -> list[types.FunctionType]:
    """The functions that a member of a class is made of."""
    if isinstance(member, (staticmethod, classmethod, property)):
        member = member.fget if isinstance(member, property) else member.__func__
    found: list[types.FunctionType] = []
    while type(member) is types.FunctionType and member not in found:
        found.append(member)
        member = vars(member).get("__wrapped__")
    return found
