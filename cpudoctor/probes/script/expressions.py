"""Follows expressions and the library calls in them."""

import ast
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpudoctor.errors import BadInput
from cpudoctor.files import read_bytes
from cpudoctor.model.snapshot import HalfUse, Place
from cpudoctor.probes.script import values
from cpudoctor.probes.script.effects import Effects
from cpudoctor.probes.script.source import MAX_SCRIPT_BYTES, RUN, Unit
from cpudoctor.probes.script.values import ENVIRON, Function, Method, Namespace, Ref, Scope

MAX_STEPS = 500_000
_HALF = {"torch.bfloat16": "bfloat16", "torch.float16": "float16", "torch.half": "float16"}
_AUTOCAST = ("torch.autocast", "torch.amp.autocast", "torch.cpu.amp.autocast")
_CASTS = {"bfloat16": "bfloat16", "half": "float16"}


class TooLong(Exception):
    pass


@dataclass(frozen=True)
class Frame:
    unit: Unit
    scope: Scope
    # The line of the main script that led here, if this is another file.
    through: str | None = None
    # Inside a branch that the script may well not take.
    conditional: bool = False

    def place(self, node: ast.AST) -> Place:
        return Place(self.unit.at(getattr(node, "lineno", 1)), self.through)


class Evaluator(ABC):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.effects = Effects()
        self._steps = 0

    @abstractmethod
    def invoke(
        self, function: Function, args: list[Any], keywords: dict[str, Any], frame: Frame, at: Place
    ) -> None: ...

    @abstractmethod
    def import_module(self, name: str, frame: Frame, at: Place) -> Any: ...

    @abstractmethod
    def run_file(self, path: Path, frame: Frame, at: Place) -> None: ...

    def step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TooLong

    def value(self, node: ast.AST | None, frame: Frame) -> Any:
        self.step()
        match node:
            case None | ast.Lambda():
                return None
            case ast.Constant(value=bytes(raw)):
                return raw.decode("latin-1")
            case ast.Constant(value=str(text)):
                return text
            case ast.Name(id=name):
                return frame.scope.get(name, Ref(name) if name in _BUILT_IN else None)
            case ast.Attribute():
                return values.attribute(self.value(node.value, frame), node.attr)
            case ast.Tuple() | ast.List() | ast.Set():
                return tuple(self.value(item, frame) for item in node.elts)
            case ast.Dict():
                found: dict[str, Any] = {}
                for key, item in zip(node.keys, node.values, strict=True):
                    entry = (self.value(key, frame), self.value(item, frame))
                    found.update(values.pairs(entry[1] if key is None else (entry,)))
                return found
            case ast.JoinedStr():
                return values.joined([self.value(part, frame) for part in node.values])
            case ast.FormattedValue():
                return self.value(node.value, frame)
            case ast.BinOp(op=ast.Add()):
                return values.joined([self.value(node.left, frame), self.value(node.right, frame)])
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, frame)
            case ast.Call():
                return self._call(node, frame)
            case ast.IfExp() | ast.BoolOp():
                frame = Frame(frame.unit, frame.scope, frame.through, conditional=True)
        for child in ast.iter_child_nodes(node):
            self.value(child, frame)
        return None

    def assign(self, target: ast.AST, value: Any, frame: Frame) -> None:
        match target:
            case ast.Name(id=name):
                frame.scope[name] = value
            case ast.Tuple() | ast.List():
                parts = value if isinstance(value, tuple) else ()
                for index, element in enumerate(target.elts):
                    fits = len(parts) == len(target.elts)
                    self.assign(element, parts[index] if fits else None, frame)
            case ast.Subscript():
                owner, key = self.value(target.value, frame), self.value(target.slice, frame)
                if owner == ENVIRON:
                    self.set_variables(
                        {key: value} if type(key) is str else {}, frame.place(target)
                    )
                elif isinstance(owner, dict) and isinstance(key, str):
                    owner[key] = value if isinstance(value, str) else None

    def set_variables(self, new: dict[str, Any], at: Place, only_if_unset: bool = False) -> None:
        for name, value in new.items():
            self.effects.assigned(name, value if type(value) is str else None, at, only_if_unset)

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp, frame: Frame
    ) -> Any:
        loop, results = node.generators[0], []
        inner = Frame(frame.unit, frame.scope.new_child(), frame.through, frame.conditional)
        parts = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        for item in values.items(self.value(loop.iter, frame)) or (None,):
            self.assign(loop.target, item, inner)
            results.append(tuple(self.value(part, inner) for part in parts))
        if isinstance(node, ast.DictComp):
            return values.pairs(tuple(results))
        return tuple(result[0] for result in results)

    def _call(self, node: ast.Call, frame: Frame) -> Any:
        function, at = self.value(node.func, frame), frame.place(node)
        args = [self.value(argument, frame) for argument in node.args]
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.value(keyword.value, frame)
            keywords.update({keyword.arg: value} if keyword.arg else values.pairs(value))

        if isinstance(function, Function):
            self.invoke(function, args, keywords, frame, at)
            return None
        if isinstance(function, Namespace):
            function, result = Method(function, "__init__"), function
        else:
            result = values.evaluate_call(function, args, keywords)
        if isinstance(function, Method) and isinstance(function.owner, Namespace):
            method = function.owner.scope.maps[0].get(function.name)
            if isinstance(method, Function):
                static = any(
                    getattr(d, "id", "") == "staticmethod" for d in method.node.decorator_list
                )
                self.invoke(
                    method, args if static else [function.owner, *args], keywords, frame, at
                )
            return result
        if not frame.conditional and (dtype := _half_precision(node, function, args, keywords)):
            self.effects.half_uses.setdefault(at.at, HalfUse(dtype, at))
        elif getattr(node.func, "attr", None) == "cuda":
            self.effects.half_uses.pop(at.at, None)
        if isinstance(function, Ref):
            return self._library_call(function.name, args, keywords, frame, at) or result
        return result

    def _library_call(
        self, name: str, args: list[Any], keywords: dict[str, Any], frame: Frame, at: Place
    ) -> Any:
        first = args[0] if args else None
        if name in ("os.putenv", "os.environ.__setitem__", "os.environ.setdefault"):
            self.set_variables(values.pairs((tuple(args),)), at, name.endswith("setdefault"))
        elif name == "os.environ.update":
            self.set_variables({**values.pairs(first), **keywords}, at)
        elif name == "dotenv.load_dotenv":
            file = args[0] if args else keywords.get("dotenv_path", ".env")
            self.set_variables(self._dotenv(file), at, "override" not in keywords)
        elif name in ("importlib.import_module", "__import__") and isinstance(first, str):
            module = self.import_module(first, frame, at)
            top = first.partition(".")[0]
            return self.import_module(top, frame, at) if name == "__import__" else module
        elif name == RUN and isinstance(first, str):
            self.run_file(self.folder / first, frame, at)
        else:
            self.effects.called(name, at)
        return None

    def _dotenv(self, file: Any) -> dict[str, Any]:
        try:
            data = read_bytes(self.folder / file, MAX_SCRIPT_BYTES) if type(file) is str else b""
        except (BadInput, ValueError):
            return {}
        text = data.decode("utf-8-sig", "replace")
        return dict.fromkeys(re.findall(r"^[ \t]*(?:export +)?(\w+)[ \t]*=", text, re.MULTILINE))


