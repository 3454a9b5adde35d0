"""One convolution with a channels-last result, by the kernel that suits its shape."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from ...core.boosts import PREPACKED
from .base import Context
from .prepacked_weights import Packer


@dataclass
class Convolution:
    source: Any
    weight: Any
    bias: Any
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @classmethod
    def of(cls, context: Context, *arguments: Any, **keywords: Any) -> Convolution | None:
        """From the arguments of conv2d; None for all but the plain kind."""
        if keywords or len(arguments) != 7:
            return None
        source, weight, bias, *sizes, groups = arguments
        tensors = (source, weight) if bias is None else (source, weight, bias)
        plain = all(map(context.is_plain, tensors)) and source.dim() == weight.dim() == 4
        if not plain or not all(type(size) in (tuple, list) and len(size) == 2 for size in sizes):
            return None
        # torch has the better words for a mistake.
        fits = (
            source.numel()
            and source.shape[1] == weight.shape[1] * groups
            and weight.is_contiguous()
        )
        stride, padding, dilation = map(list, sizes)
        return cls(source, weight, bias, stride, padding, dilation, groups) if fits else None

    @property
    def outputs(self) -> int:
        """Roughly."""
        batch, _, height, width = self.source.shape
        return int(
            batch * self.weight.shape[0] * height * width // (self.stride[0] * self.stride[1])
        )

    def usual(self, torch: Any) -> Any:
        settings = self.stride, self.padding, self.dilation, self.groups
        return torch.conv2d(self.source, self.weight, self.bias, *settings)


class Kernels:
    def __init__(self, context: Context) -> None:
        self._context, self._torch = context, context.torch
        self._fused = context.operator("mkldnn", "_convolution_pointwise")
        self._packer = Packer(context) if PREPACKED in context.names else None
        self.available = bool(self._fused)

    def convolve(self, call: Convolution, norm: tuple[Any, ...] = (), relu: bool = False) -> Any:
        """With a batch norm (mean, variance, weight, bias, epsilon) and a ReLU after it."""
        torch = self._torch
        layout = torch.channels_last
        if self._packer and type(call.weight) is torch.nn.Parameter:
            with contextlib.suppress(MemoryError, RuntimeError, AttributeError):
                others = (call.bias, *norm, call.stride, call.padding, call.dilation)
                packed = self._packer.kept(call.weight, others, lambda: self._pack(call, norm))
                source = call.source.contiguous(memory_format=layout)
                result = self._run(call, source, packed[0], packed[1], relu)
                self._context.acted(PREPACKED)
                return result
        # Scaling or reordering the weight at every call pays only where it is the smaller one.
        if call.weight.numel() <= call.outputs:
            source = call.source.contiguous(memory_format=layout)
            with contextlib.suppress(RuntimeError):
                return self._run(call, source, *self._folded(call, norm), relu)
        result = self._heavy(call)
        if norm:
            scale, shift = self._affine(None, norm)
            result = torch.addcmul(shift.view(-1, 1, 1), result, scale.view(-1, 1, 1), out=result)
        return result.relu_() if relu else result

    def _heavy(self, call: Convolution) -> Any:
        """Where the weight outweighs the image, it is read where it lies."""
        torch = self._torch
        layout = torch.channels_last
        pointwise = call.weight.shape[2:] == (1, 1) and call.groups == 1 and call.padding == [0, 0]
        if pointwise:
            pixels = call.source[:, :, :: call.stride[0], :: call.stride[1]].permute(0, 2, 3, 1)
            rows = torch.nn.functional.linear(
                pixels.contiguous(), call.weight.flatten(1), call.bias
            )
            return rows.permute(0, 3, 1, 2).detach()
        source = call.source.contiguous(memory_format=layout)
        if call.weight.numel() > 8 * call.outputs:
            source = call.source.contiguous()
        settings = call.stride, call.padding, call.dilation, call.groups
        return torch.conv2d(source, call.weight, call.bias, *settings).contiguous(
            memory_format=layout
        )

    def _run(self, call: Convolution, source: Any, weight: Any, bias: Any, relu: bool) -> Any:
        settings = call.padding, call.stride, call.dilation, call.groups
        bias = bias if bias is None else bias.contiguous()
        return self._fused(source, weight, bias, *settings, "relu" if relu else "none", [], "")

    def _affine(self, bias: Any, norm: tuple[Any, ...]) -> tuple[Any, Any]:
        mean, variance, gain, offset, epsilon = norm
        scale = (variance + epsilon).rsqrt_()
        scale = scale if gain is None else scale.mul_(gain)
        shift = (-mean if bias is None else bias - mean).mul_(scale)
        return scale, shift if offset is None else shift.add_(offset)

    def _folded(self, call: Convolution, norm: tuple[Any, ...]) -> tuple[Any, Any]:
        if not norm:
            return call.weight, call.bias
        scale, shift = self._affine(call.bias, norm)
        return call.weight * scale.view(-1, 1, 1, 1), shift

    def _pack(self, call: Convolution, norm: tuple[Any, ...]) -> tuple[Any, Any]:
        torch = self._torch
        weight, bias = self._folded(call, norm)
        weight = weight.contiguous(memory_format=torch.channels_last)
        settings = call.padding, call.stride, call.dilation, call.groups, list(call.source.shape)
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *settings), bias
