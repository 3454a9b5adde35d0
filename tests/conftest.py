import functools
import io
import operator
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import pythons
import rigs
import typer.main
from machines import Sysroot
from results import Result

from cpudoctor.cli.app import main
from cpudoctor.core.variables.review import relevant
from cpudoctor.probes.launcher import LAUNCHERS

# typer builds every command anew for each call, which takes longer than most commands do.
built_once = functools.cache(typer.main.get_command)


@pytest.fixture(autouse=True, scope="session")
def default_signals():
    """`nohup` and a shell's `&` ignore these. Children inherit that, but not a handler."""
    for name in ("SIGHUP", "SIGINT", "SIGQUIT"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) == signal.SIG_IGN:
            # A builtin that does nothing, since a Python function would count as the user's.
            signal.signal(number, operator.is_)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    launchers = [*(name for pair in LAUNCHERS.values() for name in pair), "MASTER_ADDR"]
    for name in [*relevant(os.environ), *launchers, "NO_COLOR", "PYTHONPATH", "PYTHONNOUSERSITE"]:
        monkeypatch.delenv(name, raising=False)
    # Otherwise each of the many children compiles the doctor, and a rig's torch, again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("CPUDOCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CPUDOCTOR_DEBUG", "1")
    monkeypatch.setenv("POWERSHELL_TELEMETRY_OPTOUT", "1")
    monkeypatch.setenv("POWERSHELL_UPDATECHECK", "Off")
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path / "user"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def as_shipped(clean_environment, monkeypatch):
    """For a test that plants a fault in cpudoctor, to see the program go on in spite of it."""
    monkeypatch.delenv("CPUDOCTOR_DEBUG")


@pytest.fixture
def doctor():
    """The real program, in a process of its own."""

    def run(*arguments, env=None, under=(), **options):
        done = subprocess.run(
            [*under, sys.executable, "-m", "cpudoctor", *map(str, arguments)],
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=400,
            **options,
        )
        assert "Traceback (most recent" not in done.stderr, done.stderr
        return Result(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def cli():
    """The same entry point in this process, for the many tests that start nothing."""

    def run(*arguments):
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(sys, "argv", ["cpudoctor", *map(str, arguments)])
            patch.setattr(typer.main, "get_command", built_once)
            patch.setattr(sys, "stdout", out)
            patch.setattr(sys, "stderr", err)
            main()
        return Result(stop.value.code, *(s.buffer.getvalue().decode() for s in (out, err)))

    return run


@pytest.fixture
def machine(tmp_path_factory, cli):
    """Builds a synthetic Linux machine, by default a healthy six-core desktop."""
    return lambda **shape: Sysroot(tmp_path_factory.mktemp("sysroot"), cli, **shape)


@pytest.fixture
def write(tmp_path):
    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).removeprefix("\n"), encoding="utf-8")
        return path

    return write_file


@pytest.fixture
def torch():
    rigs.torch()


@pytest.fixture
def two_cpus():
    """A prefix that confines a command to two cores, so that counts are the same anywhere."""
    from cpudoctor.core.machine.cpulist import parse_list

    cores = {}
    for cpu in sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else ():
        with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as file:
            cores.setdefault(parse_list(file.read()), cpu)
    if len(cores) < 2:
        pytest.skip("needs Linux with two cores")
    return [rigs.program("taskset"), "-c", "{},{}".format(*cores.values())]


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """A Python with neither torch nor cpudoctor."""
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin" / "python"


@pytest.fixture
def one_cpu_quota():
    """A prefix that runs a command in a new cgroup, limited to one CPU."""
    group = f"/sys/fs/cgroup/cpu/cpudoctor-test-{os.getpid()}"
    try:
        os.mkdir(group)
    except OSError:
        rigs.missing("a writable cgroup v1 cpu controller")
    try:
        with open(f"{group}/cpu.cfs_quota_us", "w") as file:
            file.write("100000")
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        os.rmdir(group)


@pytest.fixture
def fake_torch(write, monkeypatch, tmp_path):
    write("fakes/torch/__init__.py", pythons.FAKE_TORCH)
    write("fakes/torch/_early.py", "")
    write("fakes/numpy/__init__.py", "import os\nseen = dict(os.environ)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "fakes"))
