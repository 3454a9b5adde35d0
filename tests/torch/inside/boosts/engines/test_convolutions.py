"""Convolutions in 8 bits, whose inputs have fixed scales."""

import pytest
import torch
from engines import agree, graphs, pair, running, serving
from torch import nn

from cpudoctor.core.machine.detect import read_machine
from cpudoctor.core.machine.host import Host
from cpudoctor.inside.boosts.engines import openvino

SHAPE = (4, 16, 12, 12)


def network(dims=2, dtype=torch.float32):
    """It ends in a tanh, so that its result is no class."""
    conv, norm = (getattr(nn, f"{name}{dims}d") for name in ("Conv", "BatchNorm"))
    torch.manual_seed(0)
    layers = conv(16, 128, 3, padding=1), norm(128), nn.ReLU(), conv(128, 128, 3, 2, bias=False)
    return nn.Sequential(*layers, conv(128, 128, 3, groups=128), nn.Tanh()).eval().to(dtype)


@pytest.fixture(autouse=True)
def int8_is_faster(boosts):
    boosts.clock.seconds["openvino int8"] = 1e-5


@pytest.fixture
def kernels(monkeypatch):
    """The types in which OpenVINO multiplies, for each graph that it compiles."""
    found, begin = [], openvino._Stage.__init__

    def noting(stage, compiled, *rest):
        begin(stage, compiled, *rest)
        steps = [step.get_rt_info() for step in compiled.get_runtime_model().get_ops()]
        convolutions = [one for one in steps if one["layerType"].astype(str) == "Convolution"]
        found.append([one["runtimePrecision"].astype(str) for one in convolutions])

    monkeypatch.setattr(openvino._Stage, "__init__", noting)
    return found


@pytest.mark.parametrize(
    ("dims", "dtype"), [(1, torch.float32), (2, torch.float32), (2, torch.float16)]
)
def test_they_run_in_8_bits_also_from_a_stored_graph(kernels, dims, dtype):
    for is_stored in (False, True):
        plain, model = pair(network(dims, dtype), "auto", precision="int8")
        for _ in range(4):
            agree(plain, model, torch.randn(SHAPE[: dims + 2]).to(dtype), tolerance=0.1)
        assert running()[-1] == ("", "openvino", "int8") and 1e-3 < graphs()[-1]["error"] < 0.06
        assert graphs()[-1]["from_store"] == is_stored
    assert sum(kind in ("u8", "i8") for kind in kernels[-1]) == 2


@pytest.mark.parametrize("factor", [255, 1e-3, torch.nan])
def test_inputs_of_another_size_than_the_scales_are_for_get_torchs_result(factor):
    (plain, model), x = pair(network(), "openvino", precision="int8"), torch.randn(SHAPE)
    agree(plain, model, x, calls=20, tolerance=0.1)
    assert running() == [("", "openvino", "int8")]
    with torch.no_grad(), serving(False):
        torch.testing.assert_close(model(x * factor), plain(x * factor), equal_nan=True)


def test_scales_from_a_blank_warm_up_give_way_to_float32(boosts):
    boosts.clock.seconds["openvino bf16"] = 9e-4
    plain, model = pair(network(), "openvino", precision="int8")
    agree(plain, model, torch.zeros(SHAPE), calls=2, tolerance=0.1, runs=None)
    if read_machine(Host()).isa.get("bf16"):  # a second int8 variant comes first, and then bf16
        agree(plain, model, torch.randn(SHAPE), calls=80, tolerance=0.03)
    agree(plain, model, torch.randn(SHAPE), calls=40)
    assert running() == [("", "openvino", "float32")]


def test_one_that_is_used_twice_stays_in_float32(kernels):
    twice, model = nn.Conv2d(128, 128, 3, padding=1), network()
    model.insert(3, nn.Sequential(twice, nn.ReLU(), twice))
    agree(*pair(model, "openvino", precision="int8"), torch.randn(SHAPE), tolerance=0.1)
    assert running()[0][2] == "int8" and sum(kind in ("u8", "i8") for kind in kernels[0]) == 2
