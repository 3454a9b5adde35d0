"""emit-env, through real shells."""

import json
import os
import pwd
import subprocess
import sys

import pytest
import rigs
import shells
from shells import DOCTOR, PRINT_ENV, nasty_values

from cpudoctor import shells as dialects

every_shell = pytest.mark.parametrize("program", shells.SHELLS)


def environment_after(program, write, *lines, env=None):
    done = shells.run(program, *lines, f"{sys.executable} {write('env.py', PRINT_ENV)}", env=env)
    return json.loads(done.stdout)


@every_shell
def test_any_value_stays_text(program, cli, write, tmp_path):
    values, dialect = nasty_values(300), shells.SHELLS[program][0]
    plan = write("plan.json", json.dumps({"format": 1, "env": values}))
    script = tmp_path / f"env{dialects.SHELLS[dialect].extensions[0]}"
    assert cli("emit-env", "--plan", plan, "--output", script).status == 0
    env = environment_after(program, write, shells.load(program, script))
    assert {name: env.get(name) for name in values} == values
    assert not (tmp_path / "hacked").exists()
    assert dialect != "powershell" or script.read_bytes().isascii()


@every_shell
def test_torch_reports_the_planned_threads(program, write, torch, two_cpus, tmp_path):
    dialect = shells.SHELLS[program][0]
    script = tmp_path / f"env{dialects.SHELLS[dialect].extensions[0]}"
    ask = write("ask.py", "import torch; print(torch.get_num_threads())")
    done = shells.run(
        program,
        f"{DOCTOR} emit-env --threads 3 > {script}",
        shells.load(program, script),
        f"{sys.executable} {ask}",
        env={**os.environ, "MKL_NUM_THREADS": "1"},
        under=two_cpus,
    )
    assert done.stdout.split() == [b"3"]


@every_shell
def test_the_advice_on_standard_error_works_and_twice_is_harmless(program, write):
    env = {**os.environ, "OMP_PROC_BIND": "true", "SHELL": "/bin/other"}
    env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + env["PATH"]
    note = shells.run(program, "cpudoctor emit-env --threads 1", env=env).stderr.decode()
    assert f"wrote {shells.SHELLS[program][0]}, because your shell is" in note
    advice = note.partition("Load it with: ")[2].strip()
    once = environment_after(program, write, advice, env=env)
    assert once["OMP_NUM_THREADS"] == "1" and "OMP_PROC_BIND" not in once
    assert environment_after(program, write, advice, advice, env=env) == once


@every_shell
def test_fixes_work_when_pasted(program, write):
    shell = dialects.SHELLS[shells.SHELLS[program][0]]
    user = pwd.getpwuid(os.getuid()).pw_name
    fix = shell.fix({"GONE": None, "NEVER_SET": None, "LIB": "/a b.so:$HOME/it's.so:/$USER"})
    env = environment_after(program, write, fix, env={**os.environ, "GONE": "1"})
    assert (env.get("GONE"), env["LIB"]) == (None, f"/a b.so:{os.environ['HOME']}/it's.so:/{user}")
    command = shell.command(sys.executable, "-c", "print(1<2)")
    assert shells.run(program, command).stdout.strip() == b"True"


@pytest.mark.parametrize(
    ("program", "command", "expected"),
    [
        ("bash", "emit-env > out.ps1", "$env:"),
        ("pwsh", "emit-env > out.ps1", "$env:"),
        ("bash", "emit-env > out.bat", '@set "'),
        ("bash", "emit-env > out.txt", "export "),
        ("fish", "emit-env > out.sh", "export "),
        ("bash", "emit-env --shell fish > out.ps1", "set -gx"),
        ("pwsh", "emit-env --output out.csh", "setenv "),
        ("bash", "emit-env --output out.env", "\nOMP_DYNAMIC=FALSE"),
    ],
)
def test_the_option_beats_the_extension_which_beats_the_parent(
    program, command, expected, tmp_path
):
    shells.run(program, f"{DOCTOR} {command}")
    assert expected in (tmp_path / command.split()[-1]).read_text()


def test_the_script_passes_shellcheck_and_explains_each_line(cli, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    script = cli("emit-env", "--shell", "sh").out
    subprocess.run(
        [rigs.program("shellcheck"), "-s", "sh", "-"], input=script, text=True, check=True
    )
    body = script.splitlines()[1:]
    assert "unset OMP_PROC_BIND" in body
    assert [line.startswith("# ") for line in body] == [True, False] * (len(body) // 2)


def test_a_failed_write_leaves_the_old_file(doctor, write, tmp_path):
    target = write("env.sh", "old")
    result = doctor("emit-env", "--output", target, under=[rigs.program("prlimit"), "--fsize=20"])
    assert result.refused("cannot write", status=1)
    assert target.read_text() == "old" and os.listdir(tmp_path) == ["env.sh"]


def test_a_preloaded_allocator_really_loads(write):
    rigs.tcmalloc()
    line = f'eval "$({DOCTOR} emit-env --allocator tcmalloc)"'
    assert b"libtcmalloc" in shells.run("bash", line, "cat /proc/self/maps").stdout
