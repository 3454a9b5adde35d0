"""What the profiler records in its own process: steps, modules, and the findings on them."""

import json
import threading
from collections import Counter
from dataclasses import replace

import pytest
import rigs
from profiles import profile, record, roofs, total

from cpudoctor.inside.profiler import recorder
from cpudoctor.profiling.analysis import DATA, analyse
from cpudoctor.profiling.findings import advise
from cpudoctor.profiling.recording import read_recording

if rigs.HAVE_TORCH:
    import models
    import torch
    from torch import nn

pytestmark = pytest.mark.usefixtures("torch")


def train(model, steps=4, accumulate=1, optimizers=1, **options):
    weights = list(model.parameters())
    made = [torch.optim.AdamW(weights[n::optimizers], **options) for n in range(optimizers)]
    for _ in range(steps):
        for _ in range(accumulate):
            nn.MSELoss()(
                model(torch.ones(2, 8, dtype=torch.long)), torch.ones(2, 8, 512)
            ).backward()
        for optimizer in made:
            optimizer.step()
            optimizer.zero_grad()


def infer(model, x, steps=3):
    with torch.no_grad():
        for _ in range(steps):
            model(x)


def found(result):
    return {finding.id: finding for finding in advise(result)}


@pytest.mark.parametrize(("accumulate", "optimizers"), [(1, 1), (3, 1), (1, 2)])
def test_optimizer_steps_without_loading_and_warm_up(accumulate, optimizers):
    result = profile(lambda: train(models.Language(), 4, accumulate, optimizers))
    assert (result.program.step_kind, result.program.steps) == ("optimizer", 3)
    assert total(result, "addmm", "calls") == 3 * accumulate * 2
    assert not {"uniform_", "randn"} & {row.name for row in result.ops}
    assert {row.name for row in result.phases} == {
        "forward",
        "backward",
        "optimizer",
        "other",
        "outside",
    }


def test_backward_operators_belong_to_their_modules():
    result = profile(lambda: train(models.Language(), 2))
    flops = {row.name: row.flops for row in result.modules}
    assert flops["Language.head"] == 3 * 2 * 16 * 256 * 512
    assert flops["Language"] > flops["Language.body"] + flops["Language.head"]


def test_two_models_and_a_loss_make_one_step():
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.ones(1, 4)
    result = profile(lambda: [nn.L1Loss()(second(first(x)), x) for _ in range(5)])
    assert (result.program.step_kind, result.program.steps, total(result, "addmm", "calls")) == (
        "forward",
        4,
        8,
    )


def test_a_model_that_is_called_on_other_threads():
    model, x = nn.Linear(4, 4), torch.ones(1, 4)

    def serve():
        for _ in range(3):
            thread = threading.Thread(target=model, args=(x,))
            thread.start()
            thread.join()

    assert total(profile(serve), "addmm", "calls") == 2


def test_memory_follows_the_shapes_and_not_the_steps(monkeypatch):
    model = models.Language()
    few, many = (record(lambda n=n: train(model, n)) for n in (3, 30))
    assert few["operators"]
    assert [len(row["cells"]) for row in few["operators"]] == [
        len(row["cells"]) for row in many["operators"]
    ]
    monkeypatch.setattr(recorder, "MOST_CELLS", 10)
    result = profile(lambda: [torch.ones(n) for n in range(100)])
    assert len(result.ops) == 12 and total(result, "ones", "calls") == 100


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_observing_changes_neither_kernels_nor_bits(mode):
    encoder = nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True).eval()
    network, lstm, x = models.resnet((1,)), nn.LSTM(32, 32), torch.randn(2, 10, 32)
    image, results = torch.randn(2, 3, 32, 32), []

    def work():
        with getattr(torch, mode)(), torch.autograd.profiler.profile() as seen:
            results.append([encoder(x), lstm(x)[0], network(image)])
        heavy = ("mkldnn", "_flash", "_fwd", "_slow_conv")
        results.append(
            {
                event.name
                for event in seen.function_events
                if any(word in event.name for word in heavy)
            }
        )

    work()
    record(work)
    assert results[1] == results[3] and len(results[1]) >= 3
    assert all(map(torch.equal, results[0], results[2]))


def test_the_block_leaves_nothing_behind():
    before = nn.Module.__call__, torch.optim.Optimizer.__init__
    with pytest.raises(ZeroDivisionError):
        record(lambda: 1 / 0)
    assert (nn.Module.__call__, torch.optim.Optimizer.__init__) == before
    assert torch._C._len_torch_dispatch_stack() == 0


