"""The kernel's two notations for a set of CPUs."""

from __future__ import annotations

import re
from typing import Iterable

MAX_CPUS = 1 << 16


def parse_list(text: str) -> frozenset[int]:
    """`0-3,8`. Raises ValueError on anything else."""
    cpus: set[int] = set()
    for part in filter(None, text.strip(" \n\0").split(",")):
        match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MAX_CPUS:
            raise ValueError(f"not a CPU list: {part!r}")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(cpus)


def parse_mask(text: str) -> frozenset[int]:
    """`00000000,0000010f`. Raises ValueError on anything else."""
    digits = text.strip().replace(",", "")
    if not re.fullmatch(r"[0-9a-fA-F]+", digits) or len(digits) * 4 > MAX_CPUS:
        raise ValueError("not a CPU mask")
    return bits(int(digits, 16))


def bits(mask: int, first: int = 0) -> frozenset[int]:
    return frozenset(first + bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def format_list(cpus: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for cpu in sorted(set(cpus)):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
