"""What one real call shows of how each layer will take 8 bits."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from . import convolutions, reference
from .graph import Graph, Layer
from .weights import MIN_WEIGHT, in_rows

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
_MATMULS = ("linear", "addmm", "matmul", "mm")
# What rounding to 8 bits adds to the variance of values between -1 and 1.
_ROUNDING = 1 / 127**2 / 12
_MARGIN, _MIN_SHARE = 0.7, 0.4


def calibrate(graph: Graph, inputs: Sequence[Any]) -> dict[int, Layer]:
    """Each layer's calibration, by the position of its weight."""
    weights = {weight.data_ptr(): at for at, weight in graph.weights.items() if weight.dim() == 2}
    layers: dict[int, Layer] = {}
    twice: set[int] = set()
    kernels = {graph.weights[at].data_ptr(): at for at in convolutions.positions(graph)}

    def note(name: str, given: Any, widened: Any, result: Any) -> None:
        if name in _CONVOLUTIONS and given[1].data_ptr() in kernels and result.numel():
            kernel = kernels[given[1].data_ptr()]
            # One that is used twice has two ranges of inputs.
            twice.update({kernel}.intersection(layers))
            layers[kernel] = convolutions.calibrated(widened[0], widened[1], result)
        first = int(name == "addmm")
        at = weights.get(given[first + 1].data_ptr()) if name in _MATMULS else None
        if at is None or not result.numel():
            return
        source, weight = widened[first : first + 2]
        source = source.reshape(-1, source.shape[-1])
        # A few channels often dwarf the others, and would leave them no levels. The weight takes
        # over half of that difference.
        peaks = source.abs().amax(0).nan_to_num(0, 0, 0)
        smoothing = (peaks / (peaks.mean() + 1e-30)).clamp(min=1).sqrt()
        pieces = in_rows(weight if name == "linear" else weight.t())
        theirs = torch.stack([_squares(rows * smoothing) for rows in pieces]).sum(0)
        noise = (_squares(source / smoothing) * theirs.flip(0)).sum()
        layers[at] = Layer(smoothing, _ROUNDING * float(noise / (result.norm() ** 2 + 1e-30)))

    reference.in_float32(graph, inputs, note)
    for at, size in convolutions.magnitudes(graph, inputs).items() if kernels else ():
        layers[at] = Layer(torch.ones(1, dtype=torch.float32), 0, 0, [0, size])
    return {at: layer for at, layer in layers.items() if at not in twice}


def _squares(matrix: Any) -> Any:
    """Their sums, for the rows' largest values and for all."""
    return torch.stack([matrix.abs().amax(1).norm(), matrix.norm()]) ** 2


def to_spare(graph: Graph, spared: tuple[int, ...], excess: float) -> tuple[int, ...]:
    """More layers to keep in float32, so that the error should fall by the factor `excess`. Empty
    where too little would be left in 8 bits."""
    layers = {at: layer for at, layer in (graph.layers or {}).items() if layer.uses}
    noises = {at: layer.noise for at, layer in layers.items()}
    sizes = {at: graph.weights[at].numel() * layer.uses for at, layer in layers.items()}
    rest = [at for at in sizes if at not in spared and sizes[at] >= MIN_WEIGHT]
    rest.sort(key=lambda at: noises[at] / sizes[at])
    # The layers' errors add up as squares.
    allowed, more = sum(noises[at] for at in rest) * (_MARGIN / excess) ** 2, []
    while rest and sum(noises[at] for at in rest) > allowed:
        more.append(rest.pop())
    enough = sum(sizes[at] for at in rest) > _MIN_SHARE * sum(sizes.values())
    return (*spared, *more) if more and enough else ()
