"""What the user has allowed for a model's calls: an engine, a precision and an error."""

from __future__ import annotations

from typing import NamedTuple

from .engines import ENGINES

AUTO = "auto"
FLOAT32, BF16, INT8 = PRECISIONS = ("float32", "bf16", "int8")
# The relative L2 error of a model's result.
TOLERANCES = {BF16: 0.03, INT8: 0.06}


class Inference(NamedTuple):
    """What the user has asked for. None leaves the choice to cpudoctor."""

    engine: str | None = None
    precision: str | None = None
    tolerance: float | None = None

    def over(self, other: Inference) -> Inference:
        return Inference._make(
            theirs if ours is None else ours for ours, theirs in zip(self, other)
        )

    @property
    def options(self) -> str:
        """As on the command line."""
        return " ".join(f"--{name} {value}" for name, value in zip(self._fields, self) if value)

    def problem(self, prefix: str = "") -> str | None:
        """`prefix` goes before the name of a setting."""
        for name, choices in (("engine", (AUTO, *ENGINES)), ("precision", PRECISIONS)):
            if getattr(self, name) not in (None, *choices):
                return f"{prefix}{name} must be one of {', '.join(choices)}"
        if self.tolerance is not None and not 0 < self.tolerance <= 1:
            return f"{prefix}tolerance must be above 0 and at most 1"
        if self.precision == INT8 and not self.engine:
            return f"int8 needs an engine: set {prefix}engine to auto"
        if self.tolerance is not None and not (self.engine or self.precision == BF16):
            return f"{prefix}tolerance needs an engine, or bf16 as the {prefix}precision"
        return None
