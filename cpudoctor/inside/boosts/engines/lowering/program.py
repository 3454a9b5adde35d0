"""A graph of ONNX operators and host calls, as plain data and without its weights."""

from __future__ import annotations

from typing import Any, NamedTuple

OPSET = 20
# ONNX's numbers for torch's types.
TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "bfloat16": 16,
}
HALVES = ("float16", "bfloat16")
# An engine computes in no other type. OpenVINO would do integers and float64 in float32.
ENGINE_TYPES = ("float32", "bool")
# Our own operator, which each engine spells out in its own way and precision. Its inputs are a
# tensor, a weight as torch holds it, and perhaps a bias. `transposed` is 1 for [in, out] weights.
LINEAR = "Linear"
# Our operator for what is computed outside the engine: see `host.py` for its attributes.
HOST = "Host"
# If the magnitudes in the watched tensors add up to this, or to NaN, the call is torch's to make.
ALARM = 1e16
# OpenVINO holds sizes, indices and the byte offsets of a Gather in 32 bits.
MAX_INT = 2**31 - 1


class Unsupported(Exception):
    """No engine can take the graph. The message completes "it runs in torch because"."""


class Port(NamedTuple):
    """A tensor that enters or leaves an engine. An input, a weight or an output of the graph has
    its position among the graph's own, and any other has -1."""

    name: str
    position: int
    dtype: str
    # A size that varies is the name of a symbol, or of a host call's result.
    shape: list[Any]


class Node(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Constant(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    values: list[Any]


class Program(NamedTuple):
    inputs: list[Port]
    weights: list[Port]
    constants: list[Constant]
    nodes: list[Node]
    outputs: list[Port]
    # The other tensors that may pass between the host and an engine, or between two stages.
    values: list[Port]
    # The tensors that raise the alarm, and the sizes that are read from the inputs.
    watched: list[str]
    symbols: list[str]

    @property
    def extends_a_cache(self) -> bool:
        """Whether it adds to an input of varying size, so that each call has new shapes."""
        varying = {port.name for port in self.inputs if str in map(type, port.shape)}
        casts = [node for node in self.nodes if node.op == "Cast" and node.inputs[0] in varying]
        varying.update(node.outputs[0] for node in casts)
        return any(node.op == "Concat" and node.inputs[0] in varying for node in self.nodes)

    @classmethod
    def from_json(cls, parts: list[Any]) -> Program:
        kinds: Any = (Port, Port, Constant, Node, Port, Port)
        tables = [[kind(*row) for row in rows] for kind, rows in zip(kinds, parts)]
        return cls._make([*tables, *parts[len(kinds) :]])


def type_name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]
