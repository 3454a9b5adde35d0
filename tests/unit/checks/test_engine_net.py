"""What `run` says of the engines over the whole run."""

import pytest

from cpudoctor.checks import diagnose
from cpudoctor.model.decode import decode
from cpudoctor.model.snapshot import Run, Snapshot

MIB = 1 << 20


def findings(gained, status=0, **changes):
    graph = {"part": "", "settled": True, "setup_seconds": 4, "notes": [], "from_store": False}
    graph.update(not_stored="", engine="openvino", precision="float32", layers_in_float32=0)
    graph.update({"speedup": 2, "error": 1e-7, "agreement": None, **changes})
    figures = {"model": "Net", "graphs": [graph], "asides": [], "wasted_seconds": 0}
    figures.update(gained_seconds=gained, peak_before=500 * MIB, options="--engine openvino")
    run = {"seconds": 20, "exit_status": status, "peak_memory": 900 * MIB, "accounted_processes": 1}
    run.update(observations=[{"kind": "engine", "figures": figures}])
    return {one.id: one for one in diagnose(Snapshot(run=decode(Run, run)))}


def test_a_gain_has_the_rise_of_the_peak():
    found = findings(3.5)
    net = found["run.engine-net"]
    assert (
        net.status == "info"
        and "saved about 3.5 s, and the peak memory rose by 400 MiB" in net.summary
    )


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({}, "run it again"),
        ({"settled": False}, "cpudoctor tune --engine openvino -- "),
        ({"from_store": True}, "--boost in place of --engine"),
        ({"not_stored": "it holds a constant tensor"}, "--boost in place of --engine"),
    ],
)
def test_a_loss_is_a_warning_that_says_what_to_do(changes, fix):
    net = findings(-4, **changes)["run.engine-net"]
    assert net.status == "warn" and "cost about 4 s" in net.summary and fix in net.fix


def test_a_small_loss_is_no_warning_and_nothing_is_said_before_the_end():
    assert findings(-0.9)["run.engine-net"].status == "info"
    assert "run.engine-net" not in findings(-4, status=None)
