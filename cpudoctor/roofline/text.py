"""The roofline as a table and as JSON."""

from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from cpudoctor.model.documents import FORMAT
from cpudoctor.render import chart_text
from cpudoctor.render.chart import Chart, Point
from cpudoctor.render.numbers import metric
from cpudoctor.render.summary import printable
from cpudoctor.roofline.table import Roofline


def document(roofline: Roofline) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "peak_flops": roofline.peak.value,
        "bandwidth": roofline.bandwidth.value,
        "balance": roofline.balance,
        "peak_source": roofline.peak.source,
        "bandwidth_source": roofline.bandwidth.source,
        "peak_method": roofline.peak.method,
        "bandwidth_method": roofline.bandwidth.method,
        "dtype": roofline.dtype,
        "ops": [asdict(op) for op in roofline.ops],
    }


def render(roofline: Roofline) -> str:
    peak, bandwidth = roofline.peak, roofline.bandwidth
    ceilings = [
        (
            f"Peak compute ({roofline.dtype})",
            metric(peak.value, "FLOP/s"),
            f"{peak.source}: {peak.method}",
        ),
        (
            "Memory bandwidth",
            metric(bandwidth.value, "B/s"),
            f"{bandwidth.source}: {bandwidth.method}",
        ),
        (
            "Machine balance",
            f"{roofline.balance:.2f} FLOP/B",
            "operators with fewer FLOP per byte are memory-bound",
        ),
    ]
    ops = [
        (
            op.name,
            op.shape,
            metric(op.flops, ""),
            metric(op.bytes, "B"),
            f"{op.intensity:.2f}",
            op.verdict,
            metric(op.min_seconds, "s", largest=0),
        )
        for op in roofline.ops
    ]
    table = tabulate(
        ops,
        ("operator", "shape", "FLOP", "bytes", "FLOP/B", "verdict", "min time"),
        colalign=("left", "left", "right", "right", "right", "left", "right"),
        disable_numparse=True,
    )
    head = tabulate(ceilings, tablefmt="plain", disable_numparse=True)
    picture = chart_text.draw(chart_of(roofline), legend=True)
    return printable(f"{head}\n\n{table}\n\n{picture}")


def chart_of(roofline: Roofline) -> Chart:
    points = tuple(
        Point(
            rank,
            op.name,
            op.intensity,
            op.flops / op.min_seconds,
            op.verdict,
            f"{op.name} {op.shape}\n{op.intensity:.3g} FLOP/B, {op.verdict}",
        )
        for rank, op in enumerate(roofline.ops)
    )
    return Chart(roofline.peak.value, {"RAM": roofline.bandwidth.value}, points)
