"""Runs a batch norm, and a ReLU after it, inside the convolution before them.

The first pass notes which calls follow each convolution. Later ones do all of it at once, from
the live weights, and hand the result through those calls. The tensors on the way then hold the
wrong values, so if anything else comes next, or one of them is kept, it is computed after all.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from ....core.plan.boosts import FOLD
from ..base import Context
from .convolution import Convolution, Kernels

_AFTER_CONVOLUTION, _AFTER_NORM = range(2)


@dataclass
class Recipe:
    # Keeps the entry for as long as the weight lives.
    watch: Any
    # References to the mean, variance, weight and bias; empty while unknown.
    norm: tuple[Any, ...] = ()
    epsilon: float = 0
    relu: bool = False
    failed: bool = False


class Folder:
    """Follows one pass. `recipes` last from pass to pass, by the id of a convolution's weight."""

    def __init__(self, context: Context, kernels: Kernels, recipes: dict[int, Recipe]) -> None:
        self._context, self._torch, self._kernels, self._recipes = (
            context,
            context.torch,
            kernels,
            recipes,
        )
        self._call: Convolution | None = None
        self._recipe = Recipe(None)
        self._norm: tuple[Any, ...] = ()
        self._stage = _AFTER_CONVOLUTION
        self._latest: Any = None
        # References to the tensors with wrong values, and the stage that each should show.
        self._wrong: list[tuple[Any, int]] = []

    def convolve(self, call: Convolution) -> Any:
        key, recipes = id(call.weight), self._recipes
        if key not in recipes:
            recipes[key] = Recipe(weakref.ref(call.weight, lambda _: recipes.pop(key, None)))
        recipe = self._recipe = recipes[key]
        tensors = [ref and ref() for ref in recipe.norm]
        self._norm = (*tensors, recipe.epsilon) if tensors and not recipe.failed else ()
        try:
            result = self._kernels.convolve(call, self._norm, bool(self._norm) and recipe.relu)
        except (RuntimeError, TypeError):  # the norm has been replaced, or changed its type
            self._norm = ()
            result = self._kernels.convolve(call)
        self._call, self._stage, self._latest = call, _AFTER_CONVOLUTION, weakref.ref(result)
        self._wrong = [(self._latest, _AFTER_CONVOLUTION)] if self._norm else []
        return result

    def expected(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """The result of a call whose work is done already. Before any other, all is put right."""
        if not self._norm:
            return None
        result, follows = None, arguments and arguments[0] is self._latest()
        if follows and self._stage == _AFTER_CONVOLUTION:
            norm = self._as_norm(function, arguments, keywords)
            same = norm and all(a is b for a, b in zip(norm[:4], self._norm))
            if same and norm[4] == self._norm[4]:
                result = arguments[0].detach()
                if self._recipe.relu:
                    self._wrong.append((weakref.ref(result), _AFTER_NORM))
                self._context.acted(FOLD)
        elif follows and self._stage == _AFTER_NORM and self._recipe.relu:
            in_place = self._as_relu(function, arguments, keywords)
            if in_place:
                self._wrong.pop()
            if in_place is not None:
                result = arguments[0] if in_place else arguments[0].detach()
        if result is None:
            self.settle()
        else:
            self._stage, self._latest = self._stage + 1, weakref.ref(result)
        return result

    def observe(self, function: Any, arguments: Any, keywords: Any, result: Any) -> None:
        """Learns from a call that ran as usual."""
        follows, recipe = self._call and arguments and arguments[0] is self._latest(), self._recipe
        if follows and self._stage == _AFTER_CONVOLUTION:
            norm = self._as_norm(function, arguments, keywords)
            if norm and all(t is None or self._context.is_plain(t) for t in norm[:4]):
                recipe.norm = tuple(None if t is None else weakref.ref(t) for t in norm[:4])
                recipe.epsilon, recipe.relu = norm[4], False
                self._stage, self._latest = _AFTER_NORM, weakref.ref(result)
                return
        elif follows and self._as_relu(function, arguments, keywords) is not None:
            recipe.relu = True
        self._call = None

    def settle(self) -> None:
        torch, call, recipe = self._torch, self._call, self._recipe
        for ref, stage in self._wrong:
            tensor = ref()
            if tensor is not None and call:
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.data = self._kernels.convolve(call, self._norm if stage else ())
                recipe.failed = recipe.failed or not (stage and recipe.relu)
                recipe.relu = False
        self._call, self._norm, self._wrong = None, (), []

    def _as_norm(self, function: Any, arguments: Any, keywords: Any) -> tuple[Any, ...]:
        """The operands of a batch norm with fixed statistics."""
        torch = self._torch
        if function is not torch.nn.functional.batch_norm or torch.is_grad_enabled():
            return ()
        names = (
            "input",
            "running_mean",
            "running_var",
            "weight",
            "bias",
            "training",
            "momentum",
            "eps",
        )
        given = {**dict(zip(names, arguments)), **keywords}
        tensors = [given.get(name) for name in names[1:5]]
        if given.get("training") or tensors[0] is None or tensors[1] is None:
            return ()
        return (*tensors, given.get("eps", 1e-5))

    def _as_relu(self, function: Any, arguments: Any, keywords: Any) -> bool | None:
        """Whether a ReLU works in place; None for any other call."""
        torch = self._torch
        if function is torch.nn.functional.relu:
            return bool(keywords.get("inplace") or any(arguments[1:]))
        if keywords or function not in (
            torch.relu,
            torch.relu_,
            torch.Tensor.relu,
            torch.Tensor.relu_,
        ):
            return None
        return bool(function.__name__ == "relu_")
