"""The figure that `--metric` reads from a command's output."""

import re

import pytest

from cpudoctor.tune.runner import Metric


@pytest.mark.parametrize(
    ("text", "cost"),
    [
        ("t=1.5e-3 s", 0.0015),
        ("t=2\r\nt=.5\r\n", 0.5),
        ("t=0", None),
        ("t=-1", None),
        ("t=nan", None),
        ("t=1e999", None),
    ],
)
def test_reading_a_metric(text, cost):
    assert Metric(re.compile(r"t=(\S+)"), False).cost(text) == cost
