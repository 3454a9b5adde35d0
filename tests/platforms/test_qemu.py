"""The real torch on older CPUs, emulated by qemu."""

import json
import os
import platform
import subprocess
import sys

import pytest
import rigs

pytestmark = pytest.mark.usefixtures("torch")
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")


@x86_only
def test_under_qemu_the_report_says_what_torch_really_got(doctor):
    result = doctor("check", "--json", under=[rigs.program("qemu-x86_64"), "-cpu", "Nehalem"])
    torch, found = result.json["torch"], result.finding("cpu.dispatch")
    assert (torch["state"], torch["capability"], torch["isa"]["avx"]) == ("ok", "DEFAULT", False)
    assert found["status"] == "warn" and "that torch sees has no AVX at all" in found["evidence"]


@x86_only
@pytest.mark.parametrize(("name", "capability"), [("avx", "DEFAULT"), ("avx2", "AVX2")])
def test_as_another_cpu(name, capability):
    rigs.program("qemu-x86_64")
    command = [rigs.REPO / "containers/as-cpu", name, "--json"]
    report = json.loads(
        subprocess.check_output(command, env={**os.environ, "PYTHON": sys.executable})
    )
    torch = report["torch"]
    assert (torch["state"], torch["capability"], torch["output"]) == ("ok", capability, None)
    assert (torch["isa"]["avx"], torch["isa"]["avx2"]) == (True, name == "avx2")


def test_an_overstated_instruction_set_dies_of_sigill(doctor, write):
    wrapper = write(
        "python",
        f'#!/bin/sh\nexec {rigs.program("qemu-x86_64")} -cpu Haswell {sys.executable} "$@"',
    )
    wrapper.chmod(0o755)
    env = {"ATEN_CPU_CAPABILITY": "avx512"}
    found = doctor("check", "--json", "--python", wrapper, "--timeout", 350, env=env).finding(
        "torch.crashed"
    )
    assert "SIGILL" in found["summary"] and found["fix"] == "unset ATEN_CPU_CAPABILITY"
