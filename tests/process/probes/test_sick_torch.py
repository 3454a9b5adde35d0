"""A torch that is missing, raises, dies or hangs. Each stand-in does so for real."""

import json
import os

import psutil
import pytest
import rigs


@pytest.fixture
def probe(doctor, write, bare_python, tmp_path):
    def run(source, *arguments):
        write("site/torch/__init__.py", source)
        env = {"PYTHONPATH": str(tmp_path / "site")}
        result = doctor("check", "--json", "--python", bare_python, *arguments, env=env)
        assert result.status == 1 and result.finding("cores.budget")["status"] == "ok"
        return result

    return run


def test_missing(doctor, bare_python, tmp_path):
    (tmp_path / "torch").mkdir()
    result = doctor("check", "--json", "--python", bare_python, env={"PYTHONPATH": str(tmp_path)})
    fix = result.finding("torch.missing")["fix"]
    assert "-m ensurepip; " in fix and fix.endswith("download.pytorch.org/whl/cpu")
    assert result.json["plan"]["threads"] >= 1


def test_python_3_8_without_cpudoctor(doctor):
    report = doctor("check", "--json", "--python", rigs.path("python38/bin/python")).json
    assert report["python"]["version"].startswith("3.8.") and report["torch"]["state"] == "missing"


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent", "mkl<2024.1"),
        ("version GLIBCXX_3.4.30 not found", "libstdc"),
        ("undefined symbol: _ZN2at", "--force-reinstall"),
    ],
)
def test_the_root_cause_and_its_remedy(probe, error, fix):
    source = f"try:\n    raise ImportError({error!r})\nexcept Exception as e:\n    raise RuntimeError('outer') from e"
    found = probe(source).finding("torch.import-failed")
    assert error in found["summary"] and fix in found["fix"]
    assert "RuntimeError: outer" in found["evidence"] and "__init__.py:2" in found["evidence"]


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        ("import os, signal\nos.kill(os.getpid(), signal.SIGILL)", "SIGILL"),
        ("import ctypes\nctypes.string_at(0)", "SIGSEGV"),
        ("import os\nos._exit(0)", "exited with status 0"),
    ],
)
def test_a_crash(probe, source, ending):
    assert ending in probe(source).finding("torch.crashed")["summary"]


def test_a_hang_names_its_line_and_leaves_no_process(probe, tmp_path):
    source = """
        import subprocess, time
        open("pid", "w").write(str(subprocess.Popen(["sleep", "60"]).pid))
        time.sleep(60)
    """
    found = probe(source, "--timeout", 4).finding("torch.hung")
    assert "__init__.py:3" in found["evidence"]
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_endless_noise_is_cut_short(probe):
    result = probe("import os\nwhile True: os.write(1, b'\\xff\\x1b[2J' * 9999)", "--timeout", 2)
    assert len(json.dumps(result.finding("torch.hung"))) < 20_000


def test_a_module_that_is_not_pytorch(probe):
    assert "torch.shadowed" in probe("").alarms


@pytest.mark.parametrize("program", ["/no/such/python", "true", os.devnull])
def test_what_is_no_python_is_refused(cli, program):
    assert cli("check", "--python", program).refused("--python")


def test_a_file_that_hides_the_standard_library_does_not_stop_the_doctor(
    doctor, bare_python, write
):
    write("random.py", "raise SystemExit(9)")
    assert doctor("check", "--json", "--python", bare_python).json["torch"]["state"] == "missing"


def test_the_doctors_own_process_never_imports_torch(doctor, write, tmp_path):
    write("site/torch.py", "import os; open(f'imported-by-{os.getppid()}', 'w')")
    for command in ("check", "emit-env", "roofline"):
        assert doctor(command, env={"PYTHONPATH": str(tmp_path / "site")}).out, command
    assert list(tmp_path.glob("imported-by-*"))
    assert not (tmp_path / f"imported-by-{os.getpid()}").exists()
