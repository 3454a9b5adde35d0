"""Ordinary models, written out so that the tests download nothing."""

import math

import torch
from torch import nn


def unit(inputs, outputs, size=3, stride=1, relu=True):
    layers = [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]
    with torch.no_grad():
        for tensor in (layers[1].running_mean, layers[1].bias):
            tensor.normal_(0, 0.2)
        for tensor in (layers[1].running_var, layers[1].weight):
            tensor.uniform_(0.5, 1.5)
    return nn.Sequential(*layers, *[nn.ReLU(inplace=size == 3)] * relu)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        outputs = 4 * width
        self.body = nn.Sequential(
            unit(inputs, width, 1),
            unit(width, width, 3, stride),
            unit(width, outputs, 1, relu=False),
        )
        self.skip = (
            unit(inputs, outputs, 1, stride, relu=False) if inputs != outputs else nn.Identity()
        )

    def forward(self, x):
        y = self.body(x)
        y += self.skip(x)
        return y.relu()


def resnet(depths=(3, 4, 6, 3)):
    """The default is ResNet-50."""
    layers, inputs = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(inputs, 64 << stage, 2 if stage and not block else 1))
            inputs = 256 << stage
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)
    ).eval()


class AddmmLayer(nn.Module):
    """Keeps its weight as inputs by outputs, as GPT-2 does."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.shape[-1]), self.weight).view(*x.shape[:-1], -1)


class Activation(nn.Module):
    def forward(self, x):
        return (
            0.5
            * x
            * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
        )


class Language(nn.Module):
    def __init__(self, words=512, width=256):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.head.weight = self.embedding.weight
        self.body = nn.Sequential(
            nn.Linear(width, 2 * width),
            Activation(),
            AddmmLayer(2 * width, width),
            nn.LayerNorm(width),
        )

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens))) / 16


def misalign(model):
    """As loading from a mapped file leaves weights."""
    for weight in model.parameters():
        weight.data = torch.empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight.data)
    return model
