"""A stored graph starts warm, and is used only where a new trace would give the same one."""

import enum
import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engines import Net, agree, graphs, pair, running, runs_in_an_engine, wait_for_preparation
from patches import LIBRARY, PATCHES, library
from torch import nn

from cpudoctor.core.plan.inference import Inference
from cpudoctor.inside.boosts.engines import reference, stored
from cpudoctor.inside.boosts.engines.autotune import GraphTuner
from cpudoctor.inside.boosts.engines.backend import Backend
from cpudoctor.inside.boosts.engines.frames import guards
from cpudoctor.inside.boosts.engines.graph import Graph
from cpudoctor.inside.boosts.engines.lowering.tracer import Tracer
from cpudoctor.inside.boosts.outcomes import outcomes
from cpudoctor.inside.tap.torch_compat import private

X = torch.linspace(-2, 2, 3 * 256).reshape(3, 256)
posix = pytest.mark.skipif(sys.platform == "win32", reason="it changes a folder's mode")


def start(make, *inputs, engine="onnxruntime", **options):
    """Runs a new model with the same weights, and gives whether its graph was a stored one."""
    torch.manual_seed(0)
    plain, model = pair(make(), engine, **options)
    agree(plain, model, *inputs or [X], calls=20, tolerance=0.1 if options else 2e-5)
    assert graphs()[-1]["speedup"]
    return graphs()[-1]["from_store"]


def net(step=None):
    return lambda: Net(step, width=256)


def as_under_run(boosts, make, seconds):
    """A plain model and one that nobody waits for, whose calls take so long in torch."""
    boosts.budget.at_once, boosts.clock.seconds[None] = False, seconds
    plain, model = (torch.manual_seed(0) and make() for _ in range(2))
    boosts.booster.turn_on(["engine"], True, Inference("onnxruntime"), [model])
    return plain, model


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_second_start_has_no_trace_no_race_and_no_check(boosts, monkeypatch, precision):
    def make():
        return nn.Sequential(Net(width=256), nn.LayerNorm(256))

    boosts.clock.seconds[f"openvino {precision or 'float32'}"] = 1e-5
    assert not start(make, engine="auto", precision=precision)
    boosts.clock.timed.clear()
    monkeypatch.setattr(Tracer, "lower", None), monkeypatch.setattr(reference, "expected", None)
    assert start(make, engine="auto", precision=precision) and not boosts.clock.timed
    assert running() == [("", "openvino", precision or "float32")] * 2


def test_under_run_the_first_call_is_the_engines(boosts):
    start(net())
    plain, model = as_under_run(boosts, net(), 1e-3)
    agree(plain, model, X, calls=1)
    assert graphs()[-1]["from_store"]


def test_a_graph_that_lost_to_torch_is_not_loaded_for_a_short_run(boosts):
    boosts.clock.seconds["onnxruntime float32"] = 1
    torch.manual_seed(0), agree(*pair(net()()), X)
    agree(*as_under_run(boosts, net(), 1e-3), X, runs=False)
    assert len(graphs()) == 1
    assert any("did not beat torch" in reason.text for _, reason in outcomes().reasons)


@pytest.fixture
def loads(boosts, monkeypatch):
    """Whether a whole run, whose calls take so long in torch, loads the stored graph."""
    endings, read = [], Graph.from_json
    monkeypatch.setattr("atexit.register", endings.append)
    start(net())

    def run(seconds, calls, delay=0.1):
        def load(*arguments):
            boosts.clock.elapsed += delay
            return read(*arguments)

        monkeypatch.setattr(Graph, "from_json", load)
        stored._measured.cache_clear(), endings.clear(), outcomes().acted.clear()
        before = len(graphs())
        agree(*as_under_run(boosts, net(), seconds), X, calls=calls, runs=None)
        [end() for end in endings]
        return len(graphs()) > before

    return run


