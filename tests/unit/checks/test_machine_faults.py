"""Faults of cores, memory, limits and set-up, planted in synthetic machines."""

import pytest
from machines import AMX, AVX2, CPU, GIB, SSE

POLICY = f"{CPU}/cpu0/cpufreq"
SWAPS = "Filename Type Size Used Priority\n{} partition 8388608 4194304 -2"


@pytest.mark.parametrize(
    "shape",
    [{}, {"cores": 1, "smt": 1}, {"sockets": 2, "flags": AMX}, {"little": 8}, {"flags": SSE}],
)
def test_a_healthy_machine_draws_no_warning(machine, shape):
    result = machine(**shape).check("--strict")
    assert (result.status, result.alarms) == (0, set())


def test_threads_over_a_quota(machine):
    pod = machine(cores=16).cgroup("cpu.max", "400000 100000").file(".dockerenv", "")
    result = pod.cgroup("cpu.stat", "nr_periods 100\nnr_throttled 91").check()
    found = result.finding("threads.over-quota")
    assert found["summary"] == "torch would run 16 threads, but this container may use 4 CPUs"
    assert "cpu.max is 400000/100000; 91% of periods were throttled" in found["evidence"]
    assert found["fix"] == "export OMP_NUM_THREADS=4" and "run --cpus 16" in found["evidence"]
    assert "--cpus 5" in result.finding("cores.throttled")["fix"]
    assert pod.env(OMP_NUM_THREADS=4).check().alarms == set()


@pytest.mark.parametrize(
    "env",
    [
        {"LOCAL_WORLD_SIZE": 3},
        {"WEB_CONCURRENCY": 3},
        {"OMPI_COMM_WORLD_LOCAL_SIZE": 3},
        {"SLURM_STEP_TASKS_PER_NODE": "3(x2)", "SLURM_CPUS_ON_NODE": 12},
    ],
)
def test_processes_that_share_the_cpus(machine, env):
    assert machine().env(**env).check().finding("threads.over-shared")["fix"].endswith("THREADS=2")


def test_a_rank_with_its_own_mask_is_not_divided_again(machine):
    task = machine().file("proc/self/status", "Cpus_allowed_list: 0-3")
    task.env(SLURM_STEP_TASKS_PER_NODE=3, SLURM_CPUS_ON_NODE=12, SLURM_CPUS_PER_TASK=4)
    assert (task.check().having("warn", "info"), task.plan()["threads"]) == (set(), 2)


def test_more_processes_than_cpus(machine):
    result = machine().env(LOCAL_WORLD_SIZE=16, OMP_NUM_THREADS=1).check()
    assert result.alarms == {"threads.too-many-processes"}


def test_fewer_cpus_than_granted(machine):
    task = machine().file("proc/self/status", "Cpus_allowed_list: 0")
    assert task.check().finding("cores.restricted")["fix"] == "taskset -pc 0-11 $$"
    found = task.env(SLURM_CPUS_PER_TASK=8).check().finding("cores.fewer-than-granted")
    assert (found["status"], found["fix"]) == ("warn", "export SRUN_CPUS_PER_TASK=8")


def test_a_low_count_names_who_set_it(machine):
    desktop = machine().file("home/ada/.bashrc", "\n# OMP_NUM_THREADS=1\nexport OMP_NUM_THREADS=1")
    found = desktop.env(OMP_NUM_THREADS=1, HOME="/home/ada").check().finding("threads.under-budget")
    assert (found["status"], found["fix"]) == ("info", "export OMP_NUM_THREADS=6")
    assert "set by $HOME/.bashrc:3" in found["evidence"]
    launched = desktop.env(OMP_NUM_THREADS=1, TORCHELASTIC_RUN_ID="x").check()
    assert "set by torchrun" in launched.finding("threads.under-budget")["evidence"]


def test_a_clamped_count(machine):
    found = machine().env(OMP_NUM_THREADS=12).check().finding("threads.count")
    assert found["summary"] == "torch would run 6 threads, not the 12 asked for"


def test_hidden_instructions(machine):
    guest = machine(flags=SSE + " hypervisor", model="QEMU Virtual CPU version 2.5+")
    assert guest.check().alarms == {"cpu.generic-vm"}
    rosetta = machine().file("proc/cpuinfo", f"processor: 0\nvendor_id: VirtualApple\nflags: {SSE}")
    assert rosetta.check().alarms == {"cpu.translated"}


@pytest.mark.parametrize(("flags", "advice"), [(AVX2, "use float32"), (AMX, "bfloat16 is native")])
def test_precision(machine, flags, advice):
    assert advice in machine(flags=flags).check().finding("cpu.precision")["summary"]


def test_full_ram_and_paging(machine):
    desktop = machine().memory(available=0.5 * GIB).file("proc/swaps", SWAPS.format("/dev/sda2"))
    desktop.file("proc/pressure/memory", "some avg10=42.00 avg60=1.00 avg300=0.00 total=1")
    assert desktop.check().alarms == {"memory.headroom", "memory.paging"}


def test_swap_that_is_merely_in_use_is_no_warning(machine):
    result = machine().file("proc/swaps", SWAPS.format("/dev/sda2")).check()
    assert result.finding("memory.swap")["summary"] == "swap 8 GiB (disk, 4 GiB used)"
    assert result.alarms == set()


