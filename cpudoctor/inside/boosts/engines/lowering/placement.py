"""Decides for each operator whether the engine computes it, or torch does on the host.

An engine gets the layers, and the float32 arithmetic between them. A result that it could get
wrong by more than rounding comes from the host, which goes back through twins to the last layer.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from . import facts, fusions
from .builder import Builder, Value, flat
from .facts import Facts, Place
from .program import ENGINE_TYPES, HALVES, TYPES, Port, Program
from .rules import KEEPING_NAN, LAYERS, ON_HOST, RULES, Kind, Rule
from .sizes import is_formula, is_known, product

_MAX_FLOAT, _MIN_DIVISOR = 3.4028234663852886e38, 1e-37
# An engine's tensor is contiguous, and an input may not be.
_VIEWS = ("aten.view.default", "aten._unsafe_view.default")


class Call(NamedTuple):
    """A call of an ATen operator, with Values for its tensors."""

    function: str
    rule: Rule
    outs: list[Value]
    given: list[Any]
    named: dict[str, Any]
    gives_list: bool = False
    in_place: bool = False

    @property
    def operands(self) -> list[Value]:
        return [part for part in self._parts if isinstance(part, Value)]

    @property
    def numbers(self) -> list[Any]:
        """The arguments that may end up among the values. Other integers are sizes."""
        kinds = (int, float) if self.rule.kind in (Kind.SUM, Kind.SCALE, Kind.CHOICE) else float
        return [part for part in self._parts if isinstance(part, kinds)]

    @property
    def _parts(self) -> list[Any]:
        return flat([*self.given, *self.named.values()])


class Placer:
    def __init__(self, g: Builder) -> None:
        self._g = g
        self._watched: set[str] = set()
        # The half-precision port behind each float32 name.
        self._halves: dict[str, Value] = {}
        # The same for the engine's names of the inputs.
        self._narrow: dict[str, Value] = {}

    def input(self, port: Port, value: Value, is_weight: bool, is_parameter: bool) -> Value:
        g, twin = self._g, port.name
        if is_weight:
            g.weights[port.name] = port
        else:
            g.inputs.append(port)
        value = value._replace(name=port.name)
        if port.dtype in HALVES:
            (twin,) = g.host("own.converted", [value, "float32"])
            self._halves[twin] = g.describe(value._replace(name=twin))._replace(name=port.name)
            value = value._replace(name=g.op("Cast", port.name, to=TYPES["float32"]))
            self._narrow[value.name] = Value(port.name, port.dtype, value.shape)
        # The graph has checked that the parameters among its weights are finite.
        known = facts.of_host(value, Place.FIXED if is_weight or is_parameter else Place.HOST)
        known = Facts(Place.FIXED, twin) if is_weight and is_parameter else known
        return value._replace(facts=known._replace(twin=twin))

    def constant(self, value: Value, numbers: list[Any]) -> Value:
        value = value._replace(name=self._g.constant(numbers, value.dtype, value.shape))
        known = facts.of_host(value, Place.FIXED, is_masked=True)
        is_usual = not any(map(facts.is_huge, numbers))
        return value._replace(facts=Facts(Place.FIXED, value.name) if is_usual else known)

    def apply(self, call: Call) -> list[Value]:
        g, kind = self._g, call.rule.kind
        if kind is Kind.FILL:
            return [self._filled(call.outs[0], self._lower(call))]
        if kind is Kind.MOVE and all(0 in out.shape for out in call.outs):
            return [self._filled(out, 0) for out in call.outs]
        if kind in (Kind.SUM, Kind.SCALE, Kind.CHOICE):
            call = self._promoted(call)
        if _needs_host(call):
            return self._on_host(call)
        operands, g.watches = call.operands, []
        try:
            found = self._lower(call)
        except (TypeError, IndexError):  # an overload with other arguments, or a tensor of rank 0
            found = NotImplemented
        # A rule watches a result that may explode, such as a logarithm or a quotient. Those also
        # magnify the error of a tiny value.
        explodes = g.watches and kind not in LAYERS
        if found is NotImplemented or (explodes and any(x.facts.is_rough for x in operands)):
            return self._on_host(call)
        for size in () if kind is Kind.MOVE else flat(x.shape for x in (*operands, *call.outs)):
            if not getattr(size, "is_positive", True):
                g.require_size(size, 1)
        names = found if call.gives_list else [found]
        outs = [out._replace(name=name) for out, name in zip(call.outs, names)]
        known = [facts.of_result(g, kind, out, operands, call.numbers) for out in outs]
        if apart := fusions.to_keep_apart(g, kind, names[0], operands):
            known = [
                one._replace(watched=one.watched | apart, watched_for_twin=one.watched | apart)
                for one in known
            ]
        # What only rearranges the host's tensors is done again in each stage that reads it.
        for out in outs if known[0].place is Place.ENGINE else ():
            g.describe(out)
        if kind is Kind.MOVE and [out[:3] for out in outs] == [x[:3] for x in operands]:
            return operands  # such as a clone, which neither the engine nor the host need make
        if known[0].drifts or known[0].place is not Place.ENGINE:
            watched = frozenset().union(*(x.facts.watched_for_twin for x in operands))
            known = [
                one._replace(twin=twin.name, watched_for_twin=watched)
                for one, twin in zip(known, self._twins(call))
            ]
        return [out._replace(facts=one) for out, one in zip(outs, known)]

    def reshaped(self, x: Value, shape: list[Any]) -> Value:
        out = Value("", x.dtype, shape)
        return self._one("aten.reshape.default", RULES["reshape"], out, x, shape)

    def positions(self, shape: list[Any]) -> Value:
        """0, 1, 2... in this shape."""
        out = Value("", "int64", [product(shape)])
        counted = self._one("aten.arange.default", ON_HOST, out, out.shape[0])
        return self.reshaped(counted, shape)

    def scattered(self, whole: Value, positions: Value, values: Value) -> Value:
        """`whole` with these values at these of its `positions`."""
        parts = [self.reshaped(x, [product(x.shape)]) for x in (whole, positions, values)]
        rule = Rule(lambda g, _, x, __, *rest: g.op("ScatterElements", x, *rest), Kind.PICK)
        out = parts[0]._replace(facts=None)
        result = self._one("aten.scatter.src", rule, out, parts[0], 0, *parts[1:])
        return self.reshaped(result, whole.shape)

    def finish(self, results: list[tuple[Value, int, str]]) -> Program:
        """Completes the program. Each result comes with its position among the outputs, and its own
        type."""
        g, ports = self._g, []
        for value, position, dtype in results:
            known = value.facts
            is_doubtful = known.is_rough or (known.drifts and known.is_masked)
            if is_doubtful or known.place is not Place.ENGINE:
                self._watched |= known.watched_for_twin
                (name,) = g.host("own.result", [value, dtype, position])
            else:
                self._watched |= known.watched
                name = self._appended(value, dtype, position) or g.output(value, dtype, position)
            ports.append(g.port(name, position, dtype, value.shape))
        return g.finish(ports, self._watched)

    def _appended(self, result: Value, dtype: str, position: int) -> str | None:
        """Of a half-precision input that is returned with more rows, as a KV cache is, the engine
        gives only the new ones. It would round all the others again, at every token."""
        g, joined = self._g, self._g.made_by(result.name, "Concat")
        earlier = joined and len(joined.inputs) == 2 and self._narrow.get(joined.inputs[0])
        if not (joined and earlier and earlier.dtype == dtype):
            return None
        axis, shape = joined.attributes["axis"], list(result.shape)
        shape[axis] -= earlier.shape[axis]
        rows = g.describe(Value(g.cast(joined.inputs[1], "float32", dtype), dtype, shape))
        return g.host("own.appended", [earlier, rows, axis, position])[0]

    def _lower(self, call: Call) -> Any:
        out = call.outs if call.gives_list else call.outs[0]
        return call.rule.lower(self._g, out, *call.given, **call.named)

    def _one(self, function: str, rule: Rule, out: Value, *given: Any, **named: Any) -> Value:
        return self.apply(Call(function, rule, [out], list(given), named))[0]

    def _converted(self, x: Value, dtype: str) -> Value:
        out = Value("", dtype, x.shape)
        return x if x.dtype == dtype else self._one("own.converted", RULES["clone"], out, x, dtype)

    def _promoted(self, call: Call) -> Call:
        """An engine's tensor times a mask of integers stays in the engine."""
        kinds = {x.dtype for x in call.operands if x.facts.place is Place.ENGINE}
        if call.in_place or "float32" not in kinds or call.outs[0].dtype != "float32":
            return call
        given = [
            self._converted(x, "float32")
            if isinstance(x, Value) and x.dtype not in ENGINE_TYPES
            else x
            for x in call.given
        ]
        return call._replace(given=given)

    def _filled(self, out: Value, filling: Any) -> Value:
        if isinstance(filling, Value):
            source = self._converted(filling, out.dtype)
            if source.rank > out.rank:
                source = self.reshaped(source, source.shape[source.rank - out.rank :])
            return self._one("aten.expand.default", RULES["expand"], out, source, out.shape)
        g = self._g
        dtype = {"dtype": getattr(torch, out.dtype)}
        (twin,) = g.host("aten.full.default", [out.shape, filling], keywords=dtype)
        made = g.describe(out._replace(name=twin))
        place = Place.HOST if any(map(is_formula, [*out.shape, filling])) else Place.FIXED
        if out.dtype not in ENGINE_TYPES or not is_known(filling) or facts.is_huge(filling):
            return made._replace(facts=facts.of_host(made, place, facts.is_huge(filling)))
        name = g.constant(filling, out.dtype)
        made = out._replace(name=g.expand(name, out.shape) if out.rank else name)
        return made._replace(facts=Facts(place, twin, bound=math.log10(max(1, abs(filling)))))

    def _on_host(self, call: Call) -> list[Value]:
        operands, outs = call.operands, self._twins(call, is_kept=True)
        self._watched.update(*(x.facts.watched_for_twin for x in operands))
        varies = any(map(is_formula, flat([*call.given, *call.named.values()])))
        is_fixed = not varies and all(x.facts.place is Place.FIXED for x in operands)
        is_masked = facts.stays_masked(call.rule.kind, operands, call.numbers)
        place = Place.FIXED if is_fixed else Place.HOST
        return [out._replace(facts=facts.of_host(out, place, is_masked)) for out in outs]

    def _twins(self, call: Call, is_kept: bool = False) -> list[Value]:
        g, function, given = self._g, call.function, list(call.given)
        if function in _VIEWS:
            function = "aten.reshape.default"
        if call.rule.kind is Kind.PICK and len(call.operands) > 1 and "scatter" not in function:
            # Only the rows that are picked need to be widened.
            given[0] = self._halves.get(given[0].facts.twin, given[0])
        types = [out.dtype for out in call.outs]
        names = g.host(
            function, given, max(1, len(types)), call.named, types=types, in_place=call.in_place
        )
        g.keep(names * is_kept)
        return [g.describe(out._replace(name=name)) for out, name in zip(call.outs, names)]


