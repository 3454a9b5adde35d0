"""What an object holds, without running a property or using up an iterator."""

from __future__ import annotations

import functools
from collections import deque
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, Callable


def contents(holder: Any) -> list[tuple[Any, Callable[[Any], None]]]:
    """The items and the stored attributes, each with a function that replaces it, in a frozen
    dataclass too. Classes, functions and Python modules count as empty."""
    if isinstance(holder, (type, ModuleType, FunctionType)):
        return []
    tables: list[Any] = [holder] if isinstance(holder, (dict, list, deque)) else []
    tables += [vars(holder)] if isinstance(getattr(holder, "__dict__", None), dict) else []
    found: list[tuple[Any, Callable[[Any], None]]] = [
        (item, functools.partial(table.__setitem__, key))
        for table in tables
        for key, item in (table.items() if isinstance(table, dict) else enumerate(table))
    ]
    for kind in type(holder).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType) and hasattr(holder, name):
                found.append((getattr(holder, name), functools.partial(slot.__set__, holder)))
    return found
