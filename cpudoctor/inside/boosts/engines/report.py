"""What became of one model, for `run` to tell: its graphs, and the parts that stayed in torch."""

from __future__ import annotations

import atexit
from typing import Any

from ....core.machine.usage import highest_resident_memory
from ....core.plan.inference import Inference
from ..outcomes import Outcomes
from .autotune import GraphTuner

_MAX_ROWS = 24
# A job that is killed has no last word, so the time is told whenever it has grown by so much.
_NEWS, _MIN_SECONDS = 1.2, 1.0


class ModelReport:
    def __init__(self, outcomes: Outcomes, boost: str, model: str, choice: Inference) -> None:
        self._outcomes, self._boost, self._model = outcomes, boost, model
        self._options = choice.options
        self._number = outcomes.new_model()
        self._graphs: dict[object, dict[str, Any]] = {}
        self._asides: dict[str, list[str]] = {}
        self._seconds = 0.0
        # What the calls took, less what they would have in torch; and all of their time.
        self._lost = self._counted = self._tell_at = 0.0
        self._peak_before: int | None = None
        self._competing: dict[object, float] = {}

    def note(self, part: str, tuner: GraphTuner) -> None:
        """`part` is the path of a module within the model, and empty for the whole."""
        best = tuner.best
        if tuner.token in self._competing:
            self._lost += tuner.seconds - self._competing[tuner.token]
            self._competing[tuner.token] = tuner.seconds
        row: dict[str, Any] = {
            "part": part,
            "settled": tuner.is_settled,
            "setup_seconds": round(tuner.seconds, 1),
            "notes": list(tuner.notes),
            "from_store": tuner.is_from_store,
            "not_stored": tuner.not_stored,
        }
        if best:
            errors, variant = best.errors, best.variant
            row.update(
                engine=variant.engine,
                precision=variant.precision,
                layers_in_float32=len(variant.spared),
                speedup=best.speedup and round(best.speedup, 2),
                error=float(f"{errors.error:.1e}"),
                agreement=errors.agreement and round(errors.agreement, 2),
            )
            if best.speedup:
                self._outcomes.act(self._boost)
        self._graphs[tuner.token] = row
        self._tell()

    def aside(self, part: str, reason: str) -> None:
        parts = self._asides.setdefault(reason, [])
        if part not in parts:
            parts.append(part)
            self._tell()

    def spent(self, seconds: float) -> None:
        """Counts the time of a capture that failed."""
        self._seconds += seconds

    def count(self, seconds: float, in_torch: float) -> None:
        """Counts seconds of a call that would have taken `in_torch` without an engine."""
        self._lost, self._counted = self._lost + seconds - in_torch, self._counted + seconds
        if self._counted > self._tell_at:
            self._tell_at = _NEWS * self._counted + _MIN_SECONDS
            self.finish()

    def competes(self, tuner: GraphTuner) -> None:
        """What it prepares in the background from now on takes the CPUs from a script."""
        self._competing[tuner.token] = tuner.seconds

    def begin_set_up(self) -> None:
        if not (self._graphs or self._asides):
            self._peak_before = highest_resident_memory()
            atexit.unregister(self.finish)
            atexit.register(self.finish)

    def finish(self) -> None:
        if self._graphs or self._asides:
            self._tell()

    def _tell(self) -> None:
        asides = [
            {"reason": reason, "parts": parts[:]} for reason, parts in list(self._asides.items())
        ]
        self._outcomes.tell_of_model(
            self._number,
            {
                "model": self._model,
                "options": self._options,
                "graphs": list(self._graphs.values())[: 10 * _MAX_ROWS],
                "asides": asides[:_MAX_ROWS],
                "wasted_seconds": round(self._seconds, 1),
                "gained_seconds": round(-self._lost, 2),
                "peak_before": self._peak_before,
            },
        )
