"""Keeps a convolutional network's images channels-last during inference, where nobody can tell.

Stock torch reorders them before and after every convolution. Here each call of torch within the
network is seen. Unless it is one that ignores layout, its images get their usual layout back
first, and so does every image that outlives the network's call. So `.view` works as before.
"""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable

from ....core.plan.boosts import CHANNELS_LAST, FOLD
from .. import race
from ..base import Context, Handler
from .convolution import Kernels
from .fold_batchnorm import Folder

_ASKING = """dim size shape ndim dtype device numel __len__ requires_grad is_floating_point is_cuda
is_cpu is_nested layout is_quantized"""
# None of these returns a view or draws random numbers, and none gives other values in this layout.
_INDIFFERENT = """batch_norm group_norm relu relu_ relu6 hardtanh hardtanh_ leaky_relu leaky_relu_
elu gelu silu mish hardswish hardsigmoid sigmoid tanh prelu clamp add add_ sub sub_ mul mul_ div
div_ __add__ __radd__ __iadd__ __sub__ __rsub__ __mul__ __rmul__ __imul__ __truediv__ cat concat
mean pad max_pool2d _max_pool2d avg_pool2d adaptive_avg_pool2d interpolate conv_transpose2d"""
_ASKS, _IGNORE_LAYOUT = frozenset(_ASKING.split()), frozenset(_INDIFFERENT.split())
_DROPOUTS = ("dropout", "dropout2d")
_SMALLEST_INPUT = 1 << 14
# Computed values for each call that is seen, which takes tens of microseconds.
_NEVER_PAYS, _ALWAYS_PAYS = 5000, 120_000


class ChannelsLast:
    def __init__(self, context: Context) -> None:
        self._context, self._torch = context, context.torch
        self._kernels = Kernels(context)
        self._recipes: dict[int, Any] = {}
        self._local = threading.local()

    def handler_for(self, module: Any) -> Handler | None:
        torch, parts = self._torch, list(module.modules())
        # Attention has a fast path that any mode turns off, and compiled code is out of sight.
        closed = any(
            isinstance(part, (torch.nn.MultiheadAttention, torch.jit.ScriptModule))
            or hasattr(part, "_orig_mod")
            or vars(part).get("_compiled_call_impl")
            for part in parts
        )
        convolutions = sum(isinstance(part, torch.nn.Conv2d) for part in parts)
        if closed or convolutions < 2 or not self._kernels.available:
            return None
        return functools.partial(self._network, {})

    def _network(
        self, verdicts: dict[int, Any], plain: Any, module: Any, arguments: Any, keywords: Any
    ) -> Any:
        """`verdicts` has, for each rough size of input: True, False, or an audit in between."""
        context, torch = self._context, self._torch
        if torch.is_grad_enabled() or getattr(self._local, "inside", False):
            return plain()
        values = (*arguments, *keywords.values())
        size = next((x.numel() for x in values if context.is_plain(x) and x.dim() == 4), 0)
        verdict = verdicts.get(size.bit_length())
        # Where this one steps aside, its parts get their own chance.
        if size < _SMALLEST_INPUT or verdict is False or not context.may_change_kernels():
            return plain()
        folder = Folder(context, self._kernels, self._recipes) if FOLD in context.names else None
        run = _Pass(context, self._kernels, folder)
        self._local.inside = True
        try:
            if isinstance(verdict, race.Audit):
                return verdict.run(plain, lambda: run.make(plain)) if verdict.name else plain()
            result = run.make(plain)
            verdicts.setdefault(size.bit_length(), run.verdict())
            return result
        finally:
            self._local.inside = False


class _Pass:
    """One call of a network."""

    def __init__(self, context: Context, kernels: Kernels, folder: Folder | None) -> None:
        self._context, self._torch, self._kernels, self._folder = (
            context,
            context.torch,
            kernels,
            folder,
        )
        # The images that would have the usual layout, were it not for us.
        self._ours: dict[int, Any] = {}
        self._calls = self._convolutions = self._values = self._restored = 0

    def make(self, plain: Callable[[], Any]) -> Any:
        try:
            with self._context.function_mode(self._call):
                return plain()
        finally:
            if self._folder:
                self._folder.settle()
            alive = (reference() for reference in list(self._ours.values()))
            self._restore([image for image in alive if image is not None])

    def _call(self, function: Any, arguments: Any, keywords: Any) -> Any:
        self._calls += 1
        name = _name(function)
        if name in _ASKS:
            return function(*arguments, **keywords)
        ours = self._ours_among((*arguments, *keywords.values()))
        result = self._folder and self._folder.expected(function, arguments, keywords)
        if result is None and function is self._torch.conv2d:
            result = None if keywords else self._convolve(arguments, bool(ours))
            if result is not None:
                return result
        if result is None:
            idle = name in _DROPOUTS and keywords.get("training") is False
            if not (name in _IGNORE_LAYOUT or idle) or self._torch.is_grad_enabled():
                self._restore(ours)
                ours = []
            result = function(*arguments, **keywords)
            if self._folder:
                self._folder.observe(function, arguments, keywords, result)
        # An operator may have written to someone else's tensor, and returned that.
        if ours and all(result is not value for value in (*arguments, *keywords.values())):
            self._keep(result)
        return result

    def _convolve(self, arguments: Any, is_ours: bool) -> Any:
        context, call = self._context, self._kernels.accept(arguments)
        if call is None or self._torch.is_grad_enabled() or context.is_transforming():
            return None
        # An image in a layout of the user's own choosing is left to torch.
        if not (is_ours or call.source.is_contiguous()):
            return None
        folds = self._kernels.can_fold(call)
        result = (self._folder if self._folder and folds else self._kernels).convolve(call)
        self._convolutions += 1
        self._values += result.numel()
        self._keep(result)
        if CHANNELS_LAST in context.names:
            context.acted(CHANNELS_LAST)
        return result

    def _keep(self, image: Any) -> None:
        if type(image) is self._torch.Tensor and image.dim() == 4:
            self._ours[id(image)] = weakref.ref(image)

    def _ours_among(self, values: Any) -> list[Any]:
        found = []
        for value in values:
            if type(value) in (list, tuple):
                found += self._ours_among(value)
            elif id(value) in self._ours and self._ours[id(value)]() is value:
                found.append(value)
        return found

    def _restore(self, images: list[Any]) -> None:
        """In place, so that every holder of the image, and each view from now on, agrees."""
        torch = self._torch
        for image in images:
            if self._ours.pop(id(image), None) and not image.is_contiguous():
                self._restored += 1
                with torch.inference_mode(image.is_inference()):
                    image.data = image.detach().clone(memory_format=torch.contiguous_format)

    def verdict(self) -> bool | race.Audit:
        values = self._values / max(1, self._calls)
        if self._restored * 2 > self._convolutions or values < _NEVER_PAYS:
            return False
        return values > _ALWAYS_PAYS or race.Audit(CHANNELS_LAST)


def _name(function: Any) -> str:
    """A property arrives as the `__get__` of its descriptor. Others' functions get no name."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "")
    return (
        name if (getattr(function, "__module__", None) or "torch").split(".")[0] == "torch" else ""
    )