@pytest.mark.parametrize(("delays", "is_loaded_again"), [([9], False), ([0.1, 9], True)])
def test_the_quickest_warm_start_shows_what_loading_costs(
    boosts, monkeypatch, loads, delays, is_loaded_again
):
    boosts.clock.seconds["onnxruntime float32"] = 0.2 / graphs()[-1]["speedup"]
    timed = [lambda name, call: boosts.clock.time(name, call)[0]]
    monkeypatch.setattr("cpudoctor.inside.engine_calls.observers", lambda: timed)
    assert all(loads(0.2, 3, delay) for delay in delays)
    assert loads(0.2, 3) == is_loaded_again


def test_a_stored_graph_is_not_loaded_for_a_command_that_is_too_short_for_it(loads):
    # Nothing is known of the first run. The last goes on for much longer than the one before.
    assert [loads(1e-9, 1), loads(1e-9, 4)] == [True, False]
    assert any("loading its stored graph" in reason.text for _, reason in outcomes().reasons)
    assert loads(1, 3) and graphs()[-1]["from_store"]


def test_the_advice_to_tune_has_the_users_own_options(boosts):
    boosts.budget.at_once, model = False, net()()
    boosts.booster.turn_on(["engine"], True, Inference("openvino", "int8", 0.02), [model])
    boosts.clock.seconds[None] = 0.6
    for has_advice in (False, False, True):
        torch.no_grad()(model)(X)
        reason = max((reason for _, reason in outcomes().reasons), key=lambda one: one.rank)
        assert bool(reason.fix) == has_advice
    assert "tune --engine openvino --precision int8 --tolerance 0.02 -- COMMAND" in reason.fix


def test_other_weights_and_other_lengths_suit_a_stored_graph():
    def make():
        return nn.Sequential(nn.Embedding(9, 16), Net())

    assert not start(make, torch.tensor([[1, 2, 3]]))
    agree(*pair(make()), torch.tensor([[4, 5, 6, 7, 8]]))
    assert graphs()[-1]["from_store"] and len(running()) == 2


@pytest.mark.parametrize("what", PATCHES)
def test_code_that_a_later_start_patches_before_its_first_call(monkeypatch, what):
    lib = library(monkeypatch)

    def make():
        return nn.Sequential(lib.Block()).eval()

    assert not start(make)
    with monkeypatch.context() as patching:
        patching.setattr(*PATCHES[what](lib))
        assert not start(make)
    assert start(make)


class Mode(enum.Enum):
    ONE, OTHER = 1, 2


def with_attribute(value):
    model = Net(lambda self, x: self.body(x) * (1 if self.scale == 2 else -1), width=256)
    model.scale = value
    return model


def with_closure(factor):
    class Model(Net):
        def forward(self, x):
            return self.body(x) * factor

    return Model(width=256)


def with_class_constant(value):
    class Model(Net):
        factor = value

        def forward(self, x):
            return self.body(x) * type(self).factor

    return Model(width=256)


def with_enum(mode):
    return Net(lambda self, x: self.body(x) * (1 if mode is Mode.ONE else -1), width=256)


def with_hook(factor):
    torch.utils.hooks.RemovableHandle.next_id = 10**6  # as it is the same in each new process
    model = Net(width=256)
    factor and model.body[1].register_forward_hook(lambda _, __, result: result * factor)
    return model


def with_layer(kind):
    model = Net(width=256)
    model.body[1] = kind()
    return model


def with_variable(value):
    os.environ["SIGN"] = value
    return Net(lambda self, x: self.body(x) * int(os.environ.get("SIGN", "1")), width=256)


def with_order(names):
    def step(self, x):
        for layer in self.table.values():
            x = layer(x)
        return x

    model = Net(step, width=256)
    model.table = {name: getattr(model.body, name) for name in names}
    return model


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (with_attribute, 2.0, 3.0),
        (with_closure, 2.0, 3.0),
        (with_class_constant, 2.0, 3.0),
        (with_enum, Mode.ONE, Mode.OTHER),
        (with_hook, None, 2.0),
        (with_hook, 2.0, 3.0),
        (with_layer, nn.ReLU, nn.Tanh),
        (with_variable, "1", "-1"),
        (with_order, "01", "10"),
    ],
)
def test_a_start_with_another_setting_gets_another_graph(monkeypatch, make, first, second):
    monkeypatch.setenv("SIGN", "1")
    found = [start(lambda value=value: make(value)) for value in (first, second, first, second)]
    assert found == [False, False, True, True]


