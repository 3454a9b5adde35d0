"""Real programs whose calls are replayed under different settings."""

import sys

import psutil
import pytest

from cpudoctor.core.machine.detect import read_machine
from cpudoctor.core.machine.host import Host
from cpudoctor.core.plan.inference import Inference
from cpudoctor.model.snapshot import Snapshot
from cpudoctor.tune.candidates import Space
from cpudoctor.tune.runner import Runner
from cpudoctor.tune.trial import BASELINE, Setup, Trial
from cpudoctor.tune.workers import WorkerPool


@pytest.fixture
def pool(torch, write, tmp_path):
    made = []

    def make(source, inference=Inference()):  # noqa: B008
        space = Space(Snapshot(read_machine(Host())), {}, (), inference)
        command = [sys.executable, str(write("job.py", source))]
        runner = Runner(command, space, None, 600, lambda *_: None)
        runner.steps = 3
        made.append(WorkerPool(runner, space, Trial(BASELINE, 0.1, in_model=1), str(tmp_path)))
        return made[0]

    yield make
    made[0].keep_only([])


def test_recorded_calls_are_replayed_under_each_setting(pool, tmp_path):
    """A call takes 1,000 s for each thread and row on the program's clock, and grows its cache.
    The second process has inputs of another size."""
    workers = pool("""
        import os, time
        skipped, real = [0], time.perf_counter
        time.perf_counter = lambda: real() + skipped[0]
        import torch
        print(os.getpid(), file=open("pids", "a"), flush=True)
        class Model(torch.nn.Linear):
            def forward(self, x, cache):
                assert torch.is_inference_mode_enabled()
                skipped[0] += 1000 * torch.get_num_threads() * len(x)
                cache.append(x)
                return super().forward(sum(cache)) * (1.5 if torch.get_num_threads() == 3 else 1)
        torch.set_num_threads(4)
        model, cache, rows = Model(8, 8), [], len(open("pids").readlines())
        try:
            with torch.inference_mode():
                while True:
                    model(torch.randn(rows, 8), cache=cache)
        finally:
            open("saved", "w")
    """)
    threads = Setup(threads=4), Setup(threads=3), Setup(threads=5), Setup(threads=4)
    rounds = [workers.measure(setup, "", 200) for setup in threads]
    assert [round(trial.cost / 1000) for trial in rounds] == [4, 3, 5, 4]
    assert [trial.error for trial in rounds] == pytest.approx([0, 0.5, 0, 0], abs=1e-5)
    assert round(workers.measure(BASELINE, "", 200).cost / 1000) == 4
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    workers.keep_only([])
    assert list(map(psutil.pid_exists, pids)) == [False] * 2 and not (tmp_path / "saved").exists()


def test_an_engine_is_prepared_once_and_only_acts_in_its_own_rounds(pool, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    inference = Inference("onnxruntime")
    workers = pool(
        """
        import time
        skipped, real = [0], time.perf_counter
        time.perf_counter = lambda: real() + skipped[0]
        import torch
        class Slow(torch.nn.Linear):
            def forward(self, x):
                if not torch.compiler.is_compiling():
                    skipped[0] += 1000
                return super().forward(x)
        model = torch.nn.Sequential(Slow(8, 8), torch.nn.ReLU()).eval()
        with torch.no_grad():
            while True:
                model(torch.randn(4, 8))
        """,
        inference,
    )
    engine = Setup(boosts=("engine",), inference=inference)
    ready = workers.prepare(engine, "", 250)
    assert (ready.engines, ready.boosts_that_acted) == (("onnxruntime float32",), ("engine",))
    assert ready.error < 1e-5
    rounds = [workers.measure(setup, "", 200) for setup in (Setup(), engine, Setup(), engine)]
    assert [round(trial.cost / 1000) for trial in rounds] == [1, 0, 1, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in KiB")
def test_the_recorded_calls_do_not_count_as_the_programs_memory(pool):
    workers = pool("""
        import resource, torch
        class Model(torch.nn.Linear):
            def forward(self, x, cache):
                return super().forward(x)
        model, cache = Model(8, 8), torch.ones(100 << 20, dtype=torch.uint8)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(peak, file=open("peak", "w"), flush=True)
        with torch.no_grad():
            while True:
                model(torch.ones(1, 8), cache)
    """)
    trial = workers.measure(Setup(), "", 200)
    with open("peak") as file:
        assert trial.peak_memory == pytest.approx(int(file.read()) << 10, abs=80 << 20)
