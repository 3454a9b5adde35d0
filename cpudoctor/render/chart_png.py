"""A chart as PNG. This is the one module that needs matplotlib."""

import io

from matplotlib.figure import Figure

from cpudoctor.render.chart import COLOURS, Chart
from cpudoctor.render.numbers import metric


def draw(chart: Chart) -> bytes:
    figure = Figure(figsize=(8.6, 5), dpi=150, layout="tight")
    axes = figure.add_subplot(xscale="log", yscale="log")
    x_limits, y_limits = ((10.0 ** d[0], 10.0 ** d[-1]) for d in (chart.x_decades, chart.y_decades))
    axes.set(xlim=x_limits, ylim=y_limits, xlabel="FLOP per byte", ylabel="FLOP per second")
    axes.grid(color="#e6e6e6")
    for name, bandwidth in chart.bandwidths.items():
        corners = (*chart.slope(bandwidth), (x_limits[1], chart.peak))
        label = f"{name} {metric(bandwidth, 'B/s')}, peak {metric(chart.peak, 'FLOP/s')}"
        axes.plot(*zip(*corners, strict=True), color="#222", label=label)
    for point, marker in zip(chart.points, "osD^v<>PX", strict=False):
        colour = COLOURS[point.verdict]
        axes.scatter(
            point.intensity, point.rate, c=colour, marker=marker, label=point.name, zorder=3
        )
    axes.legend(loc="lower right")
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
