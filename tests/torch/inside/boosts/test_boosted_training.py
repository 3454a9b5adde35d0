"""Boosted gradients and optimizer steps are those of plain torch."""

import copy

import pytest
import rigs
from boosting import acted, assert_alike, has_acted, pair, step_alike  # noqa: F401

import cpudoctor
from cpudoctor.core.plan import boosts

if rigs.HAVE_TORCH:
    import models
    import torch
    from torch import nn

pytestmark = pytest.mark.usefixtures("acted")


def backward_twice(model, tokens):
    loss = model(tokens).square().mean() + model(tokens.flip(1)).mean()
    loss.backward(retain_graph=True)
    loss.backward()


def second_derivative(model, tokens):
    (first,) = torch.autograd.grad(
        model(tokens).square().mean(), model.head.weight, create_graph=True
    )
    first.square().sum().backward()


def with_hooks(model, tokens):
    model.head.weight.register_hook(lambda gradient: gradient.square())
    model(tokens).square().mean().backward()


def with_a_hook_after(model, tokens):
    model.head.weight.register_post_accumulate_grad_hook(
        lambda weight: (weight.grad.square_(), None)[1]
    )
    model(tokens).square().mean().backward()


def one_gradient_for_two(model, tokens):
    model.twin = nn.Parameter(torch.ones(512, 256))
    (model.embedding(tokens).sum() + (model.head.weight + model.twin).square().sum()).backward()
    return model.twin.grad


TIED = {
    "usual": (lambda m, t: m(t).square().mean().backward(), True),
    "in place": (lambda m, t: m.head(m.embedding(t).mul_(2)).square().mean().backward(), True),
    "twice": (backward_twice, True),
    "hook after": (with_a_hook_after, True),
    "checkpoint": (
        lambda m, t: (
            torch.utils.checkpoint.checkpoint(m, t, use_reentrant=False).square().mean().backward()
        ),
        True,
    ),
    "embedding alone": (lambda m, t: m.embedding(t).square().sum().backward(), False),
    "autograd.grad": (
        lambda m, t: torch.autograd.grad(m(t).square().mean(), m.head.weight)[0],
        False,
    ),
    "second derivative": (second_derivative, None),
    "hook": (with_hooks, False),
    "aliased gradient": (one_gradient_for_two, False),
}


@pytest.mark.parametrize("name", TIED)
@pytest.mark.parametrize("padding", [None, 3])
def test_the_gradient_of_a_tied_embedding(name, padding):
    import torch.utils.checkpoint

    (work, acts), model = TIED[name], models.Language()
    model.embedding.padding_idx = padding
    tokens, results = torch.tensor([[3, 7, 7], [3, 0, 511]]), []
    for twin in pair(model):
        results.append([t for t in (work(twin, tokens), twin.head.weight.grad) if t is not None])
    assert_alike(results[1], results[0])
    assert acts in (None, boosts.TIED in has_acted())


OPTIMIZERS = [
    ("AdamW", {}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adagrad", {"weight_decay": 0.1, "lr_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_fused_optimizers_leave_the_same_weights_and_state(name, options):
    theirs, ours = step_alike(*pair(models.Language()), name, options)
    assert has_acted() == {boosts.FUSED}
    assert ours["param_groups"] == theirs["param_groups"]
    assert_alike(ours["state"], theirs["state"])


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_the_optimizer_is_left_alone_where_fusing_is_unasked_or_wrong():
    for options in (
        {"fused": False},
        {"foreach": False},
        {"foreach": True},
        {"lr": torch.tensor(0.1)},
    ):
        step_alike(*pair(nn.Linear(8, 8)), "AdamW", options)
    step_alike(*pair(nn.Embedding(8, 8)), "Adagrad", {}, lambda p: torch.eye(8).to_sparse(1))
    step_alike(*pair(nn.Linear(8, 8, bias=False)), "AdamW", {}, lambda p: torch.randn(8, 8).T)
    step_alike(*pair(nn.Linear(8, 8).bfloat16()), "AdamW", {})
    step_alike(*pair(nn.Linear(8, 8, dtype=torch.cfloat)), "AdamW", {})
    step_alike(*(copy.deepcopy(model) for model in [nn.Linear(8, 8)] * 2), "AdamW", {})
    assert not has_acted()


def test_autograd_still_notices_a_fused_step():
    model = cpudoctor.boost(nn.Linear(4, 4))
    loss = model(torch.ones(1, 4, requires_grad=True)).sum()
    loss.backward(retain_graph=True)
    torch.optim.Adam(model.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
