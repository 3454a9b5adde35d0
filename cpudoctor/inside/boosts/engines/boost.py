"""The boost that hands whole models to an engine."""

from __future__ import annotations

import torch

from ...tap.calls import tap
from ...tap.torch_compat import private
from ..base import Boost, Handler
from ..context import Context
from .background import BackgroundCompiler
from .model import Model, has_weights, seconds_before_capture
from .report import ModelReport


class Engines(Boost):
    # The rest imports the compiler, which a short script must not pay for.
    needs = ("storage_address", "is_dynamo_compiling")

    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context, name)
        self._background = BackgroundCompiler(context)

    def model(self, module: torch.nn.Module) -> Handler | None:
        settings = self._context.settings(module)
        if not settings.inference.engine or not has_weights(module) or private.is_compiled(module):
            return None
        root = tap().root(module)
        path = next((name for name, part in root.named_modules() if part is module), "")
        label = type(root).__name__ + (path and f".{path}")
        report = ModelReport(self._context.outcomes, self.name, label, settings.inference)
        wait = 0 if settings.at_once else seconds_before_capture(module)
        return Model(self._context, self._background, settings.inference, wait, report, "")
