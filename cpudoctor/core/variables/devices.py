"""CUDA_VISIBLE_DEVICES as another vendor's device list."""

from __future__ import annotations

import re
from typing import Mapping

from ..words import shown
from .vendors import Adapter


def translate(adapter: Adapter, own: Mapping[str, str]) -> tuple[str | None, str | None]:
    """The value for the vendor's variable and a warning; no value if the user has set one."""
    explicit = next((name for name in adapter.devices if name in own), None)
    source = explicit or "CUDA_VISIBLE_DEVICES"
    if source not in own:
        return None, None
    value = own[source] if explicit else re.sub(r"\s", "", own[source])
    problem = None
    if not re.fullmatch(r"|[0-9]{1,6}(,[0-9]{1,6})*", value):
        # A vendor's own variable may have forms of its own, such as ranges.
        problem = "device numbers" if adapter.ascending or not explicit else None
    elif value and adapter.ascending:
        numbers = [int(number) for number in value.split(",")]
        problem = "strictly ascending numbers" if numbers != sorted(set(numbers)) else None
    warning = problem and f"{source}={shown(own[source])}: {adapter.module} takes only {problem}"
    return None if explicit else value, warning
