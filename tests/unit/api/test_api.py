"""The Python API, where it needs neither torch nor a process of its own."""

import logging
import os
import time

import psutil
import pytest
from machines import GIB

import cpudoctor
from cpudoctor.api import base, memory, setup
from cpudoctor.core.machine.host import Host


@pytest.mark.parametrize(
    ("call", "error"),
    [
        *((lambda n=n: cpudoctor.apply_env(n), ValueError) for n in (0, -1, 10**9)),
        *((lambda n=n: cpudoctor.init(n), TypeError) for n in ("4", 2.0, True)),
        (lambda: cpudoctor.apply_env(2, "busy"), ValueError),
        (lambda: cpudoctor.init(interop_threads=0), ValueError),
        (lambda: cpudoctor.init(model_kind="audio"), ValueError),
        *(
            (lambda n=n: cpudoctor.start_mem_monitor(n), ValueError)
            for n in (0, float("nan"), 1e99)
        ),
        (lambda: cpudoctor.suspend_mem_monitor("x"), TypeError),
    ],
)
def test_a_bad_argument_raises_before_anything_changes(call, error):
    before = dict(os.environ)
    with pytest.raises(error):
        call()
    assert dict(os.environ) == before


def test_a_failed_detection_falls_back(monkeypatch):
    for module in (base, setup, memory):
        monkeypatch.setattr(module, "Host", lambda: 1 / 0)
    assert cpudoctor.physical_cores() == os.cpu_count() and "Cores:" in cpudoctor.report()
    assert cpudoctor.apply_env() == {} and cpudoctor.mem_report()["available_mb"] is None


def test_physical_cores():
    assert cpudoctor.physical_cores() == psutil.cpu_count(logical=False)


@pytest.fixture
def pod(machine, monkeypatch):
    limited = machine().cgroup("memory.max", 8 * GIB).cgroup("memory.current", GIB)
    monkeypatch.setattr(memory, "Host", lambda: Host(str(limited.root)))
    return limited


def test_mem_report_keeps_within_the_cgroup(pod):
    figures = cpudoctor.mem_report()
    assert figures["available_mb"] == 7 * 1024
    assert figures["rss_mb"] == pytest.approx(psutil.Process().memory_info().rss / 2**20, rel=0.1)


def test_the_monitor_logs_and_raises_each_alarm_once(pod, caplog):
    def three_more_lines():
        goal = len(caplog.records) + 3
        while len(caplog.records) < goal:
            assert monitor.running
            time.sleep(0.01)
        return [record.message for record in caplog.records if record.levelno == logging.WARNING]

    with caplog.at_level(logging.INFO, "cpudoctor"), cpudoctor.start_mem_monitor(0.01) as monitor:
        assert three_more_lines() == []
        os.replace(
            pod.cgroup("next", 8 * GIB).root / "sys/fs/cgroup/next",
            pod.root / "sys/fs/cgroup/memory.current",
        )
        three_more_lines()
        assert len(three_more_lines()) == 1
    assert not monitor.running and "available RAM 7,168 MB, swap used 0 MB" in caplog.text


def test_suspending_one_monitor_or_all():
    first, *others = (cpudoctor.start_mem_monitor() for _ in range(3))
    cpudoctor.suspend_mem_monitor(first)
    assert [monitor.running for monitor in (first, *others)] == [False, True, True]
    cpudoctor.suspend_mem_monitor()
    cpudoctor.suspend_mem_monitor()
    assert not any(monitor.running for monitor in others)