def test_a_result_that_dynamo_takes_for_a_constant_is_not_stored():
    factors = [2.0]
    factor = torch.compiler.assume_constant_result(lambda: factors[0])
    for _ in range(2):
        assert not start(net(lambda self, x: self.body(x) * factor()))
        factors[0] += 1
    assert "marked as having a constant result" in graphs()[-1]["not_stored"]


def test_a_setting_that_dynamo_folds_is_guarded():
    pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    distributed = torch.distributed
    make = net(lambda self, x: self.body(x) * (2 if distributed.is_initialized() else 1))
    assert not start(make)
    distributed.init_process_group("fake", rank=0, world_size=2, store=distributed.HashStore())
    try:
        assert not start(make)
    finally:
        distributed.destroy_process_group()
    assert start(make)


def test_an_edit_to_the_source_or_another_release_ends_a_stored_graph(monkeypatch, tmp_path):
    def make(text):
        (path := tmp_path / "layers.py").write_text(text)
        lib = library(monkeypatch, "layers", compile(text, str(path), "exec"))
        lib.__file__ = str(path)
        sys.modules["torch._dynamo.symbolic_convert"]._import_module.cache_clear()
        return nn.Sequential(lib.Block()).eval()

    edits = [LIBRARY, LIBRARY, LIBRARY.replace("x * 3", "x * 4"), LIBRARY + "# upgraded\n"]
    assert [start(lambda text=text: make(text)) for text in edits] == [False, True, False, False]
    monkeypatch.setattr(stored, "_release", lambda: "a later one")
    assert not start(lambda: make(edits[-1]))


def test_a_damaged_entry_is_rebuilt(tmp_path):
    start(net())
    for file in (tmp_path / "cache" / "graphs").iterdir():
        file.write_text(file.read_text().replace("Relu", "Tanh"))
    assert [start(net()), start(net())] == [False, True]


@posix
@pytest.mark.parametrize("place", ["cache", "cache/graphs", "cache/graphs/*"])
@pytest.mark.parametrize("mode", [0o775, 0o757])
def test_no_graph_is_loaded_that_another_user_could_have_written(tmp_path, place, mode):
    start(net())
    next(tmp_path.glob(place)).chmod(mode)
    assert not start(net())
    assert "*" in place or f"could write to {tmp_path / place}" in graphs()[-1]["not_stored"]


@posix
def test_no_graph_is_loaded_from_another_users_folder(monkeypatch):
    start(net())
    monkeypatch.setattr(os, "getuid", (os.getuid() + 1).__int__)
    assert not start(net())


def test_a_torch_that_cannot_store_graphs_says_so(monkeypatch):
    monkeypatch.setattr(private, "tensor_guards", None)
    assert [start(net()), start(net())] == [False, False]
    assert graphs()[-1]["not_stored"] == "this torch cannot store graphs"


def test_a_guard_of_a_new_kind_leaves_the_graph_to_dynamos_own_and_the_weights_free(monkeypatch):
    monkeypatch.setattr(guards.Guards, "_translate", None)
    plain, model = pair(net()())
    gc.disable()
    try:
        agree(plain, model, X)
        counts = list(map(weakref.getweakrefcount, model.parameters()))
    finally:
        gc.enable()
    assert not any(counts) and "a guard is new" in graphs()[-1]["not_stored"]


def test_a_graph_that_looks_up_bytes_as_os_environ_does_is_stored():
    make = net(lambda self, x: self.body(x) * (2 if b"KEY" in self.table else 1))
    with_table = lambda: (model := make(), setattr(model, "table", {}))[0]  # noqa: E731
    assert [start(with_table), start(with_table)] == [False, True]


def test_the_parts_of_a_model_start_warm_too(boosts):
    make = net(lambda self, x: self.body(x) if x.sum() > 0 else -self.body(x))
    start(make)
    agree(*as_under_run(boosts, make, 1e-3), X, calls=1)
    assert graphs()[-1]["from_store"] and graphs()[-1]["part"] == "body"


