"""A rank's place in its job, from the launcher's variables."""

import pytest

from cpudoctor.core.machine.host import Host
from cpudoctor.probes.launcher import position


def test_a_job_of_one_rank_needs_no_network(cli, machine, monkeypatch):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "1")
    result = cli("check", "--all-ranks", "--json", "--sysroot", machine().root)
    assert result.status == 0 and [each["label"] for each in result.json["reports"]] == ["rank 0"]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("", "torchrun --nproc-per-node"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", "from a launcher"),
        ("RANK=2 WORLD_SIZE=2", "RANK='2' and WORLD_SIZE='2'"),
        ("RANK=x WORLD_SIZE=2", "RANK='x'"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "scontrol show hostnames"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=70000", "not a port"),
    ],
)
def test_without_a_usable_launcher(cli, monkeypatch, variables, words):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert cli("check", "--all-ranks").refused(words)


@pytest.mark.parametrize(
    "inner",
    [
        {"RANK": "5", "WORLD_SIZE": "8"},
        {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"},
        {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "4"},
    ],
)
def test_the_innermost_launcher_counts(inner):
    rank = position(Host(environ={"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", **inner}))
    assert (rank.number, rank.size) == (5, 8)


def test_a_report_tells_nodes_apart_without_naming_them(machine):
    def report(boot_id):
        root = machine().env(RANK=0, WORLD_SIZE=2, MASTER_ADDR="head-node")
        return root.file("proc/sys/kernel/random/boot_id", boot_id).check()

    one, same, other = map(report, ("boot-one", "boot-one", "boot-two"))
    assert one.json["rank"]["node"] == same.json["rank"]["node"] != other.json["rank"]["node"]
    assert "boot-one" not in one.out and "head-node" not in one.out
    assert machine().check().json["rank"] is None
