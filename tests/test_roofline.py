import os

import pytest

from cpudoctor.core.machine.topology import Machine
from cpudoctor.roofline import costs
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


def test_flops_agree_with_torchs_counter(torch):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        torch.ones(2, 5) @ torch.ones(5, 3)
        out = torch.conv2d(torch.ones(1, 4, 8, 8), torch.ones(6, 4, 3, 3))
    ours = costs.matmul(2, 3, 5, 4).flops + costs.convolution(256, 216, out.numel(), 36, 4).flops
    assert counter.get_total_flops() == ours


@pytest.mark.parametrize(
    "flag", ["--peak-tflops", "--bandwidth-tbps", "--bandwidth-gbps", "--m", "--k"]
)
@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "1e300", "1e-300", "x", "9" * 30])
def test_absurd_numbers(cli, flag, value):
    assert cli("roofline", flag, value).refused(flag)


def test_other_bad_usage(cli):
    assert cli(*GIVEN, "--bandwidth-gbps", 1).refused("cannot be used together")
    assert cli(*GIVEN, "--dtype", "int3").refused("--dtype")


def test_measured_ceilings_are_cached_by_budget(doctor, torch, two_cpus):
    first = doctor("roofline", "--json", under=two_cpus)
    assert (first.json["peak_source"], first.json["bandwidth_source"]) == ("measured", "measured")
    assert "measuring" in first.err
    again = doctor("roofline", "--json", "--peak-tflops", 0.6, under=two_cpus)
    assert (again.json["bandwidth"], again.json["peak_flops"], again.err) == (
        first.json["bandwidth"],
        6e11,
        "",
    )
    narrower = [*two_cpus[:2], two_cpus[2].split(",")[0]]
    assert (
        "1 thread"
        in doctor("roofline", "--json", "--peak-tflops", 1, under=narrower).json["bandwidth_method"]
    )


def test_an_emulated_type_gets_its_own_peak(doctor, torch):
    report = doctor("roofline", "--json", "--dtype", "bf16", "--bandwidth-gbps", 20).json
    assert (report["dtype"], report["peak_source"]) == ("bfloat16", "measured")


def test_without_torch_and_with_a_damaged_or_refused_cache(doctor, bare_python, tmp_path):
    command = ("roofline", "--json", "--python", bare_python)
    first = doctor(*command)
    assert (first.json["peak_source"], first.json["bandwidth_source"]) == ("estimated", "measured")
    assert "measuring" not in doctor(*command).err
    assert "measuring" in doctor(*command, "--fresh").err
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_text('{"value": 0}')
    assert "measuring" in doctor(*command).err
    assert doctor(*command, env={"CPUDOCTOR_CACHE_DIR": os.devnull}).status == 0


def test_a_broken_torch_is_named_and_worked_around(doctor, bare_python, write, tmp_path):
    write("site/torch.py", "raise ImportError('no such symbol')")
    result = doctor("roofline", "--json", "--python", bare_python, env={"PYTHONPATH": "site"})
    assert result.json["peak_source"] == "estimated" and "no such symbol" in result.err


def test_the_estimate():
    assert estimate_peak(Machine(mhz=3000, isa={"avx2": True}), 6, "float32").value == 576e9
