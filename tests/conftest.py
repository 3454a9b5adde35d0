import io
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest
import pythons
import rigs
from machines import Sysroot

from cpudoctor.cli.app import main
from cpudoctor.core.variables.review import relevant


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def having(self, *statuses):
        return {f["id"] for f in self.json["findings"] if f["status"] in statuses}

    @property
    def alarms(self):
        return self.having("warn", "fail")

    def finding(self, id):
        found = [f for f in self.json["findings"] if f["id"] == id]
        assert found, f"no {id} in {self.json['findings']}"
        return found[0]

    def refused(self, words, status=2):
        assert (self.status, self.out) == (status, ""), self
        assert self.err.count("\n") == 1 and words in self.err, self.err
        return True


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    for name in [*relevant(os.environ), "NO_COLOR", "PYTHONPATH", "PYTHONNOUSERSITE"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CPUDOCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("POWERSHELL_TELEMETRY_OPTOUT", "1")
    monkeypatch.setenv("POWERSHELL_UPDATECHECK", "Off")
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path / "user"))
    monkeypatch.chdir(tmp_path)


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
        assert "Traceback" not in done.stderr, done.stderr
        return Result(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def cli():
    """The same entry point in this process, for the many tests that start nothing."""

    def run(*arguments):
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(sys, "argv", ["cpudoctor", *map(str, arguments)])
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
