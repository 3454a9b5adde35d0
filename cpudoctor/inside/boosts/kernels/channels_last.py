"""Keeps a convolutional network's images channels-last from layer to layer, during inference.

Stock torch reorders them before and after every convolution.
"""

from __future__ import annotations

from ..base import Boost
from .images import ImageNetworks


class ChannelsLast(Boost):
    name = "channels-last"
    effect = "images stay channels-last from one convolution to the next"
    by_hand = "model = model.to(memory_format=torch.channels_last), and .reshape() for any .view()"
    sites = (ImageNetworks,)
