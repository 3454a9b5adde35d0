"""The Python API. What changes the process runs in a process of its own."""

import logging
import os
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import pythons
import rigs
from machines import GIB

import cpudoctor
from cpudoctor.api import base, memory, precision, setup, tensors
from cpudoctor.core.machine.host import Host
from cpudoctor.core.machine.topology import Machine


@pytest.fixture
def script(two_cpus):
    def run(code, *flags, python=sys.executable, **env):
        return pythons.run(python, f"import cpudoctor\n{code}", *flags, env=env, under=two_cpus)

    return run


@pytest.fixture
def torch(torch):
    import torch

    return torch


def test_every_public_name_loads_without_torch_or_typer_and_is_documented(script):
    code = "print(all(getattr(cpudoctor, n).__doc__ for n in cpudoctor.__all__)); cpudoctor.report()\nimport sys; print({'torch', 'numpy', 'typer'} & set(sys.modules))"
    assert script(code).stdout == "True\nset()\n"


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


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        ("", {}, "2 None None"),
        ("", {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}, "1 1 None"),
        ("1, 'Passive'", {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}, "1 None PASSIVE"),
    ],
)
def test_apply_env(script, arguments, env, expected):
    code = f"v = cpudoctor.apply_env({arguments})\nassert v == cpudoctor.apply_env()\nprint(*map(v.get, ('OMP_NUM_THREADS', 'MKL_NUM_THREADS', 'OMP_WAIT_POLICY')))"
    assert script(code, "-W", "error", **env).stdout == expected + "\n"


def test_apply_env_names_the_line_that_is_too_late(script, fake_torch):
    assert (
        "apply_env() at <string>:3 is too late for torch"
        in script("import torch\ncpudoctor.apply_env()").stderr
    )
    assert script("cpudoctor.apply_env()\nimport torch\ncpudoctor.apply_env()").stderr == ""


def test_a_count_from_apply_env_holds_under_run(doctor, fake_torch, two_cpus):
    code = f"import cpudoctor; cpudoctor.apply_env(1); {pythons.THREADS}"
    result = doctor("run", "--", sys.executable, "-c", code, under=two_cpus)
    assert result.out == "1\n" and "WARN" not in result.err


def test_a_failed_detection_falls_back(monkeypatch):
    for module in (base, setup, memory):
        monkeypatch.setattr(module, "Host", lambda: 1 / 0)
    assert cpudoctor.physical_cores() == os.cpu_count() and "Cores:" in cpudoctor.report()
    assert cpudoctor.apply_env() == {} and cpudoctor.mem_report()["available_mb"] is None


def test_physical_cores():
    assert cpudoctor.physical_cores() == psutil.cpu_count(logical=False)


INIT_TWICE = """
import torch
text = cpudoctor.init(1)
assert text == cpudoctor.report() and "oneDNN:           on" in text
first = torch.get_num_threads(), torch.get_num_interop_threads()
cpudoctor.init(model_kind="IMG", interop_threads=7)
print(*first, torch.get_num_threads(), torch.get_float32_matmul_precision())
"""


def test_init_twice(script, torch):
    relaxed = base.this_machine().isa["amx_fp16"]
    assert script(INIT_TWICE, "-W", "error").stdout == f"1 1 2 {'high' if relaxed else 'highest'}\n"


def test_init_never_aborts_torch_2_0(script, torch):
    code = "cpudoctor.init()\ncpudoctor.init(interop_threads=3)\nimport torch\nprint(torch.get_num_interop_threads())"
    assert (
        script(code, python=rigs.path("torch20/bin/python"), PYTHONPATH=str(rigs.REPO)).stdout
        == "1\n"
    )


def test_matmul_precision_is_relaxed_with_amx_fp16(torch, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "set_float32_matmul_precision", calls.append)
    for has in (False, True):
        monkeypatch.setattr(setup, "this_machine", lambda has=has: Machine(isa={"amx_fp16": has}))
        setup._relax_matmul(torch)
    assert calls == ["high"]


