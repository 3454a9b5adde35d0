"""One convolution with a channels-last result, by the kernel that suits its shape."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from ....core.plan.boosts import PREPACKED
from ..base import Context
from ..weights.prepacked import Packer

# Beyond this many weights for each output, reordering the image costs less than the weight.
_HEAVY = 8


class Convolution(NamedTuple):
    """The arguments of conv2d."""

    source: Any
    weight: Any
    bias: Any
    stride: Any
    padding: Any
    dilation: Any
    groups: int


class Kernels:
    def __init__(self, context: Context) -> None:
        self._context, self._torch = context, context.torch
        self._fused = context.operator("mkldnn", "_convolution_pointwise")
        self._packer = Packer(context) if PREPACKED in context.names else None
        self.available = bool(self._fused)

    def accept(self, arguments: Any) -> Convolution | None:
        """Only the plain kind. torch has the better words for a mistake."""
        if len(arguments) != 7:
            return None
        call, is_plain = Convolution(*arguments), self._context.is_plain
        if not (is_plain(call.source) and is_plain(call.weight)):
            return None
        image, kernel = call.source.shape, call.weight.shape
        fits = len(image) == len(kernel) == 4 and image[0] and image[1] == kernel[1] * call.groups
        pairs = all(type(size) is tuple and len(size) == 2 for size in call[3:6])
        bias = call.bias is None or (is_plain(call.bias) and call.bias.is_contiguous())
        return call if fits and pairs and bias and call.weight.is_contiguous() else None

    def can_fold(self, call: Convolution) -> bool:
        """Scaling the weight at every call pays only where it is smaller than the result."""
        return bool(self._packer) or _weights_an_output(call) <= 1

    def convolve(self, call: Convolution, norm: tuple[Any, ...] = (), relu: bool = False) -> Any:
        """With a batch norm (mean, variance, weight, bias, epsilon) and a ReLU after it."""
        torch = self._torch
        layout, weights = torch.channels_last, _weights_an_output(call)
        if self._packer and type(call.weight) is torch.nn.Parameter:
            with contextlib.suppress(MemoryError, RuntimeError, AttributeError):
                others = (*call[2:], *norm)
                # The best layout depends on the size, and another size would reorder it each time.
                size, weight, bias = self._packer.kept(
                    call.weight, others, lambda: self._pack(call, norm)
                )
                if size == call.source.shape:
                    self._context.acted(PREPACKED)
                    return self._run(call, weight, bias, relu)
        if norm:
            return self._run(call, *self._folded(call, norm), relu)
        if (
            weights > 1
            and call.weight.shape[2:] == (1, 1)
            and (*call.padding, call.groups) == (0, 0, 1)
        ):
            # As a matrix product, it reads the weight where it lies.
            pixels = call.source.permute(0, 2, 3, 1)
            if call.stride != (1, 1):
                pixels = pixels[:, :: call.stride[0], :: call.stride[1]]
            rows = torch.nn.functional.linear(
                pixels.contiguous(), call.weight.flatten(1), call.bias
            )
            return rows.permute(0, 3, 1, 2).detach()
        source = call.source.contiguous(
            memory_format=torch.contiguous_format if weights > _HEAVY else layout
        )
        return torch.conv2d(source, *call[1:]).contiguous(memory_format=layout)

    def _run(self, call: Convolution, weight: Any, bias: Any, relu: bool) -> Any:
        source = call.source.contiguous(memory_format=self._torch.channels_last)
        settings = call.padding, call.stride, call.dilation, call.groups
        return self._fused(source, weight, bias, *settings, "relu" if relu else "none", [], "")

    def _folded(self, call: Convolution, norm: tuple[Any, ...]) -> tuple[Any, Any]:
        if not norm:
            return call.weight, call.bias
        mean, variance, gain, offset, epsilon = norm
        scale = (variance + epsilon).rsqrt_()
        scale = scale if gain is None else scale.mul_(gain)
        centre = mean if call.bias is None else mean - call.bias
        shift = -centre * scale if offset is None else offset.addcmul(centre, scale, value=-1)
        return call.weight * scale.view(-1, 1, 1, 1), shift

    def _pack(self, call: Convolution, norm: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        torch, size = self._torch, call.source.shape
        weight, bias = self._folded(call, norm)
        weight = weight.contiguous(memory_format=torch.channels_last)
        settings = call.padding, call.stride, call.dilation, call.groups, size
        return size, torch.ops.mkldnn._reorder_convolution_weight(weight, *settings), bias


def _weights_an_output(call: Convolution) -> float:
    """Roughly."""
    (batch, _, height, width), (_, inputs, rows, columns) = call.source.shape, call.weight.shape
    return float(
        inputs * rows * columns * call.stride[0] * call.stride[1] / max(1, batch * height * width)
    )
