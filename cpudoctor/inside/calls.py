"""Steps into calls of torch's functions and methods, out of sight of torch.compile."""

from __future__ import annotations

import functools
from typing import Any, Callable


def compiling_test(torch: Any) -> Callable[[], bool]:
    """A function that the compiler reads as a constant, so it never traces the other branch."""
    test: Callable[[], bool] | None = getattr(
        getattr(torch, "compiler", None), "is_dynamo_compiling", None
    )
    return test or getattr(torch._utils, "is_compiling", bool)


def intercept(torch: Any, owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Sends each call to `around(original, ...)`. The result undoes that."""
    original, compiling, active = getattr(owner, name), compiling_test(torch), [True]

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if compiling() or not active:
            return original(*arguments, **keywords)
        return around(original, *arguments, **keywords)

    def undo() -> None:
        active.clear()
        # Another wrapper may stand in front of this one by now.
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    return undo
