"""Adds an embedding's gradient straight into that of the output layer which shares its weight.

Stock torch fills a table of zeros for the few rows that were used, and then adds whole tables.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, Callable

from ....core.plan.boosts import TIED
from ..base import Context, Handler

_SMALLEST_TABLE = 1 << 17


class TiedEmbedding:
    def __init__(self, context: Context) -> None:
        self._context, self._torch = context, context.torch
        self._mode = context.function_mode(self._function)
        # The backward pass in which a linear layer last made a gradient, and for which weight.
        # That gradient is a new tensor, so nobody else can see a write to it.
        self._fresh: tuple[int, int] | None = None
        self._lookup = self._make_lookup()

    def handlers(self, model: Any) -> dict[int, Handler]:
        nn = self._torch.nn
        layers = [m for m in model.modules() if isinstance(m, (nn.Embedding, nn.Linear))]
        weights = [layer._parameters.get("weight") for layer in layers]
        kinds = {(id(w), isinstance(layer, nn.Linear)) for layer, w in zip(layers, weights)}
        uses = Counter(weight for weight, _ in kinds)
        return {
            id(layer): self._layer
            for layer, weight in zip(layers, weights)
            if uses[id(weight)] == 2 and weight is not None and weight.numel() >= _SMALLEST_TABLE
        }

    def _layer(self, plain: Callable[[], Any], *_: Any) -> Any:
        if not self._context.may_change_kernels():
            return plain()
        with self._mode:
            return plain()

    def _function(self, function: Any, arguments: Any, keywords: Any) -> Any:
        torch, functional = self._torch, self._torch.nn.functional
        weight: Any = arguments[1] if len(arguments) > 1 else None
        fits = self._context.is_plain(weight) and weight.is_leaf and weight.requires_grad
        if not (fits and torch.is_grad_enabled() and type(arguments[0]) is torch.Tensor):
            return function(*arguments, **keywords)
        if function is functional.embedding and len(arguments) == 2:
            padding = keywords.get("padding_idx")
            special = any(keywords.get(key) for key in ("max_norm", "scale_grad_by_freq", "sparse"))
            if not special and (padding is None or 0 <= padding < len(weight)):
                return self._lookup(weight, arguments[0], -1 if padding is None else padding)
        result = function(*arguments, **keywords)
        if function is functional.linear:
            self._watch(result.grad_fn, id(weight))
        return result

    def _watch(self, node: Any, weight: int) -> None:
        def note(gradients: Any) -> None:
            if gradients[0] is not None:
                self._fresh = (self._torch._C._current_graph_task_id(), weight)

        node.register_prehook(note)

    def _make_lookup(self) -> Any:
        torch, backward = self._torch, self._backward

        class Lookup(torch.autograd.Function):  # type: ignore[misc,name-defined]
            @staticmethod
            def forward(state: Any, weight: Any, indices: Any, padding: int) -> Any:
                state.save_for_backward(indices)
                state.weight, state.padding = weight, padding
                # Not a view, or it could not be changed in place.
                return torch.embedding(weight, indices, padding).detach()

            @staticmethod
            def backward(state: Any, gradient: Any) -> Any:
                return backward(state, gradient), None, None

        return Lookup.apply

    def _backward(self, state: Any, gradient: Any) -> Any:
        torch, weight, (indices,) = self._torch, state.weight, state.saved_tensors
        accumulator, task = state.next_functions[0][0], torch._C._current_graph_task_id()
        if not (self._fresh == (task, id(weight)) and self._accumulates(weight, accumulator)):
            dense = torch.ops.aten.embedding_dense_backward
            return dense(gradient, indices, len(weight), state.padding, False)
        used = indices != state.padding
        handles: list[Any] = []
        add = functools.partial(self._add, task, indices[used], gradient[used], handles)
        handles.append(accumulator.register_prehook(add))
        return None

    def _accumulates(self, weight: Any, accumulator: Any) -> bool:
        """Not for autograd.grad, a second derivative or a hook: they all take it earlier."""
        torch = self._torch
        if weight._backward_hooks or torch.is_grad_enabled():
            return False
        try:
            return bool(torch._C._will_engine_execute_node(accumulator))
        except (RuntimeError, AttributeError):
            return False

    def _add(self, task: int, rows: Any, values: Any, handles: list[Any], gradients: Any) -> None:
        handles.pop().remove()
        # A pass that failed on the way leaves its hook to the next.
        if task == self._torch._C._current_graph_task_id():
            gradients[0].index_add_(0, rows, values)
            self._context.acted(TIED)
