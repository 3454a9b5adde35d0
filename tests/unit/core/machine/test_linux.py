"""Topology and control groups, on synthetic machines."""

import os

import pytest
from machines import AMX, AVX2, CPU, GIB

COUNTS = ("logical_cpus", "physical_cores", "sockets", "numa_nodes")


def counts(sysroot):
    facts = sysroot.facts()
    return tuple(facts[key] for key in COUNTS)


@pytest.mark.parametrize(
    "hidden",
    [
        [],
        [f"{CPU}/online"],
        [f"{CPU}/cpu*/topology/thread_siblings_list"],
        [f"{CPU}/cpu*/topology/*"],
        ["proc/cpuinfo"],
    ],
)
def test_counts_survive_files_that_sandboxes_hide(machine, hidden):
    server = machine(cores=4, sockets=2)
    for pattern in hidden:
        server.remove(pattern)
    assert counts(server) == (16, 8, 2, 2)


def test_offline_cpus_do_not_count_or_look_like_little_cores(machine):
    desktop = machine(cores=4).remove(f"{CPU}/online")
    desktop.file(f"{CPU}/cpu1/online", 0).file(f"{CPU}/cpu3/online", 0)
    assert counts(desktop) == (6, 4, 1, 1)
    assert desktop.facts()["performance_cores"] is None


def test_memory_only_and_repeated_nodes_do_not_count(machine):
    desktop = machine().file("sys/devices/system/node/node1/cpulist", "")
    assert (
        desktop.file("sys/devices/system/node/node2/cpumap", "0,00000fff").facts()["numa_nodes"]
        == 1
    )


def test_performance_cores_from_each_source(machine):
    assert machine(cores=4, little=8).facts()["performance_cores"] == 4
    assert (
        machine(cores=4, little=8, flags=AVX2 + " hypervisor").facts()["performance_cores"] is None
    )
    named = machine(cores=8, smt=1).file("sys/devices/cpu_core/cpus", "0-1")
    assert named.facts()["performance_cores"] == 2
    arm = machine(cores=4, smt=1)
    for cpu, capacity in enumerate((400, 410, 990, 1024)):
        arm.file(f"{CPU}/cpu{cpu}/cpu_capacity", capacity)
    assert arm.facts()["performance_cpus"] == [2, 3]


def test_caches(machine):
    server = machine(cores=1, sockets=2)
    for cpu in range(4):
        levels = ((1, "Data", "48K"), (1, "Instruction", "32K"), (3, "Unified", "32768K"))
        for index, row in enumerate(levels):
            values = (*row, "0-1" if cpu < 2 else "2-3")
            for name, value in zip(
                ("level", "type", "size", "shared_cpu_list"), values, strict=True
            ):
                server.file(f"{CPU}/cpu{cpu}/cache/index{index}/{name}", value)
    facts = server.facts()
    assert facts["caches"] == {"l1d": 48 << 10, "l3": 32 << 20}
    assert facts["last_level_cache_total"] == 64 << 20


def test_instruction_sets(machine):
    isa = machine(flags=AMX).facts()["isa"]
    assert {name for name, has in isa.items() if has} == {
        *("avx", "avx2", "avx512f", "avx512", "vnni", "bf16", "amx")
    }
    arm = machine().file("proc/cpuinfo", "processor : 0\nFeatures : fp asimd sve bf16").facts()
    assert arm["arch"] == "aarch64"
    assert {name for name, has in arm["isa"].items() if has} == {"neon", "sve", "bf16"}


@pytest.mark.parametrize(
    ("limit", "quota", "budget"),
    [
        ("max 100000", None, 12),
        ("650000 100000", 6.5, 6),
        ("20000 100000", 0.2, 1),
        ("64 1", 64, 12),
    ],
)
def test_budget_is_the_quota_rounded_down(machine, limit, quota, budget):
    facts = machine().cgroup("cpu.max", limit).facts()
    assert (facts["cpu_quota"], facts["cpu_budget"]) == (quota, budget)


def test_the_tightest_ancestor_sets_the_quota(machine):
    pod = machine().file("proc/self/cgroup", "0::/a/b/c")
    pod.cgroup("a/cpu.max", "800000 100000").cgroup("a/b/cpu.max", "100000 50000")
    pod.cgroup("a/b/c/cpu.max", "max 100000").cgroup("other/cpu.max", "100000 100000")
    assert pod.facts()["cpu_quota"] == 2


@pytest.mark.parametrize(("root", "folder"), [("/", ""), ("/pod", "box/"), ("/pod/box", "")])
def test_v1_quota_wherever_the_mount_begins(machine, root, folder):
    pod = machine().file("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/pod/box")
    pod.mounts(rf"{root} /my\040groups rw shared:1 - cgroup cgroup rw,cpu,cpuacct")
    pod.file(f"my groups/{folder}cpu.cfs_quota_us", 300000)
    assert pod.file(f"my groups/{folder}cpu.cfs_period_us", 100000).facts()["cpu_quota"] == 3


def test_allowed_cpus_are_within_both_cpuset_and_mask(machine):
    job = machine().cgroup("cpuset.cpus.effective", "2-7")
    facts = job.file("proc/self/status", "Cpus_allowed_list:\t0-4").facts()
    assert (facts["allowed_cpus"], facts["allowed_cores"], facts["cpu_budget"]) == ([2, 3, 4], 2, 3)


def test_nothing_of_the_live_machine_leaks_into_an_empty_sysroot(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "999")
    result = cli("check", "--json", "--sysroot", tmp_path)
    report = result.json
    assert {key for key, value in report["machine"].items() if value} == {"system", "isa"}
    assert set(report["machine"]["isa"].values()) == {None}
    assert not any(report["system"].values()) and not any(report["memory"]["ram"].values())
    assert (report["env"], report["python"], report["plan"]["threads"]) == ({}, None, None)
    assert {library["state"] for library in report["libraries"].values()} == {"unknown"}
    assert (result.status, result.alarms) == (0, set())


def test_links_cannot_lead_out_of_a_sysroot(cli, tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").symlink_to("/proc/cpuinfo")
    (tmp_path / "sys").symlink_to("/sys")
    result = cli("check", "--json", "--sysroot", tmp_path)
    assert result.json["machine"]["logical_cpus"] is None
    assert "leaves the sysroot" in result.finding("system.unreadable")["evidence"]


@pytest.mark.parametrize("spoil", [os.mkdir, lambda path: path.write_text("lots of it")])
def test_an_unreadable_file_is_unknown_and_the_rest_stands(machine, spoil):
    desktop = machine().cgroup("memory.max", 8 * GIB)
    spoil(desktop.root / "sys/fs/cgroup/cpu.max")
    result = desktop.check()
    assert "cpu.max" in result.finding("system.unreadable")["evidence"]
    assert result.json["memory"]["ram"]["limit"] == 8 * GIB


def test_a_named_pipe_does_not_block(machine):
    desktop = machine().remove("proc/meminfo")
    os.mkfifo(desktop.root / "proc/meminfo")
    assert desktop.check().finding("memory.headroom")["status"] == "unknown"
