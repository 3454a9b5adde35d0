"""Writes Dynamo's guards as one Python function, whose constants are found again in each process.

Each guard is read when Dynamo adds it. So it holds what the trace has seen, whatever other threads
change before the trace ends.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import re
import types
from typing import Any, Iterable, NamedTuple

import torch

from .....core.failures import reraise_foreign
from ....tap.torch_compat import private
from .portable import NotPortable, fingerprint

FILE = "<_cpudoctor guards>"
# `frame.py` checks these itself, or no engine is called while they differ.
_OF_THE_THREAD = (
    *("GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "FSDP_TRAINING_STATE"),
    *("TORCH_FUNCTION_STATE", "DEFAULT_DEVICE", "DUAL_LEVEL", "FUNCTORCH_STACK_MATCH"),
    *("AUTOGRAD_SAVED_TENSORS_HOOKS", "NO_TANGENT_MATCH"),
)
_IDENTITIES = ("ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH")
_VALUES = ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH")
_MEMBERSHIPS = {
    "DICT_CONTAINS": "dict.__contains__({0}, {key})",
    "DICT_NOT_CONTAINS": "not dict.__contains__({0}, {key})",
    "SET_CONTAINS": "{key} in {0}",
    "SET_NOT_CONTAINS": "{key} not in {0}",
    "NOT_PRESENT_IN_GENERIC_DICT": "{key} not in {0}.__dict__",
}


class _Test(NamedTuple):
    """In `text`, {0} is the source and {1} the constant, which `of` gives for the source."""

    text: str
    of: str | None = None
    constant: Any = None
    by_identity: bool = True


def scope(call: Iterable[Any], globals_: dict[str, Any]) -> dict[str, Any]:
    """The names that Dynamo's sources use."""
    return {
        "L": dict(zip(("model", "arguments", "keywords"), call)),
        "G": globals_,
        "torch": torch,
        "math": math,
        "___dataclass_fields": dataclasses.fields,
        "___namedtuple_fields": lambda value: value._fields,
    }


