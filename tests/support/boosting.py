"""Boosts in the tests' own process, where they reach only the models that are handed to them."""

import copy

import pytest

import cpudoctor
from cpudoctor.inside.boosts import race
from cpudoctor.inside.boosts.base import shared_state


@pytest.fixture
def acted(torch, monkeypatch):
    """The boosts that have acted. Their kernels win every race, as where torch's own are slow."""
    import torch

    torch.manual_seed(0)
    monkeypatch.setattr(race, "winner", lambda usual, challengers: list(challengers)[-1])
    monkeypatch.setattr(race, "_AUDITS", 0)
    monkeypatch.setitem(shared_state(), "acted", set())
    return shared_state()["acted"]


def pair(model, **options):
    """A plain copy, and the model with its boosts."""
    return copy.deepcopy(model), cpudoctor.boost(model, **options)


def assert_alike(ours, theirs, tolerance=2e-5):
    import torch

    if isinstance(theirs, torch.Tensor):
        scale = float(theirs.detach().abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale)
        assert ours.is_contiguous() == theirs.is_contiguous()
    else:
        theirs = list(theirs.values() if isinstance(theirs, dict) else theirs)
        assert theirs
        for a, b in zip(ours.values() if isinstance(ours, dict) else ours, theirs, strict=True):
            assert_alike(a, b, tolerance)


def agree(plain, boosted, *inputs, mode="no_grad", passes=3):
    """Over several passes, since the first one learns."""
    import torch

    with getattr(torch, mode)():
        for _ in range(passes):
            torch.manual_seed(1)
            expected = plain(*inputs)
            torch.manual_seed(1)
            assert_alike(boosted(*inputs), expected)


def has_acted():
    return shared_state()["acted"]


def step_alike(plain, boosted, name, options, gradient=None):
    import torch

    gradient = gradient or torch.randn_like
    optimizers = [getattr(torch.optim, name)(m.parameters(), **options) for m in (plain, boosted)]
    for _ in range(3):
        for a, b in zip(plain.parameters(), boosted.parameters(), strict=True):
            a.grad = gradient(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_alike(list(boosted.parameters()), list(plain.parameters()))
    assert_alike(*([p.grad.to_dense() for p in m.parameters()] for m in (boosted, plain)))
    return [optimizer.state_dict() for optimizer in optimizers]
