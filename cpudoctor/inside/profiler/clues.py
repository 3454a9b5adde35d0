"""What the findings need beside the operators: lines to change, and faults in the weights."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterable

from ..boosts.kernels.fused_optimizer import could_fuse
from ..stack import users_line
from ..tap.calls import tap
from ..tap.torch_compat import private
from . import weights

_MOST_OF_A_KIND = 32


class Clues:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.facts: dict[str, Any] = {"models": {}, "optimizers": {}, "weights": {}}
        self._loaders: dict[int, str | None] = {}
        self._graphs_before = private.graphs_compiled()

    def watch(self) -> list[Callable[[], None]]:
        """The result undoes it."""
        torch, intercept = self._torch, tap(self._torch).intercept
        return [
            intercept(torch.autocast, "__enter__", self._autocast),
            intercept(torch, "compile", self._compile),
            intercept(torch.utils.data.DataLoader, "__init__", self._loader_made),
        ]

    def results(self) -> dict[str, Any]:
        return {**self.facts, "compiled": private.graphs_compiled() > self._graphs_before}

    def model(self, model: Any) -> None:
        _note(self.facts["models"], type(model).__name__, users_line())
        for module in model.modules():
            if private.is_compiled(module):
                self._graphs_before = 0  # its graphs may be older than the profile

    def optimizer(self, optimizer: Any, is_stepping: bool) -> None:
        name = type(optimizer).__name__
        if name not in self.facts["optimizers"]:
            _note(self.facts["optimizers"], name, {"at": users_line()})
        known = self.facts["optimizers"].get(name)
        # Only with gradients is it known whether they are sparse.
        if is_stepping and known is not None and "fusable" not in known:
            with contextlib.suppress(Exception):
                known["fusable"] = could_fuse(self._torch, optimizer)

    def batches(self, iterator: Any) -> None:
        dataset, workers = private.loader_dataset(iterator), private.loader_workers(iterator)
        if dataset is not None:
            made = self._loaders.get(id(dataset))
            self.facts["data"] = {"at": made or users_line(), "workers": workers or 0}

    def loading(self, operators: Iterable[dict[str, Any]]) -> None:
        """Finds the line that cast the model to half precision."""
        for facts in operators:
            results = facts.get("results", ())
            if any(isinstance(r, dict) and r["dtype"].endswith("float16") for r in results):
                self.facts.setdefault("half_at", facts["at"])

    def weights(self, name: str, module: Any) -> None:
        with contextlib.suppress(Exception):
            found = weights.faults(self._torch, module)
            if found:
                self.facts["weights"][name] = found

    def _autocast(self, enter: Any, context: Any) -> Any:
        on = private.autocast_enabled(context) and getattr(context, "device", "") == "cpu"
        if on and "autocast_at" not in self.facts:
            self.facts["autocast_at"] = users_line()
        return enter(context)

    def _compile(self, make: Any, /, *arguments: Any, **keywords: Any) -> Any:
        mode = private.dispatch_mode
        self.facts["compile_may_be_off"] = not hasattr(mode, "ignore_compile_internals")
        return make(*arguments, **keywords)

    def _loader_made(self, make: Any, loader: Any, /, *arguments: Any, **keywords: Any) -> None:
        make(loader, *arguments, **keywords)
        with contextlib.suppress(AttributeError):
            _note(self._loaders, id(loader.dataset), users_line())


def _note(notes: dict[Any, Any], key: Any, value: Any) -> None:
    if len(notes) < _MOST_OF_A_KIND:
        notes.setdefault(key, value)
