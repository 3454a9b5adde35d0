"""Rules about variables that choose instructions or precision."""

from __future__ import annotations

import re
from typing import Iterator

from ..machine.isa import LABELS
from .setting import Complaint, Setting
from .table import ONEDNN_PREFIXES

# For each variable, patterns of its values in rising order, each with the features that
# such a cap hides.
_BELOW_AVX2 = ("amx", "avx512", "avx2")
_MKL = (
    (r"(branch=)?(compatible|s+e[\d_]+|avx)(,.*)?", _BELOW_AVX2),
    (r"(branch=)?avx2.*", ("amx", "avx512")),
    (r"(branch=)?avx512(_e1)?(,.*)?", ("amx", "bf16")),
    (r"avx512_e[23]", ("amx",)),
)
_ONEDNN = (
    (r"sse41|avx", _BELOW_AVX2),
    (r"avx2", ("amx", "avx512", "vnni")),
    (r"avx2_vnni.*", ("amx", "avx512")),
    (r"avx512_core", ("amx", "bf16", "vnni")),
    (r"avx512_core_vnni", ("amx", "bf16")),
    (r"avx512_core_(bf16|fp16)|avx10_1_512", ("amx",)),
    (r"asimd", ("sve",)),
)
_CAPS = {
    "ATEN_CPU_CAPABILITY": (
        "torch's own kernels",
        ((r"default", ("avx512", "avx2", "sve")), (r"avx2", ("avx512",))),
    ),
    "MKL_ENABLE_INSTRUCTIONS": ("MKL", _MKL),
    "MKL_CBWR": ("MKL", _MKL),
    **{prefix + "MAX_CPU_ISA": ("oneDNN", _ONEDNN) for prefix in ONEDNN_PREFIXES},
    "OPENBLAS_CORETYPE": (
        "OpenBLAS",
        ((r"katmai|prescott|core2|penryn|atom|nehalem|barcelona|sandybridge", ("avx2",)),),
    ),
}


def overstated(setting: Setting) -> Iterator[Complaint]:
    if setting.machine.arch != "x86_64":
        return
    claims = (
        ("ATEN_CPU_CAPABILITY", "avx2", "avx2"),
        ("ATEN_CPU_CAPABILITY", "avx512", "avx512"),
        ("OPENBLAS_CORETYPE", "haswell|zen", "avx2"),
        ("OPENBLAS_CORETYPE", "skylakex|cooperlake|sapphirerapids", "avx512"),
    )
    for name, pattern, feature in claims:
        if re.fullmatch(pattern, setting.word(name)) and setting.machine.isa.get(feature) is False:
            yield Complaint(
                "cpu.isa-overstated",
                "fail",
                f"{setting.show(name)}, but this CPU has no {LABELS[feature]}",
                "the value is not checked: the first such kernel dies of an illegal instruction",
                {name: None},
                f"this CPU has no {LABELS[feature]}",
            )


def capped(setting: Setting) -> Iterator[Complaint]:
    for name, (library, levels) in _CAPS.items():
        hidden = next((lost for cap, lost in levels if re.fullmatch(cap, setting.word(name))), ())
        lost = [LABELS[feature] for feature in hidden if setting.machine.isa.get(feature)]
        if lost and not (library == "MKL" and setting.machine.arch != "x86_64"):
            yield Complaint(
                "cpu.isa-capped",
                "warn",
                f"{setting.show(name)} keeps {library} from using {', '.join(lost)}",
                "this CPU has those instructions; keep the cap only for results that must match "
                "another machine's bit for bit",
                {name: None},
                f"it kept {library} from using {lost[0]}",
            )


def half_precision(setting: Setting) -> Iterator[Complaint]:
    isa = setting.machine.isa
    name = "ACCELERATE_MIXED_PRECISION"
    if setting.word(name) == "bf16" and isa.get("bf16") is False and not setting.runtime.gpu:
        yield Complaint(
            "cpu.half-precision",
            "warn",
            f"{setting.show(name)}, but this CPU has no bf16 instructions",
            "emulated bfloat16 is several times slower than float32",
            {name: "no"},
            "this CPU emulates bfloat16, which is slower than float32",
        )
    for prefix in ONEDNN_PREFIXES:
        name = prefix + "DEFAULT_FPMATH_MODE"
        feature = {"bf16": "bf16", "f16": "fp16"}.get(setting.word(name))
        if feature and isa.get(feature) is False:
            yield Complaint(
                "env.inert",
                "info",
                f"{setting.show(name)} gains nothing on this CPU",
                f"it has no {feature} instructions, so oneDNN stays with float32",
                {name: None},
                f"this CPU has no {feature} instructions",
            )
