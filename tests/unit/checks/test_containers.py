"""Fixes in a container's terms."""

import pytest
from machines import CPU, GIB


def enter(sysroot, engine):
    if engine == "kubernetes":
        return sysroot.env(KUBERNETES_SERVICE_HOST="set")
    return sysroot.file({"docker": ".dockerenv", "podman": "run/.containerenv"}[engine], "")


@pytest.mark.parametrize(
    ("id", "docker", "kubernetes"),
    [
        ("cores.throttled", "run --cpus 1", "resources.limits.cpu: 1"),
        ("cores.numa", "run --cpuset-cpus 0-15", "taskset -c 0-15 "),
        ("memory.headroom", "run --memory 2g", "resources.limits.memory: 2Gi"),
        ("memory.shm", "run --shm-size 2g", "medium: Memory"),
        ("memory.swap", "on the host: sudo sysctl", "on the node: sudo sysctl"),
        ("memory.commit", "on the host: sudo sysctl", "on the node: sudo sysctl"),
        ("limits.tasks", "run --pids-limit 4096", "podPidsLimit"),
        ("limits.open-files", "run --ulimit nofile=8192", "raise nofile on the node"),
        ("limits.address-space", "run --ulimit data=-1", "raise data on the node"),
        ("system.frequency", "on the host: echo 1 ", "on the node: echo 1 "),
        ("system.huge-pages", "on the host: echo madvise", "on the node: echo madvise"),
    ],
)
def test_fixes_are_in_the_engines_terms(machine, id, docker, kubernetes):
    def fix(engine):
        pod = enter(machine(sockets=2, cores=8), engine)
        pod.cgroup("cpu.max", "50000 100000").cgroup("pids.max", 8).cgroup("memory.max", 200 << 20)
        pod.mounts(
            "/ /sys/fs/cgroup rw - cgroup2 cgroup2 rw", "/ /dev/shm rw - tmpfs shm rw,size=65536k"
        )
        pod.memory(SwapTotal=8 * GIB, CommitLimit=GIB, Committed_AS=GIB)
        pod.file("proc/swaps", "Filename Type Size Used Priority\n/dev/sda2 partition 8388608 0 -2")
        pod.file("proc/sys/vm/swappiness", 100).file("proc/sys/vm/overcommit_memory", 2)
        pod.file("proc/self/limits", f"Max open files 200 200\nMax data size {GIB} {GIB}")
        pod.file(f"{CPU}/cpufreq/boost", 0)
        pod.file("sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]")
        return pod.check().finding(id)["fix"]

    assert docker in fix("docker") and kubernetes in fix("kubernetes")
    assert fix("podman") == fix("docker").replace("docker", "podman")


def test_performance_cores_in_a_container(machine):
    fix = enter(machine(little=4), "docker").check().finding("cores.hybrid")["fix"]
    assert fix.endswith("docker run --cpuset-cpus 0-11 --env OMP_NUM_THREADS=6")
