"""Sorts a model's calls into kinds, each of which one dynamic graph is likely to suit."""

from __future__ import annotations

from collections import UserDict
from typing import Any

import torch


class Kind:
    """Such as prompts, or single tokens."""

    def __init__(self, key: Any, since: float) -> None:
        self.key = key
        # In torch, since the latest capture; and in earlier runs of the command.
        self.seconds = self.earlier = 0.0
        # What all calls of this run would have taken in torch, and those of the command's last run.
        self.total = 0.0
        self.usual: float | None = None
        # The model's time in all its calls, when that count began.
        self.since = since
        self.sizes: Any = None
        self.misses = 0
        self.varies = self.is_closed = False
        # Whether its graph can be captured only while the call waits.
        self.must_wait = False
        # Why the latest capture failed. It counts once torch has shown that the call was valid.
        self.failure: Exception | None = None
        # The stored graphs that have not been loaded. None until they have been looked up.
        self.stored: list[Any] | None = None


def describe(module: torch.nn.Module, arguments: Any, keywords: Any) -> tuple[Any, Any]:
    """The kind of a call, and its tensors' sizes but the batch. Dynamo keeps a size of 1 apart."""
    key: list[Any] = [module.training, *keywords]
    sizes = []
    for argument in (*arguments, *keywords.values()):
        parts = argument.values() if isinstance(argument, (dict, UserDict)) else (argument,)
        for value in parts:
            if type(value) is torch.Tensor and not value.is_nested:
                sizes.append((value.shape[1:], value.is_floating_point()))
                key += (value.dtype, *(size > 1 for size in value.shape))
            else:
                key.append(value if type(value) is bool else type(value))
    return tuple(key), sizes