def test_verdicts():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    verdicts = {
        rows: next(r.verdict for r in profile(lambda n=rows: infer(model, torch.ones(n, 1024)), peak=1e11, ram=1e9).ops if r.name == "addmm")
        for rows in (1, 512)
    }  # fmt: skip
    assert verdicts == {1: "memory-bound", 512: "compute-bound"}
    assert (
        profile(lambda: infer(nn.Linear(2, 2), torch.ones(1, 2))).total.verdict == "overhead-bound"
    )


@pytest.mark.parametrize(
    ("options", "expected"), [({}, True), ({"foreach": True}, True), ({"fused": True}, False)]
)
def test_an_unfused_optimizer(options, expected):
    finding = found(profile(lambda: train(models.Language(), 2, **options))).get(
        "profile.unfused-optimizer"
    )
    assert bool(finding) == expected
    assert (
        not finding
        or f"{__file__}:{train.__code__.co_firstlineno + 2}, give AdamW fused=True" in finding.fix
    )


@pytest.mark.parametrize("fault", ["misaligned", "non-contiguous", "denormal"])
def test_slow_weights_and_their_fixes(fault):
    model, x = nn.Sequential(nn.Linear(256, 256)), torch.ones(1, 256)

    def faults():
        return {
            id: f
            for id, f in found(profile(lambda: infer(model, x))).items()
            if id.endswith("weights")
        }

    assert not faults()
    if fault == "misaligned":
        models.misalign(model)
    else:
        model[0].weight.data = (
            torch.full((256, 256), 1e-40) if fault == "denormal" else torch.ones(256, 512)[:, ::2]
        )
    (finding,) = faults().values()
    assert finding.id == f"profile.{fault}-weights" and "Sequential.0" in finding.evidence
    try:
        exec(finding.fix.partition("add: ")[2], {"model": model, "torch": torch})
        assert not faults()
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(("speed", "expected"), [(0.1, True), (4, False)])
def test_half_precision_is_judged_by_its_peak(speed, expected):
    def work():
        with torch.autocast("cpu", torch.bfloat16):
            infer(nn.Linear(64, 64), torch.ones(8, 64))

    finding = found(profile(work, bfloat16=1e11 * speed)).get("profile.emulated-half")
    assert bool(finding) == expected
    assert (
        not finding
        or f":{work.__code__.co_firstlineno + 1}, give autocast enabled=False" in finding.fix
    )


def with_times(results, seconds, **facts):
    """The recording of a program whose operators took these times in all, and nothing else any."""
    for operator in results["operators"]:
        for cell in operator["cells"]:
            cell[3] = seconds.get(operator["name"], 1e-9)
    facts = {
        "seconds": sum(seconds.values()),
        "own_seconds": 0,
        "usage": [],
        "call_seconds": 1e-6,
        **facts,
    }
    return analyse(read_recording(json.loads(json.dumps({**results, **facts}))), roofs())


def test_findings_are_ranked_and_a_sound_program_gets_none():
    class Model(nn.Linear):
        def forward(self, x):
            self.weight[:512].T.contiguous()
            return super().forward(x)

    model, x = Model(4096, 2048), torch.ones(1, 4096)
    results = record(lambda: infer(model, x))
    assert advise(with_times(results, {"addmm": 0.008})) == []
    slow = with_times(results, {"addmm": 0.05, "clone": 0.02}, usage=[[150_000, 0.01, 0.1]])
    ranked = advise(slow)
    assert [a.id for a in ranked] == [
        "profile.thin-matmul",
        "profile.layout-conversions",
        "profile.allocator-churn",
    ]
    assert [round(a.saves_seconds, 4) for a in ranked] == [0.0216, 0.01, 0.0035]
    assert Counter(a.status for a in ranked) == {"warn": 3}


def test_waiting_for_data_is_a_row_and_its_operators_are_not_the_models():
    class Data(torch.utils.data.Dataset):
        __len__ = lambda _: 8  # noqa: E731
        __getitem__ = lambda _, index: torch.ones(4).sin()  # noqa: E731

    model = nn.Linear(4, 4)
    loader = torch.utils.data.DataLoader(Data(), 2)
    result = profile(lambda: [model(batch) for batch in loader])
    assert total(result, DATA, "seconds") > 0 and "sin" not in {row.name for row in result.ops}
    starved = replace(
        result, program=replace(result.program, data_seconds=result.total.seconds / 2)
    )
    assert "num_workers=2" in found(starved)["profile.starved-loader"].fix
