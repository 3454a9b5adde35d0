"""A boosted program behaves as the plain one does."""

import copy
import io
import json
import pickle
import sys

import pytest
import pythons
import rigs
from boosting import acted, agree, assert_alike, has_acted, pair, step_alike  # noqa: F401

import cpudoctor
from cpudoctor.core.machine.detect import Ram
from cpudoctor.core.machine.topology import Machine
from cpudoctor.core.plan import boosts
from cpudoctor.inside.boosts import base, bf16, race
from cpudoctor.inside.boosts.booster import Booster
from cpudoctor.inside.boosts.kernels import fused_optimizer
from cpudoctor.inside.boosts.race import winner

if rigs.HAVE_TORCH:
    import models
    import torch
    from torch import nn

pytestmark = pytest.mark.usefixtures("acted")
KINDS = {
    "language": (
        lambda: models.Language(),
        lambda: torch.randint(512, (2, 5)),
        {boosts.LINEAR, boosts.GELU},
    ),
    "vision": (
        lambda: models.resnet((1, 1)),
        lambda: torch.randn(2, 3, 96, 96),
        {boosts.CHANNELS_LAST, boosts.FOLD},
    ),
}


@pytest.fixture(params=KINDS)
def case(request):
    make, example, expected = KINDS[request.param]
    plain, boosted = pair(make())
    x = example()
    agree(plain, boosted, x)
    assert expected <= has_acted()
    return plain, boosted, x


def test_under_inference_mode_and_for_other_sizes(case):
    plain, boosted, x = case
    for batch in (x, x[:1], x.repeat(3, *[1] * (x.dim() - 1))):
        agree(plain, boosted, batch, mode="inference_mode")


@pytest.mark.parametrize(
    "how", ["in place", "through data", "through numpy", "new data", "load", "assign"]
)
def test_weights_are_read_live(case, how):
    plain, boosted, x = case
    new = {name: t * 1.1 if t.is_floating_point() else t for name, t in plain.state_dict().items()}
    for model in (plain, boosted):
        if how in ("load", "assign"):
            model.load_state_dict(copy.deepcopy(new), assign=how == "assign")
            continue
        for tensor in (t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()):
            if how == "in place":
                tensor.detach().mul_(1.1)
            elif how == "through data":
                tensor.data.mul_(1.1)
            elif how == "through numpy":
                tensor.data.numpy()[:] *= 1.1
            else:
                tensor.data = tensor.data * 1.1
    agree(plain, boosted, x)


def test_training_between_evaluations(case):
    plain, boosted, x = case
    for model in (plain, boosted):
        model.train()(x).square().mean().backward()
    assert_alike([p.grad for p in boosted.parameters()], [p.grad for p in plain.parameters()])
    agree(plain, boosted, x)
    assert_alike(list(boosted.state_dict().values()), list(plain.state_dict().values()))
    agree(plain.eval(), boosted.eval(), x)
    agree(plain, boosted, x, mode="enable_grad", passes=1)


def test_hooks_that_come_later_see_and_keep_the_right_values(case):
    plain, boosted, x = case
    seen = {plain: [], boosted: []}
    for model, kept in seen.items():
        for layer in model.modules():
            layer.register_forward_hook(lambda _, inputs, output, kept=kept: kept.append(output))
    agree(plain, boosted, x)
    assert_alike([t.view(-1) for t in seen[boosted]], [t.view(-1) for t in seen[plain]])


