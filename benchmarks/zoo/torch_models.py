"""Small PyTorch networks. Where a fault can be planted in one, an argument plants it."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.zoo.data import CHARACTERS, CONTEXT


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(*widths, act=nn.ReLU, norm=None, dropout=0.0, std=None, after=None):
    """Layers `fc0`, `act0`, `fc1` … `head`. `after` maps a layer's name to a function to insert."""
    widths = widths or (64, 64, 64, 10)
    layers = []
    for at, (inputs, outputs) in enumerate(pairwise(widths[:-1])):
        layers += [(f"fc{at}", nn.Linear(inputs, outputs))]
        layers += [(f"norm{at}", norm(outputs))] if norm else []
        layers += [(f"act{at}", act())]
        layers += [(f"drop{at}", nn.Dropout(dropout))] if dropout else []
    model = _sequence([*layers, ("head", nn.Linear(*widths[-2:]))], after)
    return model if std is None else with_normal_weights(model, std)


def deep(depth, width=32, **arguments):
    return mlp(64, *[width] * depth, 10, **arguments)


def cnn(depth=2, width=12, act=nn.ReLU, norm=None, after=None):
    layers = []
    for at in range(depth):
        layers += [(f"conv{at}", nn.Conv2d(width if at else 1, width, 3, padding=1))]
        layers += [(f"norm{at}", norm(width))] if norm else []
        layers += [(f"act{at}", act())]
    layers += [("pool", nn.MaxPool2d(2)), ("flat", nn.Flatten())]
    return _sequence([*layers, ("head", nn.Linear(16 * width, 10))], after)


class Functional(nn.Module):
    """Applies its nonlinearity as a function, so the logged outputs are pre-activations."""

    def __init__(self, function=F.relu, inputs=64, classes=10, spare=False):
        super().__init__()
        self.function = function
        self.fc0, self.fc1 = nn.Linear(inputs, 48), nn.Linear(48, 48)
        self.spare = nn.Linear(48, 48) if spare else None
        self.head = nn.Linear(48, classes)

    def forward(self, x):
        return self.head(self.function(self.fc1(self.function(self.fc0(x)))))


class Residual(nn.Module):
    """A basic block whose last gain starts at zero, with one ReLU layer used twice."""

    def __init__(self, width, survival=1.0):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.survival = survival
        nn.init.zeros_(self.norm2.weight)

    def forward(self, x):
        if torch.rand(()) > self.survival:
            return x
        return self.relu(x + self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))))


def resnet(width=8, survival=1.0):
    blocks = [(f"block{at}", Residual(width, survival)) for at in range(2)]
    stem = [("stem", nn.Conv2d(1, width, 3, padding=1)), ("act", nn.ReLU())]
    return _sequence([*stem, *blocks, ("flat", nn.Flatten()), ("head", nn.Linear(64 * width, 10))])


class Recurrent(nn.Module):
    """Classifies a digit from its rows, or with `text` predicts each next character."""

    def __init__(self, cell=nn.LSTM, text=False, detach=False, **arguments):
        super().__init__()
        self.embed = nn.Embedding(CHARACTERS, 16) if text else None
        self.rnn = cell(16 if text else 8, 32, batch_first=True, **arguments)
        self.head = nn.Linear(32 * (1 + self.rnn.bidirectional), CHARACTERS if text else 10)
        self.detach = detach

    def forward(self, x):
        states, _ = self.rnn(self.embed(x) if self.embed else x)
        states = states.detach() if self.detach else states
        return self.head(states if self.embed else states[:, -1])


class Block(nn.Module):
    """A pre-norm transformer block whose attention is written out, mask and all."""

    def __init__(self, width, act, layer_scale):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        later = torch.ones(CONTEXT, CONTEXT).triu(1).bool()
        self.mask = Apply(lambda scores: scores.masked_fill(later, -torch.inf))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.act = act()
        self.scale = nn.Parameter(torch.full((width,), layer_scale)) if layer_scale else 1

    def forward(self, x):
        normed = self.norm1(x)
        scores = self.mask(self.query(normed) @ self.key(normed).mT / x.shape[-1] ** 0.5)
        x = x + self.scale * self.mix(scores.softmax(-1) @ self.value(normed))
        return x + self.scale * self.down(self.act(self.up(self.norm2(x))))


class Transformer(nn.Module):
    """Predicts each next character. With `stock`, its blocks are PyTorch's own, post-norm."""

    def __init__(self, stock=False, act=nn.GELU, layer_scale=None, std=None, tied=False, width=32):
        super().__init__()
        self.embed, self.place = nn.Embedding(CHARACTERS, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
            if stock
            else Block(width, act, layer_scale)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, CHARACTERS)
        self.masks = (nn.Transformer.generate_square_subsequent_mask(CONTEXT),) if stock else ()
        if tied:
            self.head.weight = self.embed.weight
        if std:
            with_normal_weights(self, std)

    def forward(self, x):
        x = self.embed(x) + self.place(torch.arange(CONTEXT))
        for block in self.blocks:
            x = block(x, *self.masks)
        return self.head(self.norm(x))


def bigram(sparse):
    """Most rows of its table are never looked up."""
    embed = nn.Embedding(16 * CHARACTERS, 16, sparse=sparse)
    layers = [("embed", embed), ("fc0", nn.Linear(16, 32)), ("act0", nn.ReLU())]
    return _sequence([*layers, ("head", nn.Linear(32, CHARACTERS))])


class LowRank(nn.Module):
    """A frozen dense layer with a trainable correction that starts at zero (LoRA)."""

    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def with_low_rank(model, *names):
    for name in names:
        model.set_submodule(name, LowRank(model.get_submodule(name)))
    return model


def with_normal_weights(model, std):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding):
            nn.init.normal_(layer.weight, std=std)
            if getattr(layer, "bias", None) is not None:
                nn.init.zeros_(layer.bias)
    return model


def filled(model, value, *names):
    """Set these parameters to `value`; all of them, if none is named."""
    for parameter in map(model.get_parameter, names) if names else model.parameters():
        nn.init.constant_(parameter, value)
    return model


def scaled(model, factor, *names):
    with torch.no_grad():
        for name in names:
            model.get_parameter(name).mul_(factor)
    return model


def frozen(model, *names):
    for name in names:
        model.get_submodule(name).requires_grad_(False)
    return model


def _sequence(layers, after=None):
    extended = OrderedDict()
    for name, layer in layers:
        extended[name] = layer
        if name in (after or {}):
            extended[f"after_{name}"] = Apply(after[name])
    return nn.Sequential(extended)
