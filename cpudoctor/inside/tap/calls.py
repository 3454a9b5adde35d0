"""Steps into calls of torch's functions and methods, out of sight of torch.compile."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable


def compiling_test(torch: Any) -> Callable[[], bool]:
    """A function that the compiler reads as a constant, so it never traces the other branch."""
    test: Callable[[], bool] | None = getattr(
        getattr(torch, "compiler", None), "is_dynamo_compiling", None
    )
    return test or getattr(torch._utils, "is_compiling", bool)


def never_compile(torch: Any, function: Any, nor_its_calls: bool) -> None:
    """As torch.compiler.disable, but with no wrapper and without importing the compiler."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        if not hasattr(frames, "set_code_exec_strategy"):
            frames.skip_code(function.__code__)
            return
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if nor_its_calls else default)
        frames.set_code_exec_strategy(function.__code__, strategy)


def intercept(torch: Any, owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Sends each call to `around(original, ...)`. The result undoes that."""
    original, compiling, active = getattr(owner, name), compiling_test(torch), [True]
    # Between the graphs of compiled code, the compiler takes on every function that is called.
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    compiler_waits = getattr(frames, "get_eval_frame_callback", None)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if compiling() or not active or (compiler_waits and compiler_waits() is not None):
            return original(*arguments, **keywords)
        return around(original, *arguments, **keywords)

    def undo() -> None:
        active.clear()
        # Another wrapper may stand in front of this one by now.
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, original)

    if compiler_waits:
        # All modules share this code, and would share one small cache of graphs.
        never_compile(torch, wrapper, nor_its_calls=False)
    setattr(owner, name, wrapper)
    return undo