_BUILT_IN = ("dict", "list", "tuple", "set", "sorted", "str", "exit", "quit", "__import__", RUN)


def _half_precision(
    node: ast.Call, function: Any, args: list[Any], keywords: dict[str, Any]
) -> str | None:
    """The type, if this call makes a model compute in half precision and names no GPU."""

    def half(value: Any) -> str | None:
        return _HALF.get(value.name) if isinstance(value, Ref) else None

    if isinstance(function, Ref) and function.name in _AUTOCAST:
        switch = next((k.value for k in node.keywords if k.arg == "enabled"), ast.Constant(True))
        on_cpu = ".cpu." in function.name or "cpu" in (*args[:1], keywords.get("device_type"))
        if not on_cpu or getattr(switch, "value", None) is not True:
            return None
        if "dtype" in keywords or len(args) > 1:
            return half(keywords["dtype"] if "dtype" in keywords else args[1])
        return "bfloat16"
    name = getattr(node.func, "attr", None)
    if function == Ref("torch.set_default_dtype"):
        return half(args[0]) if args else None
    if name not in _MOVES or re.search(r"\b(cuda|mps|xpu|npu|device\w*)\b", ast.unparse(node)):
        return None
    if name == "from_pretrained":
        return half(keywords.get("torch_dtype") or keywords.get("dtype"))
    # Only a model: a tensor is often cast just to be stored.
    if not re.search(r"(?i)model|net\b|from_pretrained|pipe", ast.unparse(node.func)):
        return None
    if name == "to":
        return next(filter(None, map(half, [*args, keywords.get("dtype")])), None)
    return _CASTS.get(name or "")


_MOVES = ("to", "from_pretrained", *_CASTS)
