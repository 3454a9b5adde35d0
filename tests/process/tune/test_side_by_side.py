"""`tune` with several live copies of a command. The command stands in for a program with torch: it
reports made-up timings, so its speed depends on the settings alone."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import rigs

from cpudoctor.core.machine.detect import read_machine
from cpudoctor.core.machine.host import Host
from cpudoctor.model.snapshot import Snapshot
from cpudoctor.tune import copies

PROGRAM = """
import fcntl, itertools, json, os, socket, sys
from cpudoctor.inside.outbox import Outbox
from cpudoctor.inside.timing import Timing, answer, read_task, report

task, folder = read_task(json.loads(os.environ["CPUDOCTOR_TASK"]))
if sys.argv[1:]:
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
fcntl.flock(lock := open(f"{os.getpid()}.alive", "w"), fcntl.LOCK_EX)
alive = 0
for name in os.listdir():
    try:
        name.endswith(".alive") and fcntl.flock(open(name), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        alive += 1
print(alive, file=open("copies", "a"), flush=True)

def timing(engine):
    cost = 0.1 if engine else 0.2 if os.environ.get("OMP_DYNAMIC") else 0.3
    boosts = ["engine"] * bool(engine)
    return Timing("2", [cost] * 3, 1, peak_memory=1 << 30, boosts=boosts, replay_seconds=cost)

engine = task.has_engine
task.ends_probation and open("probation", "w").close()
if not task.calls:
    report(folder, timing(engine))
    Outbox(folder).stop()
for number in itertools.count():
    engine = answer(folder, number, timing(engine)).setting.inference.engine
"""


@pytest.fixture
def command(write):
    return (
        "--",
        sys.executable,
        "-S",
        write("job.py", f"import sys; sys.path.append({str(rigs.REPO)!r}){PROGRAM}"),
    )


@pytest.fixture
def tune(cli, command, tmp_path, monkeypatch):
    monkeypatch.setattr("cpudoctor.tune.command.require_engine", lambda *_: None)
    monkeypatch.setattr("cpudoctor.tune.command.survey", lambda _: Snapshot(read_machine(Host())))
    monkeypatch.setattr("cpudoctor.tune.policy.BATCH", 3)
    monkeypatch.setattr(copies, "_PAUSE", 0.002)

    def run(*arguments, gibibytes=100, taken=0):
        """With this much memory, of which each live copy takes some. Its first peak was 1 GiB."""

        def headroom():
            live = [job for job in psutil.Process().children() if job.name().startswith("python")]
            return (gibibytes - taken * len(live)) * (1 << 30)

        monkeypatch.setattr(copies, "headroom", headroom)
        monkeypatch.setattr(copies, "_LAST_MEMORY", 0)
        options = "--engine", "auto", "--precision", "int8", "--tolerance", 0.02, "--threads", 2
        result = cli(
            "tune", "--json", "--no-undo", *options, "--allocator", "system", *command, *arguments
        )
        plan = result.json
        assert (plan["engine"], plan["precision"], plan["tolerance"]) == ("auto", "int8", 0.02)
        assert plan["result"]["verdict"] == "faster"
        assert plan["result"]["speedup"] == pytest.approx(3)
        assert (tmp_path / "probation").exists() == ("one process at a time" not in result.err)
        most = max(map(int, (tmp_path / "copies").read_text().split()))
        return plan["result"]["unit"], most, result.err

    return run


@pytest.mark.parametrize(
    ("gibibytes", "taken", "unit", "most"),
    [(100, 1, "turn", 3), (6, 2, "turn", 2), (5, 4, "run", 1)],
)
def test_less_memory_means_fewer_copies(tune, gibibytes, taken, unit, most):
    *found, notes = tune(gibibytes=gibibytes, taken=taken)
    assert found == [unit, most] and ("too little memory" in notes) == (unit == "run")


def test_a_command_that_binds_a_port_runs_alone(tune):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    unit, most, notes = tune(port)
    assert (unit, most) == ("run", 1) and "a second copy of the command exited" in notes


def test_suspended_copies_do_not_outlive_a_killed_doctor(command, tmp_path):
    words = [sys.executable, "-m", "cpudoctor", "tune", *command]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(words, env=env, stderr=subprocess.DEVNULL) as doctor:
        suspended = []
        while not suspended and doctor.poll() is None:
            time.sleep(0.01)
            with contextlib.suppress(psutil.Error):
                jobs = psutil.Process(doctor.pid).children()
                suspended = [job for job in jobs if job.status() == "stopped"]
        doctor.kill()
    assert suspended
    for _ in range(3000):
        try:
            if suspended[0].status() == "zombie":
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.01)
    suspended[0].kill()
    pytest.fail("it was left behind")
