"""The roofline under given ceilings."""

import pytest

from cpudoctor.core.machine.topology import Machine
from cpudoctor.roofline.estimate import estimate_peak

GIVEN = ("roofline", "--peak-tflops", 1000, "--bandwidth-tbps", 3)


def ops(result):
    return {op["name"]: op for op in result.json["ops"]}


def test_the_textbook_example(cli):
    result = cli(*GIVEN, "--dtype", "float16", "--json")
    assert result.json["balance"] == pytest.approx(333.33, abs=0.005)
    assert (result.json["peak_source"], result.json["bandwidth_source"]) == ("given", "given")
    rows = [(round(op["intensity"], 2), op["verdict"]) for op in result.json["ops"][:3]]
    assert rows == [(1365.33, "compute-bound"), (0.75, "memory-bound"), (1, "memory-bound")]
    text = cli(*GIVEN, "--dtype", "float16").out
    assert all(figure in text for figure in ("333.33", "1365.33", "0.75", "1.00", "137.4 us"))


def test_costs_by_hand(cli):
    table = ops(cli(*GIVEN, "--m", 2, "--n", 3, "--k", 5, "--json"))
    assert {name: (op["flops"], op["bytes"]) for name, op in table.items()} == {
        "MatMul": (60, 124),
        "Softmax": (18, 48),
        "RMSNorm": (24, 48),
        "MatVec": (20, 68),
        "Conv2d": (231_211_008, 1_753_088),
        "Attention": (1554, 2560),
        "LayerNorm": (42, 48),
        "Elementwise": (6, 72),
        "AdamW": (84, 168),
    }
    assert table["MatMul"]["min_seconds"] == 124 / 3e12


def test_an_operator_at_the_balance_is_compute_bound(cli):
    table = ops(cli("roofline", "--peak-tflops", 0.5, "--bandwidth-gbps", 1000, "--json"))
    assert (table["RMSNorm"]["verdict"], table["Softmax"]["verdict"]) == (
        "compute-bound",
        "memory-bound",
    )


@pytest.mark.parametrize(
    "flag", ["--peak-tflops", "--bandwidth-tbps", "--bandwidth-gbps", "--m", "--k"]
)
@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "1e300", "1e-300", "x", "9" * 30])
def test_absurd_numbers(cli, flag, value):
    assert cli("roofline", flag, value).refused(flag)


def test_other_bad_usage(cli):
    assert cli(*GIVEN, "--bandwidth-gbps", 1).refused("cannot be used together")
    assert cli(*GIVEN, "--dtype", "int3").refused("--dtype")


def test_the_estimate():
    assert estimate_peak(Machine(mhz=3000, isa={"avx2": True}), 6, "float32").value == 576e9
