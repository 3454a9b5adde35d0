"""Numbers with metric prefixes."""

_PREFIXES = dict(zip(range(-4, 7), (*"pnum", "", *"kMGTPE"), strict=True))


def metric(value: float, unit: str, largest: int = 6, digits: int = 4) -> str:
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2])
    step = max(min(_PREFIXES), min(largest, exponent // 3))
    return f"{value / 1000**step:.{digits}g} {_PREFIXES[step]}{unit}".strip()
