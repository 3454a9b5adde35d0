"""What the program calls a model, and a line at which an edit to it runs once, after loading."""

from __future__ import annotations

import ast
import linecache
import sys
from collections import deque
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Iterable, NamedTuple

import torch

from ...core.failures import reraise_foreign
from ..other_threads import other_frames
from ..stack import is_users, outwards

_MAX_MODULES = 100_000
_DEEPEST, _MAX_OBJECTS = 4, 20_000
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Place(NamedTuple):
    code: CodeType
    line: int
    names: dict[str, Any]


class Origins:
    def __init__(self) -> None:
        # By id: the user's frames, the innermost first. Not the frames themselves, which would
        # keep their locals alive.
        self._stacks: dict[int, list[_Place]] = {}

    def note(self, module: torch.nn.Module) -> None:
        """The module is being made, or its weights loaded."""
        if len(self._stacks) >= _MAX_MODULES:
            self._stacks.clear()
        frames = filter(is_users, outwards(sys._getframe(1)))
        self._stacks[id(module)] = [_Place(f.f_code, f.f_lineno, f.f_globals) for f in frames]

    def key(self, model: torch.nn.Module) -> Any:
        """The same for models that one line makes again and again."""
        return tuple(place[:2] for place in self._stacks.get(id(model), ())) or None

    def edit(self, model: torch.nn.Module) -> dict[str, str] | None:
        """The model's name and the line for an edit. It must be asked during the first call."""
        if id(model) not in self._stacks:
            return self._made_earlier(model)
        with other_frames() as others:
            tops = (*others.values(), sys._getframe())
            running = {frame.f_code: frame for top in tops for frame in outwards(top)}
        for place in self._stacks[id(model)]:
            found = self._after_loading(model, place, running.get(place.code))
            if found:
                return found
        return None

    def _after_loading(
        self, model: torch.nn.Module, place: _Place, frame: FrameType | None
    ) -> dict[str, str] | None:
        code = place.code
        path = _statements(code, place.line)
        if not path:
            return None
        block, index = path[-1]
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        known = {name: value for name, value in place.names.copy().items() if name not in own}
        known.update(frame.f_locals if frame else {})
        roots = [name for name in _names(block[index]) if name in known]
        root, name = self._expression(model, {name: known[name] for name in roots})
        if not name:
            return None
        # Right before the statement that has led to this call, else after the last use of the name.
        now = [n for n, one in enumerate(block) if frame and _holds(one, frame.f_lineno)]
        if now and now[0] <= index:
            return None
        after = now[0] - 1 if now else _last_use(block, index, root)
        if after + 1 < len(block):
            return {"name": name, "place": f"before {code.co_filename}:{_start(block[after + 1])}"}
        return {"name": name, "place": f"after {code.co_filename}:{block[after].end_lineno}"}

    def _made_earlier(self, model: torch.nn.Module) -> dict[str, str] | None:
        """The edit for a model that is older than its `cpudoctor.profile()` block."""
        for frame in filter(is_users, outwards(sys._getframe(1))):
            for block, index in _statements(frame.f_code, frame.f_lineno):
                items = getattr(block[index], "items", ())
                if any("profile" in ast.dump(item.context_expr) for item in items):
                    name = self._expression(model, {**frame.f_globals, **frame.f_locals})[1]
                    place = f"before {frame.f_code.co_filename}:{block[index].lineno}"
                    return {"name": name, "place": place} if name else None
        return None

    def _expression(self, model: torch.nn.Module, roots: dict[str, Any]) -> tuple[str, str]:
        """A root, and the shortest way from it to the model or to a module around it."""
        # A notebook keeps earlier results under names such as _ and _3.
        queue = deque((n, n, value, 0) for n, value in roots.items() if n.strip("_0123456789"))
        seen: set[int] = set()
        while queue and len(seen) < _MAX_OBJECTS:
            root, text, value, depth = queue.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), torch.nn.Module):
                if any(part is model for part in value.modules()):
                    return root, text
            elif depth < _DEEPEST:
                queue.extend((root, text + way, part, depth + 1) for way, part in _parts(value))
        return "", ""


def _parts(value: Any) -> list[tuple[str, Any]]:
    kind, few = type(value), 100
    if issubclass(kind, dict):
        items = list(dict.items(value))[:few]
        return [(f"[{key!r}]", part) for key, part in items if type(key) in (str, int)]
    if kind in (list, tuple):
        return [(f"[{index}]", part) for index, part in enumerate(value[:few])]
    if issubclass(kind, (type, ModuleType, FunctionType)):
        return []
    try:
        stored = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [(f".{name}", part) for name, part in list(stored.items())[:few]]


def _statements(code: CodeType, line: int) -> list[tuple[list[ast.stmt], int]]:
    """The statements around a line, the outermost first, each as its block and its place there."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError) as error:
        reraise_foreign(error)
        return []
    blocks = (
        block
        for node in ast.walk(tree)
        for _, block in ast.iter_fields(node)
        if isinstance(block, list) and block and isinstance(block[0], ast.stmt)
    )
    found = [(block, n) for block in blocks for n, one in enumerate(block) if _holds(one, line)]
    # With several statements on one line, a new line cannot go between them.
    shared = any(a[0] is b[0] for a, b in zip(found, found[1:]))
    return [] if shared else found


def _start(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def _holds(statement: ast.stmt, line: int) -> bool:
    return _start(statement) <= line <= (statement.end_lineno or 0)


def _names(statement: ast.stmt) -> Iterable[str]:
    return dict.fromkeys(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))


def _last_use(block: list[ast.stmt], first: int, name: str) -> int:
    last = first
    for index in range(first + 1, len(block)):
        if isinstance(block[index], _DEFINITIONS):
            continue
        # What follows a lifespan's `yield` is its shutdown.
        if any(isinstance(node, (ast.Yield, ast.Return)) for node in ast.walk(block[index])):
            break
        if name in _names(block[index]):
            last = index
    return last