class Guards:
    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names
        # Dynamo may have read a value long before it looks at it, so the source is not read anew.
        self._values: dict[str, Any] = {}
        # Or why there are none. An exception would keep the trace, which refers to the weights.
        self._tests: dict[int, tuple[Any, list[_Test] | str]] = {}
        self._lines: list[str] = []
        self._variables: dict[str, str] = {}
        self._constants: dict[Any, tuple[str, str, str, bool]] = {}

    def look(self, source: Any, value: Any) -> None:
        self._values[_name(source)] = value

    def add(self, guard: Any) -> None:
        """The guard is kept, so that its id is not used again."""
        try:
            self._tests[id(guard)] = guard, self._translate(guard)
        except Exception as error:
            reraise_foreign(error)
            known = isinstance(error, NotPortable) and str(error)
            self._tests[id(guard)] = guard, known or f"a guard is new ({error!r:.80})"

    def _value(self, name: str) -> Any:
        return self._values[name] if name in self._values else eval(name, self._names)

    def _translate(self, guard: Any) -> list[_Test]:
        kind, named = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
        if kind in (*_OF_THE_THREAD, "SHAPE_ENV", "DUPLICATE_INPUT", "FX_ANNOTATION"):
            return []
        if kind in _MEMBERSHIPS:
            key = named["attr"] if "attr" in named else named["key"]
            return [_Test(_MEMBERSHIPS[kind].replace("{key}", _literal(key)))]
        if kind in ("NOT_NONE_MATCH", "WEAKREF_ALIVE"):
            return [_Test("{0} is not None")]
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT":
            return [_Test("not {0}")]
        value = self._value(guard.name)
        of_type = _Test("type({0}) is {1}", "type({0})", type(value))
        if kind == "HASATTR":
            text = f"hasattr({{0}}, {_literal(named['attr'])})"
            return [_Test(text if hasattr(value, named["attr"]) else f"not {text}")]
        if kind == "CLOSURE_MATCH" and type(value) is types.FunctionType:
            return [_Test("{0}.__code__ is {1}", "{0}.__code__", value.__code__)]
        is_code = type(value) is types.CodeType
        if kind in (*_IDENTITIES, "CLOSURE_MATCH") or (kind in _VALUES and is_code):
            return [_Test("{0} is {1}", "{0}", value)]
        if kind in _VALUES:
            if value is None or type(value) is bool:
                return [_Test(f"{{0}} is {value}")]
            if type(value) is float and math.isnan(value):
                return [of_type, _Test("{0} != {0}")]
            return [of_type, _Test("{0} == {1}", "{0}", copy.deepcopy(value), False)]
        if kind in ("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"):
            return [of_type, _keys(value)]
        if kind == "SEQUENCE_LENGTH":
            return [of_type, _Test(f"len({{0}}) == {len(value)}")]
        if kind == "TYPE_MATCH" or (kind == "TENSOR_MATCH" and not private.guards_by_id(guard)):
            return [of_type]
        raise NotPortable(f"it needs Dynamo's guard {kind} on a {type(value).__name__}")

    def written(self, output: Any, folded: Iterable[Any]) -> dict[str, Any]:
        """`output` is Dynamo's, once it has built its own guards. `folded` are the sources of
        functions whose results it has taken for constants."""
        tensors: dict[int, tuple[Any, str]] = {}
        shapes: list[str] = []
        for guard in sorted(output.guards, key=lambda guard: guard.sort_key()):
            kind, source = guard.create_fn_name(), guard.originating_source
            if id(guard) not in self._tests:
                self.add(guard)
            tests = self._tests[id(guard)][1]
            if isinstance(tests, str):
                raise NotPortable(tests)
            for test in tests:
                self._write(source, test)
            if kind == "SHAPE_ENV":
                shapes += guard.code_list or ()
            elif kind == "DUPLICATE_INPUT":
                other = self._variable(guard.create_fn.keywords["source_b"])
                self._write(source, _Test(f"{{0}} is {other}"))
            elif kind == "TENSOR_MATCH":
                first = tensors.setdefault(id(self._value(guard.name)), (source, guard.name))[0]
                if first is not source:
                    self._write(source, _Test(f"{{0}} is {self._variable(first)}"))
        for source in output.guard_on_key_order:
            self._write(source, _keys(self._value(source.name)))
        for source in folded:
            self._write(source, _Test("{0}() == {1}", "{0}()", self._value(source.name)(), False))
        given = [self._variable(source) for source, _ in tensors.values()]
        self._lines.append(f"if not tensors({', '.join(given)}): return False")
        self._write_shapes(shapes)
        text = "\n    ".join(["def guard(L):", *dict.fromkeys(self._lines), "return True"])
        facts = [
            (name, tensor_facts(self._value(name), *_static(output, source)))
            for source, name in tensors.values()
        ]
        return {
            "code": compile(text, FILE, "exec"),
            "constants": list(self._constants.values()),
            "tensors": facts,
            "globals": sorted(set(re.findall(r"\bG\['([^']+)'\]", text))),
        }

    def _write(self, source: Any, test: _Test) -> None:
        name = ""
        if test.of:
            key = id(test.constant) if test.by_identity else fingerprint(test.constant)
            if key not in self._constants:
                self._constants[key] = (
                    f"k{len(self._constants)}",
                    test.of.format(source.name),
                    fingerprint(test.constant),
                    test.by_identity,
                )
            name = self._constants[key][0]
        self._require(test.text.format(self._variable(source), name))

    def _require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return False")

    def _variable(self, source: Any) -> str:
        """Each object is fetched once, from the one that holds it."""
        name, base = source.name, getattr(source, "base", None)
        if name not in self._variables:
            short = name if base is None else name.replace(base.name, self._variable(base))
            self._assign(name, short)
        return self._variables[name]

    def _assign(self, name: str, expression: str) -> str:
        if name not in self._variables:
            self._variables[name] = f"v{len(self._variables)}"
            self._lines.append(f"{self._variables[name]} = {expression}")
        return self._variables[name]

    def _write_shapes(self, conditions: list[str]) -> None:
        text = "\n".join(conditions)
        names = sorted((name for name in self._variables if name in text), key=len, reverse=True)
        if names:
            known = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, names))})(?!\w)")
            text = known.sub(lambda found: self._variables[found[0]], text)
        calls = re.compile(r"\bv\d+\.(size|stride)\(\)")
        for condition in calls.sub(lambda call: self._assign(call[0], call[0]), text).splitlines():
            self._require(condition)


def tensor_facts(tensor: Any, sizes: list[Any], strides: list[Any]) -> list[Any]:
    """Its sizes, its strides and the rest. Those that are None in the given ones may vary."""
    static = [
        [None if known is None else actual for known, actual in zip(wanted, found)]
        for wanted, found in ((sizes, tensor.shape), (strides, tensor.stride()))
    ]
    rest = tensor.dim(), tensor.dtype, tensor.requires_grad, private.tensor_keys(tensor).raw_repr()
    return [*static, str(rest)]


def _static(output: Any, source: Any) -> list[list[Any]]:
    known = output.input_source_to_sizes_strides[source]
    return [list(map(private.concrete_size, known[part])) for part in ("size", "stride")]


def _keys(value: Any) -> _Test:
    keys = "list(dict.keys({0}))" if isinstance(value, dict) else "list({0})"
    return _Test(keys + " == {1}", keys, list(dict.keys(value) if "dict" in keys else value), False)


def _literal(value: Any) -> str:
    if type(value) not in (str, bytes, int, bool, type(None)):
        raise NotPortable(f"it looks up a {type(value).__name__}")
    return repr(value).replace("{", "{{").replace("}", "}}")


def _name(source: Any) -> str:
    try:
        return str(source.name)
    except NotImplementedError as error:  # a value that Dynamo has made itself
        reraise_foreign(error)
        return ""
