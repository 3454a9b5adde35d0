"""A chart in ASCII. A point is the letter of its row."""

from string import ascii_lowercase

from cpudoctor.render.chart import Chart, tick

_WIDTH, _HEIGHT, _MARGIN = 66, 13, 7


def letter(rank: int) -> str:
    return ascii_lowercase[rank]


def draw(chart: Chart, legend: bool = False, rows: int = len(ascii_lowercase)) -> str:
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]

    def cell(intensity: float, rate: float) -> tuple[int, int]:
        x, y = chart.place(intensity, rate)
        return round((1 - y) * (_HEIGHT - 1)), round(x * (_WIDTH - 1))

    first, last = chart.x_decades[0], chart.x_decades[-1]
    for column in range(_WIDTH):
        intensity = 10 ** (first + (last - first) * column / (_WIDTH - 1))
        roof = chart.roof(intensity)
        if (line := cell(intensity, roof)[0]) < _HEIGHT:
            grid[line][column] = "-" if roof == chart.peak else "."
    points = [point for point in chart.points if point.rank < rows]
    for point in points:
        line, column = cell(point.intensity, point.rate)
        # Beside a point that is there already.
        near = sorted(range(_WIDTH), key=lambda other: abs(other - column))
        grid[line][next(c for c in near if not grid[line][c].isalpha())] = letter(point.rank)

    labels = {cell(1, 10.0**decade)[0]: tick(decade) for decade in chart.y_decades}
    lines = ["FLOP/s vs FLOP per byte. Limits: RAM bandwidth (...) and peak compute (---)"]
    lines += [f"{labels.get(n, ''):>{_MARGIN - 1}} |{''.join(row)}" for n, row in enumerate(grid)]
    axis = ""
    for decade in chart.x_decades:
        start = _MARGIN + 1 + cell(10.0**decade, 1)[1] - len(tick(decade)) // 2
        if start > len(axis):
            axis = axis.ljust(start) + tick(decade)
    lines += [" " * _MARGIN + "+" + "-" * _WIDTH, axis + " FLOP/B"]
    if legend:
        names = [f"{letter(point.rank)} {point.name}" for point in points]
        lines += [" " * _MARGIN + "  ".join(names[n : n + 5]) for n in range(0, len(names), 5)]
    return "".join(line.rstrip() + "\n" for line in lines)