def test_earlier_runs_of_the_command_count_towards_a_capture(boosts, monkeypatch):
    endings, found = [], []
    monkeypatch.setattr("atexit.register", endings.append)
    for _ in range(8):
        stored._unspent.cache_clear(), endings.clear()
        agree(*as_under_run(boosts, net(), 2.4), X, calls=1, runs=False)
        wait_for_preparation(), found.append(len(graphs()))
        [end() for end in endings]
    # Each run counts for what it took beyond a warm start, which is 0.4 s.
    assert found == [0] * 7 + [1]


def serve(model, *inputs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.no_grad()(model.__call__), *inputs).result()


@pytest.mark.parametrize("is_stored", [False, True])
def test_no_request_waits_for_the_set_up(boosts, monkeypatch, is_stored):
    is_stored and start(net())
    plain, model = as_under_run(boosts, net(), 3)
    may_go_on, engines = threading.Event(), Backend.engines
    monkeypatch.setattr(Backend, "engines", lambda *given: may_go_on.wait(60) and engines(*given))
    for _ in range(3):
        torch.testing.assert_close(serve(model, X), plain(X))
    assert len(graphs()) == is_stored
    may_go_on.set()
    for _ in range(12):
        wait_for_preparation(), torch.testing.assert_close(serve(model, X), plain(X))
    assert graphs()[-1]["from_store"] == is_stored and runs_in_an_engine(model, X)


def test_what_a_request_changes_during_the_capture_does_not_reach_the_graph(boosts, monkeypatch):
    def step(self, x, state):
        state["calls"] = state["calls"] + x
        return self.body(x) * self.scale

    plain, model = as_under_run(boosts, net(step), 3)
    lower = Tracer.lower

    def meanwhile(*given):
        plain.scale = model.scale = 5.0
        return lower(*given)

    monkeypatch.setattr(Tracer, "lower", meanwhile)
    state = {"calls": torch.zeros_like(X)}
    for _ in range(12):
        result = serve(model, X, state)
        wait_for_preparation()
    torch.testing.assert_close(result, plain(X, {"calls": X}))
    torch.testing.assert_close(state["calls"], 12 * X)
    assert running()


def test_a_model_with_a_stored_graph_is_freed():
    start(net())
    plain, model = pair(net()())
    agree(plain, model, X)
    freed = []
    weakref.finalize(model, freed.append, True)
    del model
    gc.collect()
    assert graphs()[-1]["from_store"] and freed


def test_a_request_under_inference_mode_gets_a_graph_for_its_own_kind_of_tensor(boosts):
    plain, model = as_under_run(boosts, net(), 3)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(12):
            result = pool.submit(torch.inference_mode()(model.__call__), X).result()
            wait_for_preparation()
    torch.testing.assert_close(result, plain(X))
    assert len(graphs()) == len(running()) == 1


def test_the_net_effect_is_the_calls_gain_less_the_set_up(boosts, monkeypatch):
    start(net())
    boosts.budget.at_once, serve = False, GraphTuner._serve
    figures = outcomes().models

    def taking(seconds, work):
        def timed(*given):
            boosts.clock.elapsed += seconds
            return work(*given)

        return timed

    monkeypatch.setattr(GraphTuner, "_serve", taking(2, serve))
    monkeypatch.setattr(Backend, "engines", taking(30, Backend.engines))
    plain, model = as_under_run(boosts, net(), 1e-3)
    agree(plain, model, X, calls=1)
    # The engine is known to be five times as fast.
    assert list(figures.values())[-1]["gained_seconds"] == pytest.approx(5 * 2 - 2 - 30)


def test_a_decoder_generates_from_stored_graphs_and_is_checked_against_them():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    for length, is_stored in ((5, False), (8, True)):
        plain, model = pair(transformers.LlamaForCausalLM(config).eval())
        tokens, options = torch.randint(3, 99, (1, length)), {"max_length": 24, "min_length": 24}
        assert torch.equal(model.generate(tokens, **options), plain.generate(tokens, **options))
        prompt, token = graphs()[-2:]
        assert prompt["from_store"] == token["from_store"] == is_stored and token["speedup"]
        assert prompt["error"] < 1e-4
