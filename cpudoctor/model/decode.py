"""Builds a frozen dataclass from JSON, checking every value against the field's type."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

T = TypeVar("T")
_Decoder = Callable[[Any, str], Any]

# Every number in a document is a count, a size or a rate.
_LARGEST = 1 << 64
_DEEPEST = 8
_NAMES = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}


class Mismatch(ValueError):
    def __init__(self, where: str, expected: str) -> None:
        super().__init__(f"{where.lstrip('.') or 'the document'} should be {expected}")


def decode(kind: type[T], value: object, where: str = "") -> T:
    """Unknown keys are passed over, and missing or null ones take their defaults."""
    result: T = _decoder(typing.cast(Any, kind))(value, where)
    return result


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return _checked(_is_data, "plain data with finite numbers")
    if origin in (typing.Union, types.UnionType):
        inner = _decoder(arguments[0])
        return lambda value, where: None if value is None else inner(value, where)
    if origin is Literal:
        return _checked(lambda value: value in arguments, "one of " + ", ".join(arguments))
    if origin is tuple:
        item, a_list = _decoder(arguments[0]), _checked(lambda v: type(v) is list, "a list")

        def items(value: Any, where: str) -> tuple[Any, ...]:
            # Lists of CPUs are most of a large machine's report.
            whole = arguments[0] is int and set(map(type, a_list(value, where))) == {int}
            if whole and min(value) >= 0 and max(value) <= _LARGEST:
                return tuple(value)
            return tuple(item(v, where + "[]") for v in a_list(value, where))

        return items
    if origin is dict:
        item = _decoder(arguments[1])
        return lambda value, where: {
            key: item(v, f"{where}.{key}") for key, v in _an_object(value, where).items()
        }
    if dataclasses.is_dataclass(kind):
        return _record(kind)
    if kind in (int, float):
        number = _checked(
            lambda value: type(value) in (int, kind) and 0 <= value <= _LARGEST,
            _NAMES[kind] + " from 0 to 2^64",
        )
        return lambda value, where: kind(number(value, where))
    return _checked(lambda value: type(value) is kind, _NAMES[kind])


def _is_data(value: Any, depth: int = 0) -> bool:
    """Whether it can be written as JSON again."""
    if type(value) in (list, dict):
        items = value.values() if type(value) is dict else value
        return depth < _DEEPEST and all(_is_data(item, depth + 1) for item in items)
    return type(value) not in (int, float) or abs(value) <= _LARGEST


def _checked(test: Callable[[Any], bool], expected: str) -> _Decoder:
    def check(value: Any, where: str) -> Any:
        if not test(value):
            raise Mismatch(where, expected)
        return value

    return check


_an_object = _checked(lambda value: type(value) is dict, "an object")


def _record(kind: Any) -> _Decoder:
    decoders = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
    required = {
        field.name
        for field in dataclasses.fields(kind)
        if field.default is field.default_factory is dataclasses.MISSING
    }

    def build(value: Any, where: str) -> Any:
        given = _an_object(value, where)
        return kind(
            **{
                name: decoder(given.get(name), f"{where}.{name}")
                for name, decoder in decoders.items()
                if name in required or given.get(name) is not None
            }
        )

    return build