def test_copies_and_checkpoints_are_plain_torch(case):
    plain, boosted, x = case
    file = io.BytesIO()
    torch.save([boosted, boosted.state_dict()], file)
    assert b"cpudoctor" not in file.getvalue()
    assert [t.stride() for t in boosted.state_dict().values()] == [
        t.stride() for t in plain.state_dict().values()
    ]
    for twin in (copy.deepcopy(boosted), pickle.loads(pickle.dumps(boosted))):
        agree(plain, twin, x, passes=1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*the trace")
def test_captured_graphs_hold_no_private_operator(case):
    plain, boosted, x = case
    with torch.no_grad():
        traced = torch.jit.trace(boosted, x, check_trace=False)
        exported = torch.export.export(boosted, (x,))
    assert "mkldnn" not in str(traced.inlined_graph) + str(exported.graph)
    agree(plain, traced, x, passes=1)


def test_it_steps_aside_for_autocast_determinism_and_vmap(case):
    _, boosted, x = case
    has_acted().clear()
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            assert boosted(x).dtype == torch.bfloat16
        torch.vmap(boosted)(x[None])
        torch.use_deterministic_algorithms(True)
        try:
            boosted(x)
        finally:
            torch.use_deterministic_algorithms(False)
        boosted.double()(x.double() if x.is_floating_point() else x)
    assert not has_acted()


def test_a_torch_without_the_private_operators(monkeypatch):
    monkeypatch.setattr(nn.Module, "__call__", nn.Module.__call__)
    real = base.Context.operator
    monkeypatch.setattr(
        base.Context, "operator", lambda self, space, name: real(self, space, "gone" + name)
    )
    booster = Booster(torch, frozenset((boosts.LINEAR, boosts.CHANNELS_LAST, boosts.FOLD)))
    for make, example, _ in KINDS.values():
        model = make()
        plain = copy.deepcopy(model)
        booster.adopt(model)
        agree(plain, model, example())
    assert not has_acted()


def test_a_mistake_gets_torchs_own_error(case):
    _, boosted, x = case
    wrong = x[:, :2] if x.is_floating_point() else torch.ones(2, 7)
    with (
        torch.no_grad(),
        pytest.raises(RuntimeError, match=r"channels|shapes cannot be multiplied"),
    ):
        (boosted if x.is_floating_point() else boosted.head)(wrong)


def test_a_race_is_won_only_with_the_right_result_and_by_a_margin(monkeypatch):
    clock, right = [0.0], torch.ones(3)
    monkeypatch.setattr(race, "perf_counter", lambda: clock[0])

    def kernel(seconds, result=right):
        return lambda: (clock.__setitem__(0, clock[0] + seconds), result)[1]

    for usual in (1e-4, 1):
        assert winner(kernel(usual), {"a": kernel(usual * 0.7), "b": kernel(usual * 0.5)}) == "b"
        assert winner(kernel(usual), {"tie": kernel(usual * 0.95)}) is None
        assert (
            winner(kernel(usual), {"wrong": kernel(0, right * 1.01), "broken": lambda: 1 / 0})
            is None
        )


@pytest.mark.parametrize(("seconds", "kept"), [(0.5, "a"), (1.5, None)])
def test_a_winner_that_loses_in_real_calls_is_dropped(monkeypatch, seconds, kept):
    clock = [0.0]
    monkeypatch.setattr(race, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(race, "_AUDITS", 5)
    audit = race.Audit("a")
    for _ in range(10):
        audit.run(*(lambda s=s: clock.__setitem__(0, clock[0] + s) for s in (1, seconds)))
    assert audit.name == kept


def test_an_activation_that_only_looks_like_gelu():
    class Other(nn.Module):
        def forward(self, x):
            return 0.5 * x * (1.0 + torch.tanh(0.8 * (x + 0.044715 * torch.pow(x, 3.0))))

    agree(*pair(nn.Sequential(Other())), torch.randn(100))
    assert not has_acted()


def test_weights_are_aligned_in_place_and_stay_tied_and_trainable():
    model = models.misalign(models.Language())
    weights, plain = list(model.parameters()), copy.deepcopy(model)
    with torch.inference_mode():
        cpudoctor.boost(model)
    assert not any(weight.data_ptr() % 64 for weight in weights) and has_acted() == {boosts.ALIGNED}
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert model.head.weight is model.embedding.weight
    step_alike(plain, model, "AdamW", {})
    model(torch.ones(1, 2, dtype=torch.long)).sum().backward()


@pytest.mark.parametrize("why", ["a view", "shared memory", "overlap", "no room"])
def test_weights_stay_where_they_are(why, monkeypatch):
    model = models.misalign(nn.Linear(8, 8, bias=False))
    if why == "a view":
        model.kept = model.state_dict()
    elif why == "shared memory":
        model.share_memory()
    elif why == "overlap":
        model.twin = nn.Parameter(model.weight.data)
    else:
        monkeypatch.setattr(base, "read_ram", lambda host: Ram(total=1 << 30, available=1 << 20))
    address = model.weight.data_ptr()
    assert cpudoctor.boost(model).weight.data_ptr() == address and not has_acted()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("room", [True, False])
def test_frozen_weights_are_packed_if_there_is_room_and_follow_a_load(kind, room, monkeypatch):
    if not room:
        monkeypatch.setattr(base, "read_ram", lambda host: Ram(total=1 << 30, available=1 << 20))
    make, example, _ = KINDS[kind]
    plain, boosted = pair(make(), frozen_weights=True)
    agree(plain, boosted, example())
    assert (boosts.PREPACKED in has_acted()) == room
    other = make()
    boosted.load_state_dict(other.state_dict())
    agree(other, boosted, example())


@pytest.mark.parametrize("native", [True, False])
def test_bf16_needs_the_instructions_and_hands_back_float32(native, monkeypatch):
    monkeypatch.setattr(nn.Module, "__call__", nn.Module.__call__)
    monkeypatch.setattr(bf16, "read_machine", lambda host: Machine(isa={"bf16": native}))
    model, x = nn.Linear(64, 64), torch.randn(4, 64)
    expected = model(x)
    Booster(torch, frozenset([boosts.BF16])).adopt(model)
    assert_alike(model(x), expected, 0.02)
    assert torch.equal(model(x), expected) != native


@pytest.mark.parametrize("how", ["compile", "boost"])
def test_compiled_code_gets_the_same_graphs(how, monkeypatch):
    class Broken(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x.sin()

    def graphs(boosted):
        torch._dynamo.reset()
        seen, x = [], torch.randint(512, (2, 5))
        model = nn.Sequential(models.Language(), Broken(), nn.Linear(512, 512))
        plain, real = copy.deepcopy(model), torch.compile

        def compiled(function):
            return real(
                function, backend=lambda g, _: (seen.append(len(g.graph.nodes)), g.forward)[1]
            )

        if boosted and how == "boost":
            monkeypatch.setattr(nn.Module, "__call__", nn.Module.__call__)
            monkeypatch.setattr(torch, "compile", compiled)
            Booster(torch, frozenset([boosts.COMPILE])).adopt(model)
        else:
            model = compiled(cpudoctor.boost(model) if boosted else model)
        agree(plain, model, x)
        return seen

    monkeypatch.setattr(nn.Module, "__call__", nn.Module._wrapped_call_impl)
    monkeypatch.setitem(base.shared_state(), "boosters", {})
    monkeypatch.setattr(fused_optimizer, "install", lambda *_: None)
    assert graphs(False) == graphs(True) != []
    assert has_acted() == ({boosts.COMPILE} if how == "boost" else set())


def test_boost_refuses_what_is_no_model():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        cpudoctor.boost(torch.ones(1))


JOB = """
import json, torch, models
torch.manual_seed(0)
vision, language = models.resnet((1,)), models.misalign(models.Language())
optimizer = torch.optim.AdamW(language.parameters())
for _ in range(3):
    with torch.no_grad():
        logits = vision(torch.randn(2, 3, 96, 96))
    loss = language(torch.randint(512, (2, 5))).square().mean()
    loss.backward(), optimizer.step()
torch.jit.script(torch.nn.Linear(2, 2))(torch.ones(2))
print(json.dumps([loss.item(), *logits[0, :4].tolist()]))
"""


def test_run_names_the_boosts_that_acted_and_is_plain_without_the_flag(doctor, write, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(rigs.REPO / "tests"))
    command = ("--", sys.executable, write("job.py", JOB))
    plain, boosted = (
        doctor("run", *command),
        doctor("run", "--boost", "--report", "r.json", *command),
    )
    assert boosted.json == pytest.approx(plain.json, abs=1e-4) and "run.boost" not in plain.err
    for name in (boosts.FUSED, boosts.ALIGNED, boosts.CHANNELS_LAST, boosts.FOLD):
        assert f"{name}: " in boosted.err and boosts.BOOSTS[name][1] in boosted.err
    assert boosts.FOLD in doctor("check", "--from", "r.json").out
    old = doctor("run", "--boost", "--", rigs.path("torch20/bin/python"), command[-1])
    assert old.status == 0 and boosts.FUSED not in old.err, old.err


def test_a_hook_carries_its_plans_boosts(cli, write, tmp_path):
    plan = write(
        "plan.json", json.dumps({"format": 1, "env": {}, "boosts": [boosts.ALIGNED, "later"]})
    )
    python = pythons.venv(tmp_path / "venv", real_torch=True)
    result = cli("hook", "install", "--python", python, "--plan", plan)
    assert result.status == 0 and "no boost called later" in result.err
    code = "import sys, torch, models; m = models.misalign(torch.nn.Linear(8, 8)); m(torch.ones(8)); print(m.weight.data_ptr() % 64, 'cpudoctor' in sys.modules)"
    assert (
        pythons.run(python, code, env={"PYTHONPATH": str(rigs.REPO / "tests")}).stdout
        == "0 False\n"
    )
    assert "aligned_weights" not in cli("emit-hook").out
