"""The roofline's chart at the ends of its range."""

import pytest


@pytest.mark.parametrize("peak", ["1e-6", "1e6"])
@pytest.mark.parametrize("bandwidth", ["1e-6", "1e5"])
def test_extreme_ceilings_still_draw(cli, peak, bandwidth):
    result = cli(
        "roofline",
        "--peak-tflops",
        peak,
        "--bandwidth-tbps",
        bandwidth,
        "--m",
        1,
        "--plot",
        "r.svg",
    )
    assert "i AdamW" in result.out