def _needs_host(call: Call) -> bool:
    kind, operands, numbers = call.rule.kind, call.operands, call.numbers
    # A pick's integers are its indices.
    values = [x for x in operands if kind is not Kind.PICK or x.dtype not in ("int32", "int64")]
    if kind is Kind.HOST or any(x.dtype not in ENGINE_TYPES for x in (*values, *call.outs)):
        return True
    if any(_is_odd(n) or (facts.is_huge(n) and kind not in KEEPING_NAN) for n in numbers):
        return True
    known = [x.facts for x in values]
    if any(f.lacks_some_nan for f in known) and not _keeps_rows(call):
        return True
    if kind is Kind.MOVE:
        return False
    if any(0 in x.shape for x in (*operands, *call.outs)):
        return True
    if kind in LAYERS:
        return False
    # Up to the first layer, torch's result is exact in every bit, and a program may rely on that.
    if all(f.place is not Place.ENGINE for f in known):
        return True
    if kind is Kind.STEP:
        return any(f.drifts or f.suspects for f in known)
    if kind is not Kind.PICK and call.outs[0].dtype == "bool":
        return True
    return any(f.is_masked for f in known) and kind not in (*KEEPING_NAN, Kind.SOFTMAX)


def _is_odd(number: float) -> bool:
    """NaN, beyond float32, or so small that its reciprocal is."""
    return not (number == 0 or math.isinf(number) or _MIN_DIVISOR < abs(number) <= _MAX_FLOAT)


def _keeps_rows(call: Call) -> bool:
    if call.rule.kind is Kind.MOVE:
        return min(map(facts.cost, call.outs)) >= max(map(facts.cost, call.operands))
    return call.rule.kind in (Kind.SCALE, *LAYERS)
