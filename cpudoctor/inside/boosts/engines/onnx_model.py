"""Writes a program as an ONNX model. The weights stay outside, so that it is small."""

from __future__ import annotations

import functools
import math
import os
from importlib import util
from typing import Any, Iterable

import torch

from .lowering.program import OPSET, TYPES, Constant, Node, Port, Program
from .runner import as_bytes
from .weights import Weights

MICROSOFT = "com.microsoft"
_IR_VERSION, _TINY = 9, 16
# An attribute's field and type, by the class of its values.
_SINGLE = {float: ("f", "FLOAT"), int: ("i", "INT"), bool: ("i", "INT"), bytes: ("s", "STRING")}
_SEVERAL = {float: ("floats", "FLOATS"), int: ("ints", "INTS")}


def serialized(program: Program, weights: Weights, as_inputs: bool = False) -> bytes:
    """The ONNX model's bytes. Each weight is an input of the model, or else has its data in a file
    of its own name. An operator of another domain is written DOMAIN.NAME."""
    nodes = [part for node in program.nodes for part in weights.spelt_out(node)]
    constants = list(program.constants)
    outside = list(weights.described({name for node in nodes for name in node.inputs}))
    # Shape inference reads these, and cannot do so from a file. OpenVINO reads a quantizer's scale.
    for port in list(filter(_is_tiny, outside)):
        outside.remove(port)
        values = weights.tensors.pop(port.name).flatten().tolist()
        constants.append(Constant(port.name, port.dtype, port.shape, values))
    tensors = [{**_tensor(one), "raw_data": _raw(one)} for one in constants]
    for port in () if as_inputs else outside:
        file = {"key": "location", "value": port.name}
        tensors.append({**_tensor(port), "data_location": "EXTERNAL", "external_data": [file]})
    graph = {
        "name": "graph",
        "node": list(map(_node, nodes)),
        "initializer": tensors,
        "input": _described([*program.inputs, *outside * as_inputs]),
        "output": _described(program.outputs),
    }
    opsets = [{"domain": "", "version": OPSET}, {"domain": MICROSOFT, "version": 1}]
    model = _messages().ModelProto(graph=graph, opset_import=opsets, ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())


def _is_tiny(port: Port) -> bool:
    return not port.shape or (port.dtype == "int64" and math.prod(port.shape) <= _TINY)


@functools.lru_cache(maxsize=None)
def _messages() -> Any:
    """ONNX's protobuf classes alone. Importing the whole package takes most of a second."""
    package: Any = util.find_spec("onnx")
    file = os.path.join(os.path.dirname(package.origin), "onnx_ml_pb2.py")
    spec: Any = util.spec_from_file_location("onnx.onnx_ml_pb2", file)
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _tensor(one: Constant | Port) -> dict[str, Any]:
    return {"name": one.name, "data_type": TYPES[one.dtype], "dims": one.shape}


def _raw(constant: Constant) -> bytes:
    values = torch.tensor(constant.values, dtype=getattr(torch, constant.dtype), device="cpu")
    return bytes(as_bytes(values))


def _described(ports: Iterable[Port]) -> list[Any]:
    def of(port: Port) -> Any:
        sizes = [{"dim_param" if isinstance(n, str) else "dim_value": n} for n in port.shape]
        return {"tensor_type": {"elem_type": TYPES[port.dtype], "shape": {"dim": sizes}}}

    return [{"name": port.name, "type": of(port)} for port in ports]


def _node(node: Node) -> dict[str, Any]:
    domain, _, op = node.op.rpartition(".")
    attributes = []
    for name, value in node.attributes.items():
        value = value.encode() if isinstance(value, str) else value
        if isinstance(value, (list, tuple)):
            field, kind = _SEVERAL[float if float in map(type, value) else int]
        else:
            field, kind = _SINGLE[type(value)]
        attributes.append(
            {"name": name, "type": kind, field: int(value) if field == "i" else value}
        )
    ports = {"input": node.inputs, "output": node.outputs}
    return {"op_type": op, "domain": domain, "attribute": attributes, **ports}


def with_bias(product: Node, linear: Node) -> list[Node]:
    """`product` has no outputs yet."""
    if len(linear.inputs) == 2:
        return [product._replace(outputs=linear.outputs)]
    bare = linear.outputs[0] + ".product"
    return [
        product._replace(outputs=[bare]),
        Node("Add", [bare, linear.inputs[2]], linear.outputs, {}),
    ]
