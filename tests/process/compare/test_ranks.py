"""check --all-ranks, with real ranks on loopback."""

import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
from results import Result

CHECK = ["-m", "cpudoctor", "check", "--all-ranks"]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def start(port):
    """Starts Python, and ends it with the test."""
    started = []

    def start_python(*arguments, under=(), **env):
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **env}
        process = subprocess.Popen(
            [*under, sys.executable, *map(str, arguments)],
            env={**os.environ, **{name: str(value) for name, value in meeting.items()}},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start_python
    for process in started:
        process.terminate()
        process.wait(60)


def finish(process):
    out, err = process.communicate(timeout=200)
    return Result(process.returncode, out, err)


def test_a_healthy_torchrun_job(torch, two_cpus, start, port):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    words = [*torchrun, "--master-addr=127.0.0.1", *CHECK, "--json", "--strict"]
    result = finish(start(*words, "--skip", "memory", under=two_cpus))
    assert (result.status, result.alarms) == (0, set()), result.err
    assert [group["labels"] for group in result.json["groups"]] == [["rank 0", "rank 1"]]
    assert [report["env"]["LOCAL_RANK"] for report in result.json["reports"]] == ["0", "1"]
    assert [report["torch"]["threads"] for report in result.json["reports"]] == [1, 1]
    assert result.finding("ranks.placement")["summary"].startswith("2 ranks on 1 node;")
    assert "Traceback" not in result.err and "[c10d]" not in result.err


def test_srun_tasks_on_one_cpu_of_which_one_has_a_broken_torch(torch, two_cpus, start, write):
    write("site/broken.py", "raise ImportError('no driver')")
    write("site/broken-1.dist-info/METADATA", "Name: broken\nVersion: 1")
    site = write("site/broken-1.dist-info/entry_points.txt", "[torch.backends]\nx = broken:load")
    one_cpu = [*two_cpus[:2], two_cpus[2].partition(",")[0]]
    ranks = [
        start(*CHECK, "--timeout", 90, under=one_cpu, SLURM_STEP_NUM_TASKS=2, **env)
        for env in ({"SLURM_PROCID": 0}, {"SLURM_PROCID": 1, "PYTHONPATH": site.parent.parent})
    ]
    first, second = map(finish, ranks)
    assert (second.status, second.out, second.err) == (0, "", "")
    assert (first.status, first.err) == (1, "")
    assert "\nrank 1 vs rank 0\n\n 1. torch: failed vs works\n" in first.out
    assert "no driver" in first.out
    assert "WARN  ranks.shared-cores  2 ranks run 2 threads on the same 1 CPU" in first.out


def test_ranks_that_never_answer_are_named(torch, start, machine):
    words = [*CHECK, "--sysroot", machine().root, "--timeout", 5]
    first, second = map(finish, [start(*words, RANK=rank, WORLD_SIZE=5) for rank in (0, 2)])
    assert first.refused("ranks 1,3-4 of 5 did not answer within 5 s", status=1)
    assert (second.status, second.out, second.err) == (0, "", "")


def test_rank_0_is_missing_or_its_port_is_taken(torch, start, machine, port):
    words = [*CHECK, "--sysroot", machine().root, "--timeout", 1]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        taken = silent.getsockname()[1]
        ranks = [(1, port), (1, taken), (0, taken)]
        alone, ignored, first = map(
            finish, [start(*words, RANK=n, WORLD_SIZE=2, MASTER_PORT=at) for n, at in ranks]
        )
    assert alone.refused(f"rank 0 did not answer within 1 s at 127.0.0.1:{port}", status=1)
    assert ignored.refused("rank 0 did not answer within 1 s", status=1)
    assert first.refused("rank 0 could not open the job's store", status=1)


def test_a_rank_that_cannot_import_torch_says_so(start, write, machine):
    fake = write("site/torch.py", "raise OSError('libtorch is gone')").parent
    rank = start(*CHECK, "--sysroot", machine().root, RANK=1, WORLD_SIZE=2, PYTHONPATH=fake)
    assert finish(rank).refused(
        "rank 1 cannot join the others without torch.distributed: OSError: libtorch", 1
    )


def test_a_rank_that_the_launcher_ends_leaves_no_child(start, write, machine, tmp_path):
    fake = write(
        "site/torch.py", "import time\nopen('waiting', 'w').close()\ntime.sleep(60)"
    ).parent
    rank = start(*CHECK, "--sysroot", machine().root, RANK=1, WORLD_SIZE=2, PYTHONPATH=fake)
    while not (tmp_path / "waiting").exists():
        assert rank.poll() is None
        time.sleep(0.05)
    (child,) = psutil.Process(rank.pid).children()
    rank.terminate()
    assert finish(rank).status == 143 and not child.is_running()
