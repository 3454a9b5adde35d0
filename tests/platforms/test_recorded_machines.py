"""Real machines' /proc and /sys, which are kept outside the project."""

import json
import subprocess

import pytest
import rigs

FOLDER = rigs.recorded_machines()
pytestmark = pytest.mark.skipif(FOLDER is None, reason="../shared/machines is absent")


def cases(kind):
    expected = json.loads((FOLDER / kind / "expected.json").read_text()) if FOLDER else {"-": {}}
    return pytest.mark.parametrize(("name", "expected"), expected.items(), ids=list(expected))


@cases("sysroots")
def test_sysroot(name, expected, cli, tmp_path):
    subprocess.run(["tar", "xf", FOLDER / "sysroots" / f"{name}.tar.xz"], check=True)
    result = cli("check", "--json", "--sysroot", tmp_path)
    found = result.json["machine"]
    assert {key: found[key] for key in expected["machine"]} == expected["machine"]
    assert found["arch"] == expected["arch"] or "proc/cpuinfo" in expected["missing"]
    assert found["performance_cores"] == expected["machine"].get("performance_cores")
    assert result.alarms <= ({"threads.over-quota"} if found["cpu_quota"] else set())
    assert not result.json["unreadable"]


@cases("cpuinfo")
def test_cpuinfo(name, expected, cli, write, tmp_path):
    write("proc/cpuinfo", (FOLDER / "cpuinfo" / f"{name}.txt").read_text())
    found = cli("check", "--json", "--sysroot", tmp_path).json["machine"]
    assert {key: found["isa"][key] for key in expected["isa"]} == expected["isa"]
    assert found["arch"] == expected["arch"]
