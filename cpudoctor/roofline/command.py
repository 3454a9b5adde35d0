from collections.abc import Callable
from pathlib import Path

from cpudoctor import console
from cpudoctor.errors import BadInput, Failure
from cpudoctor.files import write_atomically
from cpudoctor.model.documents import dumps
from cpudoctor.render import chart, chart_svg
from cpudoctor.roofline import text
from cpudoctor.roofline.table import ELEMENT_BYTES, Ceiling, common_operators

_ALIASES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# From a microcontroller to well beyond any rack of accelerators.
_PLAUSIBLE = {"peak": (1e6, 1e18), "bandwidth": (1e6, 1e17)}


def given_ceilings(
    tflops: float | None, tbps: float | None, gbps: float | None
) -> dict[str, Ceiling]:
    if tbps is not None and gbps is not None:
        raise BadInput("--bandwidth-tbps and --bandwidth-gbps cannot be used together")
    given = {}
    for name, flag, number, unit in (
        ("peak", "--peak-tflops", tflops, 1e12),
        ("bandwidth", "--bandwidth-tbps", tbps, 1e12),
        ("bandwidth", "--bandwidth-gbps", gbps, 1e9),
    ):
        if number is not None:
            low, high = (bound / unit for bound in _PLAUSIBLE[name])
            if not low <= number <= high:
                raise BadInput(f"{flag} must be from {low:g} to {high:g}, not {number:g}")
            given[name] = Ceiling(number * unit, "given", f"{flag} {number:g}")
    return given


def run(
    given: dict[str, Ceiling],
    sizes: tuple[int, int, int],
    dtype: str,
    fresh: bool,
    python: str | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    name = dtype.lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in ELEMENT_BYTES:
        raise BadInput(f"--dtype: {dtype!r} is not one of {', '.join(ELEMENT_BYTES)}")
    draw = _painter(plot) if plot else None
    ceilings = dict(given)
    if wanted := [ceiling for ceiling in _PLAUSIBLE if ceiling not in given]:
        from cpudoctor.roofline.measuring import bench

        with bench(python) as machine:
            ceilings.update(machine.ceilings(wanted, name, fresh))
    table = common_operators(ceilings["peak"], ceilings["bandwidth"], name, *sizes)
    if plot and draw:
        write_atomically(plot, draw(text.chart_of(table)))
    console.show(dumps(text.document(table)) if as_json else text.render(table))


def _painter(path: Path) -> Callable[[chart.Chart], bytes]:
    if path.suffix.lower() not in (".svg", ".png"):
        raise BadInput(f"--plot {path}: the name must end in .svg or .png")
    console.require_writable(path)
    if path.suffix.lower() == ".svg":
        return lambda picture: chart_svg.draw(picture).encode()
    try:
        from cpudoctor.render import chart_png
    except ImportError as error:
        raise Failure("a PNG needs matplotlib: pip install matplotlib; SVG does not") from error
    return chart_png.draw
