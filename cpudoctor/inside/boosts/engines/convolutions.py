"""Convolutions in 8 bits. Unlike a linear layer's, their inputs have one fixed scale, so that the
engine can keep the images between them in 8 bits too."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from .graph import Graph, Layer
from .host import Alarm
from .lowering.program import LINEAR, Node
from .weights import MIN_WEIGHT, Weights

# The first layer, on colours, gains nothing.
_MIN_CHANNELS = 16
# Later calls may have larger values than the one that was calibrated on.
_HEADROOM = 1.25
# By this factor, an input is unlike those that the scales are for.
_UNLIKE = 3.0


def positions(graph: Graph) -> set[int]:
    """The weights of the convolutions to quantize. Empty if linear layers outweigh them."""
    program, ports = graph.program, weight_names(graph)
    if not program:
        return set()
    found: dict[str, set[int]] = {"Conv": set(), LINEAR: set()}
    for node in program.nodes:
        if node.op in found and node.inputs[1] in ports and node.attributes.get("group", 1) == 1:
            found[node.op].add(ports[node.inputs[1]])
    totals = {op: sum(graph.weights[at].numel() for at in found[op]) for op in found}
    if totals["Conv"] < max(MIN_WEIGHT, totals[LINEAR]):
        return set()
    return {at for at in found["Conv"] if graph.weights[at].shape[1] >= _MIN_CHANNELS}


def weight_names(graph: Graph) -> dict[str, int]:
    """The position of the weight behind each name, which may be that of its cast to float32."""
    if not graph.program:
        return {}
    ports = {port.name: port.position for port in graph.program.weights}
    casts = (node for node in graph.program.nodes if node.op == "Cast")
    return {**ports, **{n.outputs[0]: ports[n.inputs[0]] for n in casts if n.inputs[0] in ports}}


def calibrated(source: torch.Tensor, weight: torch.Tensor, result: torch.Tensor) -> Layer:
    if source.dim() < weight.dim():
        source, result = source[None], result[None]
    others = [0, *range(2, source.dim())]
    peaks = source.abs().amax(others)
    smoothing = (peaks / (peaks.mean() + 1e-30)).clamp(min=1).sqrt()
    low, high = source.amin(others) / smoothing, source.amax(others) / smoothing
    span = [min(0, float(low.min())) * _HEADROOM, max(0, float(high.max())) * _HEADROOM]
    rows = weight.flatten(2) * smoothing[:, None]
    spread = (source.var(others, correction=0) / smoothing**2).sum() * rows.shape[2]
    of_weights = (rows.abs().amax((1, 2)) / 127) ** 2 * spread
    of_inputs = ((span[1] - span[0]) / 255) ** 2 * rows.square().sum((1, 2))
    # For each channel, since a batch norm will make them all as large.
    noise = ((of_weights + of_inputs) / 12 / (result.var(others, correction=0) + 1e-30)).mean()
    uses = result[0, 0].numel()
    return Layer(smoothing, float(noise), uses, span, source.mean(others).tolist())


def in_8_bits(weights: Weights, node: Node, at: int, levels: int) -> list[Node]:
    """The convolution between the operators that an engine takes for a quantized one."""
    layer, weight = (weights.graph.layers or {})[at], weights.graph.weights[at].float()
    name, ones = node.outputs[0], [1] * (weight.dim() - 2)
    smoothing = layer.smoothing.view(1, -1, *ones)
    rows = (weight * smoothing).flatten(1)
    scales = (rows.abs().amax(1) / levels).clamp_(min=1e-30)
    values = (rows / scales[:, None]).round_()
    # Inputs after a ReLU are all positive, so the weights' rounding adds up to an offset.
    lost = (rows - values * scales[:, None]).view(weight.shape) / smoothing
    offset = lost.flatten(2).sum(2) @ torch.tensor(layer.means, dtype=torch.float32)
    low, high = layer.span
    step = max(high / 255 if low == 0 else max(high, -low) / 127, 1e-30)
    tensors = {
        "smoothing": 1 / smoothing,
        "step": torch.tensor(step, dtype=torch.float32),
        "zero": torch.tensor(128 * (low < 0), dtype=torch.uint8),
        "values": values.to(torch.int8).view(weight.shape),
        "scales": scales,
        "offset": offset.view(1, -1, *ones),
    }
    weights.tensors.update({f"{name}.{part}": tensor for part, tensor in tensors.items()})

    def step_of(op: str, made: str, *parts: str, **attributes: Any) -> Node:
        return Node(op, [f"{name}.{part}" for part in parts], [f"{name}.{made}"], attributes)

    return [
        Node("Mul", [node.inputs[0], f"{name}.smoothing"], [f"{name}.smooth"], {}),
        step_of("QuantizeLinear", "narrow", "smooth", "step", "zero"),
        step_of("DequantizeLinear", "source", "narrow", "step", "zero"),
        step_of("DequantizeLinear", "weight", "values", "scales", axis=0),
        node._replace(
            inputs=[f"{name}.source", f"{name}.weight", *node.inputs[2:]], outputs=[f"{name}.bare"]
        ),
        Node("Add", [f"{name}.bare", f"{name}.offset"], [name], {}),
    ]


def magnitudes(graph: Graph, inputs: Sequence[Any]) -> dict[int, float]:
    """The largest one in each of the call's own tensors."""
    assert graph.program
    given = {port.position: inputs[port.position] for port in graph.program.inputs}
    floats = {at: one for at, one in given.items() if one.is_floating_point() and one.numel()}
    return {at: float(one.abs().max()) for at, one in floats.items()}


def for_like_inputs(graph: Graph, run: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves a call to torch if its values are of another size than the scales are for. They would
    be clipped or lost without a sign, and so would NaN."""
    usual = {at: layer.span[1] for at, layer in (graph.layers or {}).items() if not layer.uses}

    def checked(inputs: Sequence[Any]) -> Any:
        for at, size in magnitudes(graph, inputs).items():
            if not usual.get(at, 0) / _UNLIKE <= size <= usual.get(at, 0) * _UNLIKE:
                raise Alarm
        return run(inputs)

    return checked
