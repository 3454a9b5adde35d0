"""Numbers and values as they appear in a sentence."""

from __future__ import annotations

import json
import re

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def count(number: float, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{number if isinstance(number, int) else format(number, 'g')} " + (
        noun if number == 1 else plural
    )


def size(amount: float) -> str:
    step = min(4, max(0, int(amount).bit_length() - 1) // 10)
    return f"{amount / 1024**step:.1f}".replace(".0", "") + " " + _UNITS[step]


def shown(value: str) -> str:
    """A variable's value, with stray spaces and control characters made visible."""
    if len(value) > 200:
        value = value[:200] + "..."
    return value if re.fullmatch(r"[\w.,:=/+$\\-]+", value, re.ASCII) else json.dumps(value)


def duration(seconds: float) -> str:
    if seconds >= 99.95:
        return f"{seconds:.0f} s"
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"