def test_autocast(torch):
    native = base.this_machine().isa["bf16"]
    assert cpudoctor.recommended_autocast() == (torch.bfloat16 if native else torch.float32)

    def product():
        return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype

    assert cpudoctor.autocast()(product)() == cpudoctor.recommended_autocast()
    assert cpudoctor.autocast(torch.bfloat16, enabled=False)(product)() == torch.float32
    with cpudoctor.autocast(torch.bfloat16), cpudoctor.autocast(torch.float32):
        assert product() == torch.bfloat16
    with pytest.raises(ValueError):
        cpudoctor.autocast(torch.int8)


def test_bfloat16_is_recommended_with_native_support(torch, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert precision._native_bfloat16.__wrapped__()


@pytest.mark.parametrize(
    ("cpus", "shm", "workers"), [(8, GIB, 2), (2, GIB, 1), (1, GIB, 0), (8, 64 << 20, 0)]
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_fast_loader_workers(torch, monkeypatch, cpus, shm, workers):
    monkeypatch.setattr(tensors, "this_machine", lambda: Machine(logical_cpus=cpus))
    monkeypatch.setattr(
        tensors.shutil, "disk_usage", lambda _: SimpleNamespace(total=shm, free=shm)
    )
    loader = cpudoctor.fast_loader(range(70), prefetch_factor=3)
    assert (loader.num_workers, loader.persistent_workers, loader.pin_memory) == (
        workers,
        bool(workers),
        False,
    )
    assert [len(batch) for batch in loader] == [32, 32, 6]


def test_fast_loader_takes_what_dataloader_takes(torch):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    def batches(*arguments, **keywords):
        return [torch.as_tensor(b).tolist() for b in cpudoctor.fast_loader(*arguments, **keywords)]

    assert batches(Stream(), 3) == [[0, 1, 2], [3, 4]]
    assert batches(range(5), batch_sampler=[[4, 0], [1]]) == [[4, 0], [1]]
    assert batches(range(2), None, num_workers=0) == [0, 1]
    with pytest.raises(ValueError):
        cpudoctor.fast_loader(range(5), 2, batch_sampler=[[0]])


def test_make_contiguous(torch):
    model = torch.nn.Module()
    model.twisted = model.tied = torch.nn.Parameter(torch.arange(6.0).view(2, 3).t())
    model.conv = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    model.lazy = torch.nn.LazyLinear(2)
    model.encoder = torch.nn.Parameter(torch.ones(2, 3))
    model.decoder = torch.nn.Parameter(model.encoder.data.t())
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    model.register_buffer("expanded", torch.ones(1, 3).expand(9, 3))
    model.register_buffer("sliced", torch.arange(6)[::2])
    twisted, strides = model.twisted, model.conv.weight.stride()

    assert cpudoctor.make_contiguous_(model) is model
    assert (
        model.tied is twisted
        and twisted.is_contiguous()
        and twisted.tolist() == [[0, 3], [1, 4], [2, 5]]
    )
    assert model.sliced.is_contiguous() and model.sparse.is_sparse
    assert (model.conv.weight.stride(), model.expanded.stride()) == (strides, (0, 1))
    assert model.decoder.data_ptr() == model.encoder.data_ptr()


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


def test_a_monitor_speaks_without_logging_and_lets_python_exit(script):
    done = script("cpudoctor.start_mem_monitor(1000).stop(); cpudoctor.start_mem_monitor(1000)")
    assert done.stdout == "" and done.stderr.startswith("cpudoctor: RSS ")


def test_check_returns_data_that_displays_as_text(monkeypatch, fake_torch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "<script>")
    findings = cpudoctor.check()
    (found,) = [finding for finding in findings if finding.id == "env.malformed"]
    assert isinstance(found, cpudoctor.Finding) and found.status == "warn"
    assert "&lt;script&gt;" in findings._repr_html_() and "<script>" not in findings._repr_html_()
    assert "WARN  env.malformed" in repr(findings)