@pytest.mark.parametrize(("device", "status"), [("/dev/zram0", "ok"), ("/swapfile", "info")])
def test_high_swappiness_suits_only_zram(machine, device, status):
    desktop = machine().file("proc/swaps", SWAPS.format(device)).file("proc/sys/vm/swappiness", 180)
    assert desktop.check().finding("memory.swap")["status"] == status


def test_a_cgroup_limit_counts_file_cache_as_free(machine):
    pod = machine().cgroup("memory.max", 4 * GIB).cgroup("memory.current", 4 * GIB - 4096)
    found = pod.env(KUBERNETES_SERVICE_HOST="x").check().finding("memory.headroom")
    assert found["status"] == "warn" and "resources.limits.memory: 8Gi" in found["fix"]
    assert pod.cgroup("memory.stat", f"inactive_file {2 * GIB}").check().alarms == set()
    assert pod.cgroup("memory.events", "oom_kill 2").check().alarms == {"memory.oom-kills"}


@pytest.mark.parametrize(("limit", "read"), [(GIB, GIB), (9223372036854771712, None)])
def test_a_v1_memory_limit(machine, limit, read):
    pod = machine().mounts("/ /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory")
    report = pod.cgroup("memory/memory.limit_in_bytes", limit).check().json
    assert report["memory"]["ram"]["limit"] == read


def test_the_commit_limit_matters_only_where_it_is_enforced(machine):
    server = machine().memory(CommitLimit=32 * GIB, Committed_AS=32 * GIB)
    assert server.check().alarms == set()
    assert server.file("proc/sys/vm/overcommit_memory", 2).check().alarms == {"memory.commit"}


def test_wsl(machine):
    guest = machine().file("proc/sys/kernel/osrelease", "5.15.153.1-microsoft-standard-WSL2")
    assert guest.check().finding("memory.wsl")["status"] == "info"


@pytest.mark.parametrize(
    ("marker", "fix"),
    [
        (".dockerenv", "docker run --shm-size 2g"),
        ("run/.containerenv", "podman run --shm-size 2g"),
        ("none", "remount,size=2G"),
    ],
)
def test_small_shared_memory(machine, marker, fix):
    box = machine().mounts("/ /dev/shm rw - tmpfs shm rw,size=65536k").file(marker, "")
    found = box.check().finding("memory.shm")
    assert found["status"] == "warn" and fix in found["fix"]


def test_too_few_tasks(machine):
    pod = machine().cgroup("pids.max", 40).cgroup("pids.current", 20)
    assert pod.check().alarms == {"limits.tasks"}
    assert pod.cgroup("pids.max", 1024).check().alarms == set()


@pytest.mark.parametrize(
    ("row", "id", "fix"),
    [
        ("Max processes    20   9000   processes", "limits.tasks", "ulimit -S -u 4096"),
        ("Max open files   64   4096   files", "limits.open-files", "ulimit -S -n 4096"),
        ("Max open files   64   64   files", "limits.open-files", "the hard limit"),
        ("Max address space  2000000000  unlimited  bytes", "limits.address-space", "-v unlimited"),
    ],
)
def test_low_resource_limits(machine, row, id, fix):
    result = machine().file("proc/self/limits", row).check()
    assert result.alarms == {id} and fix in result.finding(id)["fix"]


@pytest.mark.parametrize(
    ("files", "id"),
    [
        (
            {f"{POLICY}/scaling_governor": "powersave", f"{POLICY}/scaling_driver": "acpi-cpufreq"},
            "system.frequency",
        ),
        (
            {f"{POLICY}/scaling_governor": "powersave", f"{POLICY}/scaling_driver": "intel_pstate"},
            None,
        ),
        (
            {f"{POLICY}/scaling_max_freq": 2000000, f"{POLICY}/cpuinfo_max_freq": 4000000},
            "system.frequency",
        ),
        ({f"{CPU}/intel_pstate/no_turbo": 1}, "system.frequency"),
        (
            {
                "sys/class/power_supply/B/type": "Battery",
                "sys/class/power_supply/B/status": "Discharging",
            },
            "system.battery",
        ),
        ({"proc/stat": "cpu  70000 0 0 900000 0 0 0 30000 0 0"}, "system.steal"),
        (
            {"sys/kernel/mm/transparent_hugepage/enabled": "always madvise [never]"},
            "system.huge-pages",
        ),
    ],
)
def test_set_up_is_only_information(machine, files, id):
    laptop = machine()
    for name, content in files.items():
        laptop.file(name, content)
    result = laptop.check()
    assert (result.having("info"), result.alarms) == ({id} - {None}, set())


def test_hybrid_and_numa_come_with_an_experiment(machine):
    hybrid = machine(cores=4, little=8).check().finding("cores.hybrid")
    assert hybrid["fix"] == "export OMP_NUM_THREADS=4; taskset -c 0-7 python train.py"
    server = machine(sockets=2)
    assert server.check().finding("cores.numa")["fix"] == "taskset -c 0-11 python train.py"
    assert "cores.numa" not in server.cgroup("cpuset.cpus.effective", "0-11").check().having("info")
