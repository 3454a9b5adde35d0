"""An engine keeps one copy of the weights, and no write is lost for that."""

import mmap
import signal
import sys
import threading
import time

import pytest
import torch
from engines import Net, agree, graphs, pair, running, said
from torch import nn

from cpudoctor.core.machine.usage import anonymous_memory
from cpudoctor.inside.boosts.engines import autotune, background, host, onnxruntime
from cpudoctor.inside.boosts.weights import file_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads the page tables")


def mapped(values, path, offset=0):
    path.write_bytes(bytes(offset) + values.detach().numpy().tobytes())
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=values.dtype, offset=offset).view(values.shape)


def resident_share(tensor):
    first, count = tensor.data_ptr() // mmap.PAGESIZE, tensor.nbytes // mmap.PAGESIZE
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        file.seek(8 * first)
        return sum(top >> 7 for top in file.read(8 * count)[7::8]) / count


@pytest.fixture
def alone(monkeypatch):
    """The test runner has threads of its own, which write to no weight."""
    frames, runners = sys._current_frames, set(sys._current_frames()) - {threading.get_ident()}
    others = lambda: {t: frame for t, frame in frames().items() if t not in runners}  # noqa: E731
    monkeypatch.setattr(sys, "_current_frames", others)


@pytest.mark.usefixtures("alone")
def test_only_unwritten_pages_are_given_back_and_none_while_another_thread_runs(tmp_path):
    expected = torch.randn(64, 1024)
    weight = mapped(expected, tmp_path / "weights")
    for each in (weight, expected):
        each[::4] = 7
    assert torch.equal(weight, expected)
    done = threading.Event()
    (other := threading.Thread(target=done.wait)).start()
    file_pages.give_back_file_pages([weight])
    done.set(), other.join()
    assert resident_share(weight) == 1
    file_pages.give_back_file_pages([weight, expected])
    assert resident_share(weight) <= 0.25 and torch.equal(weight, expected)


@pytest.mark.usefixtures("alone")
def test_pages_go_while_they_are_being_read_but_not_under_a_users_signal_handler(tmp_path):
    weight = mapped(torch.ones(64, 1024), tmp_path / "weights")
    weight[0] = 7

    def read():
        total, deadline = float(weight.sum()), time.monotonic() + 30
        while resident_share(weight) > 0.1 and time.monotonic() < deadline:
            time.sleep(0.01)
        return total, resident_share(weight) <= 0.1

    assert file_pages.while_giving_back([weight], read) == (70 * 1024, True)
    before = signal.signal(signal.SIGUSR1, lambda *_: weight.zero_())
    try:
        assert file_pages.while_giving_back([weight], weight.sum) == 70 * 1024
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert resident_share(weight) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_openvino_keeps_half_precision_weights_narrow(boosts, monkeypatch, dtype):
    if not boosts.booster.context.machine.isa.get("avx2"):
        pytest.skip("OpenVINO needs AVX2 for that")
    made, first_run = [], background._first_run
    monkeypatch.setattr(
        background, "_first_run", lambda c, *r: made.append(c()) or first_run(c, *r)
    )
    layers = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(16))).to(dtype)
    plain, model = pair(layers, "openvino", precision="float32")
    agree(plain, model, 1e3 * torch.randn(1, 2048).to(dtype), tolerance=0.05)
    # In float32 they would take 256 MiB.
    assert running() and made[0].memory < 200 << 20


@pytest.mark.usefixtures("alone")
def test_a_checkpoint_is_not_held_beside_its_int8_copy(monkeypatch, tmp_path):
    monkeypatch.setattr(autotune, "_OWN_COPY", -1)
    plain, model = pair(nn.Sequential(Net(width=512), nn.LayerNorm(512)), precision="int8")
    weight = model[0].body[0].weight
    weight.data = mapped(weight, tmp_path / "weights")
    x = torch.randn(4, 512)
    agree(plain, model, x, calls=25, tolerance=0.1)
    assert running() == [("", "onnxruntime", "int8")] and resident_share(weight) < 0.1
    for each in (plain, model):
        each[0].body[0].weight.data[100:200] *= -1
    agree(plain, model, x, tolerance=0.1)


def test_onnx_runtime_borrows_weights_that_are_not_aligned(monkeypatch, tmp_path):
    monkeypatch.setattr(onnxruntime, "_SMALL_MODEL", 0)
    compile, grown = onnxruntime.OnnxRuntime._compile, {}

    def measured(engine, graph, variant, *rest):
        before, compute = anonymous_memory(), compile(engine, graph, variant, *rest)
        grown[variant.recipe] = anonymous_memory() - before
        return compute

    monkeypatch.setattr(onnxruntime.OnnxRuntime, "_compile", measured)
    plain, model = pair(nn.Sequential(nn.Embedding(4096, 2048), nn.Linear(2048, 4096)))
    for at, layer in enumerate(model):
        layer.weight.data = mapped(layer.weight, tmp_path / str(at), offset=2)
    agree(plain, model, torch.tensor([[1, 4000, 7]]))
    assert running() and not said() and grown[""] < 16 << 20


def test_a_small_gain_is_not_worth_a_copy(boosts, monkeypatch):
    boosts.clock.seconds["onnxruntime float32"] = 0.9 * boosts.clock.seconds[None]
    for copies in (0, 1):
        monkeypatch.setattr(autotune, "_copies", lambda *_, copies=copies: copies)
        agree(*pair(Net()), torch.randn(3, 16), calls=12)
    assert ["engine" in graph for graph in graphs()] == [True, False]
    assert "worth its copy of the weights" in said()


def test_a_copy_is_not_held_against_an_engine_if_it_replaces_another_boosts(boosts, monkeypatch):
    boosts.clock.seconds["onnxruntime float32"] = 0.9 * boosts.clock.seconds[None]
    monkeypatch.setattr(autotune, "_SMALL_MODEL", 0)
    monkeypatch.setattr(
        background.Candidate, "memory", property(lambda _: 2048, lambda *_: None), False
    )
    plain, model = pair(Net())
    for weight in (model.body[0].weight, model.body[2].weight):
        boosts.store.copy(model, id(weight), "packed", [weight], weight.clone)
    agree(plain, model, torch.randn(3, 16), calls=12)
    assert running() and not boosts.store.size


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_engine_gives_only_the_new_rows_of_a_half_precision_cache(monkeypatch, engine, dtype):
    def step(self, x, cache):
        cache = torch.cat([cache, self.body(x)], -2)
        return (x @ cache.transpose(1, 2)).softmax(-1) @ cache, cache

    added = []
    counted = lambda *given: added.append(given[1].shape) or host._appended(*given)  # noqa: E731
    monkeypatch.setitem(host._OWN, "appended", counted)
    plain, model = pair(Net(step).to(dtype), engine, precision="float32")
    x = torch.randn(2, 1, 16).to(dtype)
    for length in (3, 4, 9):
        cache = torch.randn(2, length, 16).to(dtype)
        agree(plain, model, x, cache, tolerance=0.05)
        assert torch.equal(torch.no_grad()(model)(x, cache)[1][:, :length], cache)
    assert set(added) == {(2, 1, 16)}
