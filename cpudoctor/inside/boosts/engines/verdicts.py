"""Remembers which variant has won a graph, and what its checks have shown."""

from __future__ import annotations

import array
import base64
import math
from typing import Any

import torch

from ....core.cache import Cache, digest
from ....core.plan.inference import INT8, Inference
from ..numerics import FIRST_CHECKS
from .autotune import GraphTuner
from .base import Variant
from .graph import Layer

_CACHE = Cache("engines", version=5)


def seconds_to_pay(graph_key: str, choice: Inference) -> float | None:
    """The time in torch over which the graph's winner, on whatever CPU, earns back its set-up.
    Infinity if torch has won, and None if nothing has."""
    found = _CACHE.load([graph_key, choice])
    return found and (found["pays_after"] if found["variant"] else math.inf)


class Verdict:
    def __init__(self, graph_key: str, choice: Inference, circumstances: Any) -> None:
        """The speed and the errors hold only under the same `circumstances`."""
        self._anywhere = [graph_key, choice]
        self._here = digest([self._anywhere, circumstances])
        # What the cache holds: the variant, and how far its checks had got.
        self._stored: tuple[Any, ...] | None = None
        self._has_won = False

    def recall(self, tuner: GraphTuner, variants: list[Variant], only_exact: bool) -> bool:
        """Has the tuner try only the winner, if there is one."""
        found = _CACHE.load(self._here)
        stored = (found or (not only_exact and _CACHE.load(self._anywhere)) or {}).get("variant")
        if not stored or Variant(*stored[:3]) not in variants:
            return False
        winner = Variant(*stored[:3])._replace(spared=tuple(stored[3]))
        tuner.waiting = [winner]
        layers = found and winner.precision == INT8 and _CACHE.load([self._here, "calibration"])
        # Inductor's code is generated anew, so it is checked anew.
        if found and tuner.graph.program and (layers or winner.precision != INT8):
            tuner.graph.layers = {at: _layer(*rest) for at, *rest in layers} if layers else None
            candidate = tuner.recalled = tuner.new_candidate(winner)
            candidate.speedup = found["speedup"]
            candidate.errors.restore(found["errors"])
            self._stored = _progress(winner, candidate.errors)
        return True

    def update(self, tuner: GraphTuner) -> bool:
        """Stores what has changed. True when this process first has a winner, or another one."""
        best, before = tuner.best, self._stored
        if not (best and tuner.is_settled):
            is_overturned = (
                before and not tuner.recalled and (not best or best.variant != before[0])
            )
            if is_overturned or (tuner.is_settled and not best):
                self._stored = None
                _CACHE.store(self._here, None)
                _CACHE.store(self._anywhere, {"variant": None} if tuner.is_settled else None)
            return False
        self._stored = _progress(best.variant, best.errors)
        is_new = not before or before[0] != best.variant
        saves = 1 - 1 / (best.speedup or math.inf)
        if is_new:
            self._store_cost(best.variant, best.seconds / saves, is_warm=False)
        elif tuner.is_from_store and not self._has_won:
            self._store_cost(best.variant, tuner.seconds / saves, is_warm=True)
        if is_new and best.variant.precision == INT8:
            layers = (tuner.graph.layers or {}).items()
            _CACHE.store([self._here, "calibration"], [[at, *_row(one)] for at, one in layers])
        if self._stored != before:
            state = {"speedup": best.speedup, "errors": best.errors.state()}
            _CACHE.store(self._here, {"variant": best.variant, **state})
        is_first, self._has_won = not self._has_won, True
        return is_new or is_first

    def _store_cost(self, variant: Variant, pays_after: float, is_warm: bool) -> None:
        """Only a warm start shows what loading the graph and importing the engine add. The best of
        them counts, or one slow start would keep the engine out for good."""
        known = (is_warm and _CACHE.load(self._anywhere)) or {}
        if not known.get("is_warm") or pays_after < known["pays_after"]:
            cost = {"pays_after": pays_after, "is_warm": is_warm}
            _CACHE.store(self._anywhere, {"variant": variant, **cost})


def _progress(variant: Variant, errors: Any) -> tuple[Any, ...]:
    """It changes with each check at first, and then ever more seldom."""
    calls = errors.calls
    checks = calls if calls <= len(FIRST_CHECKS) + 1 else -calls.bit_length()
    return variant, calls if errors.is_on_probation else checks, errors.is_on_probation


def _row(layer: Layer) -> list[Any]:
    return [base64.b64encode(array.array("f", layer.smoothing.tolist())).decode(), *layer[1:]]


def _layer(smoothing: str, *rest: Any) -> Layer:
    values = bytearray(base64.b64decode(smoothing))
    return Layer(torch.frombuffer(values, dtype=torch.float32), *rest)
