"""Verdicts for a table of common operators."""

from dataclasses import dataclass
from typing import Literal

from cpudoctor.roofline import costs
from cpudoctor.roofline.costs import Cost

ELEMENT_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
Source = Literal["given", "measured", "estimated"]
# In the method of a ceiling that is probably too low.
BUSY = ", on a busy machine"
_HEAD_DEPTH = 64


@dataclass(frozen=True)
class Ceiling:
    value: float
    source: Source = "given"
    method: str = "on the command line"


@dataclass(frozen=True)
class Op:
    name: str
    shape: str
    flops: int
    bytes: int
    intensity: float
    verdict: Literal["memory-bound", "compute-bound"]
    min_seconds: float


@dataclass(frozen=True)
class Roofline:
    peak: Ceiling
    bandwidth: Ceiling
    dtype: str
    ops: tuple[Op, ...]

    @property
    def balance(self) -> float:
        return self.peak.value / self.bandwidth.value


def judge(name: str, shape: str, cost: Cost, peak: float, bandwidth: float) -> Op:
    intensity = cost.flops / cost.bytes
    return Op(
        name,
        shape,
        cost.flops,
        cost.bytes,
        intensity,
        "memory-bound" if intensity < peak / bandwidth else "compute-bound",
        max(cost.flops / peak, cost.bytes / bandwidth),
    )


def common_operators(
    peak: Ceiling, bandwidth: Ceiling, dtype: str, m: int, n: int, k: int
) -> Roofline:
    e, rows = ELEMENT_BYTES[dtype], f"{m}x{n}"
    image = 64 * 56 * 56  # ResNet-50's first 3x3 layer, one image
    table = (
        ("MatMul", f"{m}x{k} @ {k}x{n}", costs.matmul(m, n, k, e)),
        ("Softmax", rows, costs.softmax(m * n, e)),
        ("RMSNorm", rows, costs.rms_norm(m * n, e)),
        ("MatVec", f"{m}x{k} @ {k}", costs.matmul(m, 1, k, e)),
        ("Conv2d", "3x3, 64 to 64, 56x56", costs.convolution(image, 64 * 64 * 9, image, 64 * 9, e)),
        ("Attention", f"{rows}, depth {_HEAD_DEPTH}", costs.attention(m, n, _HEAD_DEPTH, e)),
        ("LayerNorm", rows, costs.layer_norm(m * n, e)),
        ("Elementwise", f"{rows} + {rows}", costs.elementwise(m * n, 1, 3, e)),
        ("AdamW", rows, costs.adamw(m * n, e)),
    )
    ops = tuple(judge(*row, peak.value, bandwidth.value) for row in table)
    return Roofline(peak, bandwidth, dtype, ops)
