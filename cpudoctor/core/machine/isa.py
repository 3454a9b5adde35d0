"""Instruction sets, from the flags that an operating system or torch reports."""

from __future__ import annotations

import re
from typing import Iterable, Mapping

# Each feature needs all the flags of one alternative. Flags are compared without underscores,
# since Linux, py-cpuinfo and torch each place them differently.
_X86 = {
    "avx": ["avx"],
    "avx2": ["avx2"],
    "avx512f": ["avx512f"],
    # What ATen's and oneDNN's AVX-512 kernels need; Xeon Phi has only the foundation.
    "avx512": ["avx512f avx512bw avx512dq avx512vl"],
    "vnni": ["avx512vnni", "avxvnni"],
    "bf16": ["avx512bf16", "amxbf16"],
    "fp16": ["avx512fp16", "amxfp16"],
    "amx": ["amxtile"],
    "amx_fp16": ["amxfp16"],
}
_ARM = {
    "neon": ["asimd", "neon"],
    "sve": ["sve"],
    "i8mm": ["i8mm"],
    "bf16": ["bf16", "svebf16"],
    "fp16": ["asimdhp", "fp16arith"],
}
FEATURES = tuple({**_X86, **_ARM})
_RISCV = {"bf16": ["zvfbfwma"], "fp16": ["zvfh"]}
_TABLES = {"x86_64": _X86, "x86": _X86, "aarch64": _ARM, "arm": _ARM, "riscv64": _RISCV}
_ARCH_NAMES = {"amd64": "x86_64", "arm64": "aarch64", "i386": "x86", "i686": "x86"}

LABELS = {
    **{feature: feature.upper() for feature in FEATURES},
    "avx512f": "AVX-512F",
    "avx512": "AVX-512",
    "amx_fp16": "AMX-FP16",
    "bf16": "bf16",
    "fp16": "fp16",
}


def normal_arch(name: str | None) -> str | None:
    if not name:
        return None
    return "arm" if re.match(r"armv\d", name) else _ARCH_NAMES.get(name.lower(), name.lower())


def from_flags(arch: str | None, flags: Iterable[str] | None) -> dict[str, bool | None]:
    """Every feature: True, False, or None where neither the flags nor the architecture tell."""
    isa: dict[str, bool | None] = dict.fromkeys(FEATURES)
    if arch is None:
        return isa
    table = _TABLES.get(arch, {})
    have = {flag.lower().replace("_", "") for flag in flags or ()}
    for feature in FEATURES:
        if feature in table:
            if have:
                isa[feature] = any(have.issuperset(way.split()) for way in table[feature])
        elif feature not in ("bf16", "fp16"):  # other architectures have their own forms of these
            isa[feature] = False
    return isa


def labels(isa: Mapping[str, bool | None]) -> list[str]:
    """What the CPU has, without the features that another one implies."""
    implied = {"avx": isa.get("avx2"), "avx512f": isa.get("avx512")}
    return [LABELS[name] for name in FEATURES if isa.get(name) and not implied.get(name)]


def aten_level(isa: Mapping[str, bool | None]) -> str | None:
    """The best value of ATEN_CPU_CAPABILITY that an x86 CPU can run."""
    if isa.get("avx512"):
        return "avx512"
    if isa.get("avx2"):
        return "avx2"
    return None if isa.get("avx2") is None else "default"
