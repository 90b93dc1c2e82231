"""Real training on the digits, which a test can interfere with step by step."""

import warnings
from dataclasses import dataclass, field

import torch
from torch.nn import functional as F

import layerboard
from benchmarks.zoo import data
from benchmarks.zoo.torch_models import mlp
from layerboard import LayerboardWarning
from layerboard.torch import watch

MARKUP = "[bold]:fire:[/nope]\x1b[2Jé"


@dataclass
class Outcome:
    findings: list
    warnings: list = field(default_factory=list)

    @property
    def summary(self):
        return [(each.rule, each.layer, each.severity) for each in self.findings]


def seeded(build=mlp, *arguments, **keywords):
    torch.manual_seed(0)
    return build(*arguments, **keywords)


def batch_at(step, size=32):
    return map(torch.from_numpy, next(data.load("digits").batches(size, seed=step)))


def digits_loss(model, step):
    x, y = batch_at(step)
    return F.cross_entropy(model(x), y)


def recorded(training, logdir="run"):
    """Run `training`, which returns its live findings. A reader must come to the same ones."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LayerboardWarning)
        findings = training()
    assert findings == layerboard.read(logdir).findings
    ours = [each for each in caught if each.category is LayerboardWarning]
    return Outcome(findings, [str(each.message) for each in ours])


def train(model, steps, optimizer=None, loss_of=digits_loss, at=None, logs_loss=True, **options):
    """`at` maps a step to what is done before it."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-3)
    options = {"logdir": "run", "strict": True} | options

    def training():
        with watch(model, optimizer, **options) as watcher:
            for step in range(options.get("start_step", 0), steps):
                with torch.no_grad():
                    (at or {}).get(step, lambda: None)()
                optimizer.zero_grad()
                loss = loss_of(model, step)
                loss.backward()
                optimizer.step()
                if logs_loss:
                    watcher.log(loss=loss)
        return watcher.findings

    return recorded(training, options["logdir"])


def kill(layer):
    return lambda: layer.bias.fill_(-5)


def revive(layer):
    return lambda: layer.bias.fill_(0.1)


def poisoned_at(*steps):
    def loss_of(model, step):
        x, y = batch_at(step)
        if step in steps:
            x[0, 0] = torch.nan
        return F.cross_entropy(model(x), y)

    return loss_of
