"""Seeded random programs do the same with and without the boosts.

For a long run: CPUDOCTOR_TEST_PROGRAMS=3000 pytest -n auto THIS_FILE
"""

import os

import pytest
import torch
from programs import Program

import cpudoctor

PROGRAMS, EACH, ACTS = int(os.environ.get("CPUDOCTOR_TEST_PROGRAMS", 80)), 20, 8


def history(seed, prepare=lambda model, frozen: None, dtype=torch.float32):
    frozen = seed % 3 == 0
    program = Program(seed, frozen, dtype)
    prepare(program.model, frozen)
    return program.model, [value for _ in range(ACTS) for value in program.act()]


def distance(a, b):
    return float((a.detach().double() - b.detach().double()).nan_to_num(0, 0, 0).abs().max())


def difference(ours, theirs, exact):
    """`exact` gives the float64 result, for a program that magnifies rounding errors."""
    if not isinstance(theirs, torch.Tensor) or not isinstance(ours, torch.Tensor):
        return type(ours) is not type(theirs) or ours != theirs
    for facts in (
        lambda t: (t.shape, t.stride(), t.dtype, t.requires_grad, t.is_inference()),
        lambda t: [
            test(t).nonzero().tolist()
            for test in (torch.isnan, torch.isposinf, torch.isneginf)
            if not t.isfinite().all()
        ],
    ):
        if facts(ours) != facts(theirs):
            return f"{facts(ours)!s:.200} against {facts(theirs)!s:.200}"
    error = distance(ours, theirs)
    close = error <= 1e-4 * distance(theirs, theirs * 0) or error <= 20 * distance(theirs, exact())
    return not close and f"an error of {error}"


@pytest.mark.parametrize("first", range(0, PROGRAMS, EACH))
def test_random_programs(boosts, first):
    boosts.allowance.model_called()
    boosts.clock.elapsed += 1e6
    boosted = 0
    for seed in range(first, first + EACH):
        boosts.allowance.at_once = seed % 4 != 0
        boosts.acted.clear()
        _, expected = history(seed)
        model, found = history(seed, lambda m, frozen: cpudoctor.boost(m, frozen_weights=frozen))
        boosted += bool(boosts.acted)
        for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            problem = difference(
                ours, theirs, lambda s=seed, i=index: history(s, dtype=torch.float64)[1][i]
            )
            sources = (getattr(part, "source", "") for part in model.modules())
            assert not problem, f"seed {seed}, value {index}: {problem}\n{model}\n" + "\n".join(
                filter(None, sources)
            )
    assert boosted >= EACH // 10
