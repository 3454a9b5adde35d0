"""Sends `linear` and `addmm` layers through oneDNN, for the shapes where that wins here."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ....core.plan.boosts import LINEAR, PREPACKED
from .. import race
from ..base import Context, Handler
from ..weights.prepacked import Packer

# oneDNN takes tens of microseconds to start.
_SMALLEST_WEIGHT = 1 << 16
_MOST_SHAPES = 10_000


class Linear:
    def __init__(self, context: Context) -> None:
        self._context, self._torch = context, context.torch
        self._onednn = context.operator("mkldnn", "_linear_pointwise")
        self._packer = Packer(context) if PREPACKED in context.names else None
        self._winners: dict[Any, race.Audit] = {}
        self._mode = context.function_mode(self._function)
        self._swaps = 0

    def handler_for(self, module: Any) -> Handler | None:
        """For any layer that has a matrix, whatever its class: it shows what it does when run."""
        weight = module._parameters.get("weight")
        nn = self._torch.nn
        if (
            weight is None
            or not self._onednn
            or isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        ):
            return None
        if isinstance(module, self._torch.jit.ScriptModule) or not self._context.is_plain(weight):
            return None
        large = weight.dim() == 2 and weight.numel() >= _SMALLEST_WEIGHT
        return functools.partial(self._layer, set()) if large else None

    def _layer(
        self, lost: set[int], plain: Callable[[], Any], module: Any, arguments: Any, _: Any
    ) -> Any:
        torch = self._torch
        if torch.is_grad_enabled() or not arguments or type(arguments[0]) is not torch.Tensor:
            return plain()
        size = arguments[0].numel().bit_length()
        if size in lost or not self._context.may_change_kernels():
            return plain()
        swaps = self._swaps
        with self._mode:
            result = plain()
        if swaps == self._swaps:
            lost.add(size)
        return result

    def _function(self, function: Any, arguments: Any, keywords: Any) -> Any:
        torch = self._torch
        usual = functools.partial(function, *arguments, **keywords)
        if keywords or torch.is_grad_enabled():
            return usual()
        if function is torch.nn.functional.linear:
            source, stored = arguments[:2]
            bias = arguments[2] if len(arguments) > 2 else None
        elif function is torch.addmm and len(arguments) == 3:
            bias, source, stored = arguments
        else:
            return usual()
        operands = (source, stored) if bias is None else (source, stored, bias)
        if not all(map(self._context.is_plain, operands)) or stored.dim() != 2:
            return usual()
        weight = stored.t() if function is torch.addmm else stored
        outputs, inputs = weight.shape
        fits = source.dim() >= 2 and source.shape[-1] == inputs and source.numel()
        if bias is not None:
            fits = fits and bias.shape == (outputs,) and bias.is_contiguous()
        # A weight that is computed on the way is no weight to keep.
        if not (fits and type(stored) is torch.nn.Parameter and stored.is_contiguous()):
            return usual()
        if function is torch.addmm and source.dim() != 2:
            return usual()
        return self._fastest(usual, source, stored, weight, bias)

    def _fastest(
        self, usual: Callable[[], Any], source: Any, stored: Any, weight: Any, bias: Any
    ) -> Any:
        rows = source.numel() // weight.shape[1]
        kernels: dict[str, Callable[[], Any]] = {}
        if LINEAR in self._context.names:
            kernels[LINEAR] = lambda: self._onednn(source, weight, bias, "none", [], "")
        if self._packer:
            kernels[PREPACKED] = functools.partial(
                self._packer.linear, source, stored, weight, bias
            )
        shape = (rows.bit_length(), weight.shape, weight.stride(), self._torch.get_num_threads())
        if shape not in self._winners and len(self._winners) < _MOST_SHAPES:
            kept = self._packer and self._packer.holds(stored)
            self._winners[shape] = race.Audit(race.winner(usual, kernels))
            if self._packer and not kept and self._winners[shape].name != PREPACKED:
                self._packer.drop(stored)
        audit = self._winners.get(shape)
        if not (audit and audit.name):
            return usual()
        name = audit.name
        try:
            if self._packer and name == PREPACKED and not self._packer.holds(stored):
                result = kernels[name]()  # packing is no part of the audit
            else:
                result = audit.run(usual, kernels[name])
        except Exception:  # such as no memory for one more packed weight
            return usual()
        self._swaps += 1
        self._context.acted(name)
        return result
