"""What must hold on any real system. The workflow runs this file on Windows, macOS and Arm."""

import os
import platform
import sys

import psutil
import pytest

from cpudoctor.core.machine.isa import normal_arch

pytestmark = pytest.mark.usefixtures("torch")


def test_check_agrees_with_psutil(doctor):
    result = doctor("check", "--json", "--timeout", 200)
    report, machine = result.json, result.json["machine"]
    assert (result.status, report["torch"]["state"], report["unreadable"]) == (0, "ok", {})
    assert (machine["arch"], machine["logical_cpus"]) == (
        normal_arch(platform.machine()),
        os.cpu_count(),
    )
    assert machine["physical_cores"] == psutil.cpu_count(logical=False)
    assert report["memory"]["ram"]["total"] == pytest.approx(
        psutil.virtual_memory().total, rel=0.05
    )


def test_run_sets_the_threads(doctor):
    code = "import torch; print(torch.get_num_threads())"
    result = doctor("run", "--threads", 1, "--", sys.executable, "-c", code)
    assert (result.status, result.out.split()) == (0, ["1"])
