"""Runs a captured graph on its fake tensors, and lowers each ATen operator that it calls."""

from __future__ import annotations

from typing import Any

import torch

from ....tap.torch_compat import private
from . import attention, layers, pointwise, reductions, shapes  # noqa: F401
from .builder import Builder, Value
from .fused import FUSED
from .placement import Call, Placer
from .program import HALVES, TYPES, Program, Unsupported, type_name
from .rules import DECOMPOSED, ON_HOST, RULES, Rule
from .sizes import settled

_MAX_CONSTANT = 1 << 16
# Operators that see memory and not values, or that write to a buffer without saying so.
_NOT_FOR_THE_HOST = ("strided", "empty", "batch_norm", "resize", "storage")
# torch's decomposition gives the attention weights in place of the log-sum-exp.
_MISDECOMPOSED = "_scaled_dot_product_flash_attention_for_cpu"


class _Tensor:
    """The present value of a fake tensor. A view is made again after a write to its storage."""

    def __init__(self, fake: Any, value: Value, writes: int) -> None:
        # The fake is kept so that its id is not used again.
        self.fake, self.value, self.writes = fake, value, writes
        self.base: _Tensor | None = None
        # The call that has made it from its base, and its place among the results.
        self.view: Any = None


class Tracer:
    placer_class = Placer

    def __init__(self) -> None:
        self._tensors: dict[int, _Tensor] = {}
        # For each storage. An input's is None: it must not be written to.
        self._writes: dict[int, int | None] = {}
        self._has_halves = False
        self._mode = private.observing_mode(
            "Lowering", __torch_dispatch__=lambda _, *call: self._dispatch(*call)
        )

    def lower(self, graph: Any, inputs: list[Any], weights: set[int], wanted: list[int]) -> Program:
        """`weights` are positions among the inputs, and `wanted` among the outputs."""
        fakes = {at: fake for at, fake in enumerate(inputs) if isinstance(fake, torch.Tensor)}
        self._has_halves = any(type_name(fake.dtype) in HALVES for fake in fakes.values())
        readable = (settled(n) for x in inputs for n in getattr(x, "shape", [x]))
        g = Builder(size.name for size in readable if getattr(size, "is_Symbol", False))
        self._placer = self.placer_class(g)
        for at, fake in fakes.items():
            value = self._described(fake)
            port = g.port(f"input{at}", at, type_name(fake.dtype), value.shape)
            is_parameter = isinstance(fake, torch.nn.Parameter)
            value = self._placer.input(port, value, at in weights, is_parameter)
            self._tensors[id(fake)] = _Tensor(fake, value, 0)
            self._writes[_storage(fake)] = None
        # Under inference_mode, `linear` and attention arrive whole.
        with torch.inference_mode(), private.fake_mode(inputs), self._mode:
            outputs = graph.forward(*inputs)
            if torch.is_grad_enabled():
                raise Unsupported("it turns gradients on")
        return self._placer.finish(
            [(self._value(outputs[at]), at, type_name(outputs[at].dtype)) for at in wanted]
        )

    def _dispatch(self, func: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, schema = keywords or {}, private.schema(func)
        if func.__name__.startswith("detach_."):
            return arguments[0]
        if func.namespace == "prim" or func.__name__.startswith("sym_"):
            return func(*arguments, **keywords)
        prefix = "" if func.namespace == "aten" else f"{func.namespace}."
        name, in_place = prefix + func.__name__.partition(".")[0], schema.is_mutable
        bare = name[:-1] if in_place else name
        rule = RULES.get(prefix + func.__name__) or RULES.get(bare)
        # Neither a rule nor the host knows `out=`, or a change of shape in place.
        is_plain = not in_place or (name[-1] == "_" and torch.Tag.inplace_view not in func.tags)
        if rule and is_plain:
            return self._apply(rule, func, in_place, arguments, keywords)
        with self._mode:
            result = FUSED.get(name, func.decompose)(*arguments, **keywords)
        if result is not NotImplemented:
            return result
        decomposition = (
            None if prefix or name == _MISDECOMPOSED else private.decompositions.get(func)
        )
        if decomposition:
            suits_host = is_plain and self._suits_host(func)
            if bare in DECOMPOSED or not suits_host:
                try:
                    with self._mode:
                        return decomposition(*arguments, **keywords)
                except Unsupported:
                    pass  # the user knows this operator, and not its parts
            if suits_host:
                return self._apply(ON_HOST, func, in_place, arguments, keywords)
        raise Unsupported(_obstacle(func) or _cannot_translate(name))

    def _suits_host(self, func: Any) -> bool:
        """Whether the operator gives new tensors, which follow from its arguments' values."""
        schema = private.schema(func)
        return not (
            func.is_view
            or _obstacle(func)
            or any(word in func.__name__ for word in _NOT_FOR_THE_HOST)
            or any(str(one.type) not in ("Tensor", "List[Tensor]") for one in schema.returns)
        )

    def _apply(self, rule: Rule, func: Any, in_place: bool, arguments: Any, keywords: Any) -> Any:
        given, named = self._given(arguments), {k: self._given(v) for k, v in keywords.items()}
        if rule.check:
            rule.check(*given, **named)
        # As under Dynamo: some of the C++ kernels cannot take symbolic sizes.
        with private.python_dispatcher():
            result = func(*arguments, **keywords)
        many = isinstance(result, (list, tuple))
        fakes = list(result) if many else [result] * (result is not None)
        if not all(isinstance(fake, torch.Tensor) for fake in fakes):
            raise Unsupported(_cannot_translate(func.__name__.partition(".")[0]))
        outs = list(map(self._described, fakes))
        call = Call(f"{func.namespace}.{func.__name__}", rule, outs, given, named, many, in_place)
        values = self._placer.apply(call)
        source = self._tensors.get(id(arguments[0]))
        if in_place:
            if not source:
                raise Unsupported("it changes a constant in place")
            self._write(source, values[0])
            return result
        for index, (fake, value) in enumerate(zip(fakes, values)):
            storage = _storage(fake)
            tensor = _Tensor(fake, value, self._writes.setdefault(storage, 0) or 0)
            if source and _storage(source.fake) == storage:
                tensor.base, tensor.view = source, (call, index)
            self._tensors.setdefault(id(fake), tensor)
        return result

    def _viewed(self, tensor: _Tensor, base: Value) -> Value:
        call, index = tensor.view
        outs = [out._replace(dtype=base.dtype) for out in call.outs]
        values = self._placer.apply(call._replace(outs=outs, given=[base, *call.given[1:]]))
        return values[int(index)]

    def _write(self, tensor: _Tensor, value: Value) -> None:
        storage, chain = _storage(tensor.fake), [tensor]
        writes = self._writes[storage]
        if writes is None:
            raise Unsupported("it changes an input, a weight or a buffer in place")
        while chain[-1].base:
            chain.append(chain[-1].base)
        root = chain.pop()
        if chain:
            # The same views of the positions 0, 1, 2... tell where the new values go.
            positions = self._placer.positions(root.value.shape)
            for view in reversed(chain):
                positions = self._viewed(view, positions)
            value = self._placer.scattered(root.value, positions, value)
        root.value = value
        self._writes[storage] = root.writes = writes + 1

    def _given(self, argument: Any) -> Any:
        if isinstance(argument, (list, tuple)):
            return list(map(self._given, argument))
        if isinstance(argument, torch.dtype) and type_name(argument) in HALVES:
            return torch.float32
        return self._value(argument) if isinstance(argument, torch.Tensor) else settled(argument)

    def _value(self, fake: Any) -> Value:
        if id(fake) not in self._tensors:
            return self._constant(fake)
        tensor = self._tensors[id(fake)]
        writes = self._writes[_storage(fake)] or 0
        if tensor.base and tensor.writes != writes:
            tensor.value, tensor.writes = (
                self._viewed(tensor, self._value(tensor.base.fake)),
                writes,
            )
        return tensor.value

    def _constant(self, tensor: Any) -> Value:
        """Adds a constant, such as `torch.tensor([1, 2])` within the graph."""
        real = getattr(tensor, "constant", tensor)
        if real is None or real.numel() > _MAX_CONSTANT:
            raise Unsupported("it uses a tensor that cpudoctor cannot follow")
        value = self._described(real)
        with private.unset_fake_temporarily():
            numbers = real.reshape(-1).tolist()
        return self._placer.constant(value, numbers)

    def _described(self, fake: Any) -> Value:
        dtype = type_name(fake.dtype)
        if dtype not in TYPES or (dtype in HALVES and not self._has_halves):
            raise Unsupported(f"it computes in {dtype}")
        if not fake.is_cpu or fake.layout is not torch.strided or fake.is_nested:
            raise Unsupported("it has tensors that are not dense, or not on the CPU")
        return Value("", "float32" if dtype in HALVES else dtype, list(map(settled, fake.shape)))


def _storage(tensor: Any) -> int:
    return int(private.storage_address(tensor.untyped_storage()))


def _obstacle(func: Any) -> str | None:
    if torch.Tag.nondeterministic_seeded in func.tags:
        return "it draws random numbers, as dropout does in train mode"
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(func.tags):
        return "a size or a number depends on the values in a tensor"
    return None


def _cannot_translate(name: str) -> str:
    return f"cpudoctor cannot translate its operator {name}"
