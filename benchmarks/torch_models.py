"""The benchmark's models in PyTorch, each with one batch of inputs and labels."""

import torch
from torch import nn

VOCABULARY = 256


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 1024), nn.ReLU(), nn.Linear(1024, 10)),
    )
    return model, torch.randn(100, 1, 28, 28), torch.randint(10, (100,))


def transformer():
    blocks = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    head = nn.Linear(256, VOCABULARY), nn.Flatten(0, 1)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 256), *blocks, *head)
    return model, torch.randint(VOCABULARY, (8, 128)), torch.randint(VOCABULARY, (8 * 128,))


def deep(depth=100):
    layers = []
    for _ in range(depth):
        layers += [nn.Linear(64, 64), nn.Tanh()]
        nn.init.orthogonal_(layers[-2].weight)
    return nn.Sequential(*layers[:-1]), torch.randn(64, 64), torch.randint(64, (64,))


def build(name):
    torch.manual_seed(0)
    return {"cnn": cnn, "transformer": transformer, "deep": deep, "tiny": lambda: deep(1)}[name]()


def optimizer_for(model):
    return torch.optim.Adam(model.parameters(), 1e-4)
