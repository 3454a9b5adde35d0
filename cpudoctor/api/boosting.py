"""Boosts for one model."""

from typing import TYPE_CHECKING, TypeVar

from cpudoctor.api.base import import_torch
from cpudoctor.core.plan.boosts import chosen

if TYPE_CHECKING:
    import torch

M = TypeVar("M", bound="torch.nn.Module")


def boost(model: M, *, frozen_weights: bool = False) -> M:
    """Turns on the boosts of `run --boost` for this model and its optimizer, and returns it.

    `frozen_weights` is your word that nothing writes to a weight through `.data`. A copy of the
    model is plain torch again.
    """
    from cpudoctor.inside.boosts.booster import booster

    torch = import_torch()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    booster(torch, chosen(True, frozen_weights)).adopt(model)
    return model
