"""A report as a real process prints it: privacy, terminals and streams."""

import os
import pty
import subprocess
import sys

import pytest


@pytest.fixture
def sick(machine):
    return machine().env(
        ATEN_CPU_CAPABILITY="avx512", OMP_PROC_BIND="true", TORCH_NUM_THREADS="|<b>`"
    )


@pytest.mark.parametrize("form", [["--json"], ["--markdown"], []])
def test_reports_hold_no_user_name_or_home_path(doctor, bare_python, write, tmp_path, form):
    home = tmp_path / "people" / "zelda"
    script = write("people/zelda/a.py", "import os, torch\nos.environ['OMP_PLACES'] = 'x'")
    env = {"HOME": str(home), "USER": "zelda", "LD_PRELOAD": f"{home}/a.so /scratch/zelda/b.so"}
    out = doctor("check", *form, "--python", bare_python, "--script", script, env=env).out
    assert "zelda" not in out and "$HOME/a.py:2" in out and "/scratch/$USER/b.so" in out


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_only_on_a_terminal(machine, env, coloured):
    sick = machine().env(OMP_PROC_BIND="true")
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "cpudoctor",
        "check",
        "--sysroot",
        sick.root,
        "--only",
        "threads",
    ]
    subprocess.run(command, stdout=theirs, env={**os.environ, "TERM": "xterm", **env})
    screen = os.read(ours, 1 << 16)
    assert b"threads.binding" in screen and (b"\x1b[" in screen) == coloured
    os.close(ours), os.close(theirs)


def test_a_narrow_encoding_and_a_full_disk(doctor, machine):
    root = machine(model="\u9f99\u82af").root
    assert "\\u9f99" in doctor("check", "--sysroot", root, env={"PYTHONIOENCODING": "cp1252"}).out
    full = doctor("check", "--sysroot", root, under=["sh", "-c", '"$@" > /dev/full', "sh"])
    assert full.refused("No space left", status=1)
