"""Memory during a run. The limits are those of a synthetic machine that changes meanwhile."""

import os
import signal
from dataclasses import replace

import pytest
from machines import GIB

from cpudoctor.checks import diagnose
from cpudoctor.core.machine.host import Host
from cpudoctor.model.snapshot import Run
from cpudoctor.probes.memory import PagingSample
from cpudoctor.run.observer import Observer


@pytest.fixture
def pod(machine):
    limited = machine().cgroup("memory.max", 8 * GIB).cgroup("memory.current", GIB)
    return limited.cgroup("memory.events", "oom_kill 4")


def observe(sysroot):
    warnings = []
    return Observer(Host(str(sysroot.root)), os.getpid(), None, warnings.append), warnings


def alarms(snapshot):
    return {f.id: f.status for f in diagnose(snapshot) if f.status in ("warn", "fail")}


def test_a_nearly_full_limit_is_warned_of_at_once_and_remembered(pod):
    observer, warnings = observe(pod)
    observer.sample()
    assert warnings == []
    for used in (7.9, 7.95, 1):
        pod.cgroup("memory.current", int(used * GIB))
        observer.sample()
    assert [finding.id for finding in warnings] == ["memory.headroom"]
    assert alarms(observer.finish(Run(), 0)) == {"memory.headroom": "warn"}


def test_paging_is_warned_of_at_once(pod, monkeypatch):
    traffic = iter([(0, 0), (0, 0), (GIB, GIB), (GIB, GIB)])
    monkeypatch.setattr(PagingSample, "swapped", lambda self: next(traffic))
    observer, warnings = observe(pod)
    observer.sample()
    snapshot = observer.finish(Run(), 0)
    assert [finding.id for finding in warnings] == ["memory.paging"] == list(alarms(snapshot))
    assert snapshot.run.swapped == 2 * GIB


def test_only_a_kill_during_the_run_is_an_out_of_memory_kill(pod):
    observer, _ = observe(pod)
    assert alarms(observer.finish(Run(), -signal.SIGKILL)) == {}
    pod.cgroup("memory.events", "oom_kill 5")
    assert alarms(observer.finish(Run(), -signal.SIGKILL))["run.killed"] == "fail"


def test_small_shared_memory_matters_only_to_a_job_with_workers(machine):
    observer, _ = observe(machine().mounts("/ /dev/shm rw - tmpfs shm rw,size=65536k"))
    snapshot = observer.finish(Run(), 0)
    assert alarms(snapshot) == {}
    assert alarms(replace(snapshot, run=Run(data_loader_workers=True))) == {"memory.shm": "warn"}
