"""Really trained runs: small networks on scikit-learn's digits, healthy or with a planted fault."""

from collections import OrderedDict
from functools import cache

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from layerboard import LayerboardWarning, tap
from layerboard.torch import watch

WIDTH = 32
SPIKES = (110, 170, 230, 290, 350)
# Its loss is NaN from the first step.
LONG_NAME = "sweeps/2031-05-17/residual-network-on-digits-with-a-long-description-seed-17"
HOSTILE = "<img src=x onerror=alert(1)></script><b>&amp;"


@cache
def digits():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 8 - 0.6, dtype=torch.float32), torch.tensor(y)


def shallow(third="dense3", dead=False):
    """Five dense layers. If `dead`, most units of the third never fire."""
    torch.manual_seed(0)
    layers = OrderedDict()
    for number, name in enumerate(("dense1", "dense2", third, "dense4"), 1):
        layers[name] = nn.Linear(64 if number == 1 else WIDTH, WIDTH)
        layers[f"relu{number}"] = nn.ReLU()
        nn.init.kaiming_normal_(layers[name].weight)
    if dead:
        layers[third].bias.data[2:] = -20
    return nn.Sequential(layers | {"output": nn.Linear(WIDTH, 10)})


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.expand = nn.Linear(WIDTH, WIDTH)
        self.relu = nn.ReLU()
        self.project = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.project(self.relu(self.expand(self.norm(x))))


def residual(blocks=33):
    """Three layers with parameters per block."""
    torch.manual_seed(0)
    body = nn.Sequential(*(Block() for _ in range(blocks)))
    parts = {"stem": nn.Linear(64, WIDTH), "blocks": body, "head": nn.Linear(WIDTH, 10)}
    return nn.Sequential(OrderedDict(parts))


class Mixture(nn.Module):
    """Every token goes to one of the first two of four experts."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.router.bias.data[2:] = -100

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            mixed[chosen == number] = expert(x[chosen == number])
        return mixed * tap("gate", weights)[..., None]


class Transformer(nn.Module):
    """It reads a digit as eight rows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(8, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.mixture = Mixture()
        self.head = nn.Linear(8 * WIDTH, 10)

    def forward(self, x):
        x = self.embed(x.view(-1, 8, 8))
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return self.head((x + self.mixture(x)).flatten(1))


def cut_off():
    """The loss does not depend on the first two layers."""
    model = shallow()
    model.relu2.register_forward_hook(lambda module, inputs, output: output.detach())
    return model


def sigmoids(depth=12):
    torch.manual_seed(0)
    layers = OrderedDict()
    for number in range(1, depth):
        layers[f"dense{number}"] = nn.Linear(64 if number == 1 else WIDTH, WIDTH)
        layers[f"sigmoid{number}"] = nn.Sigmoid()
    return nn.Sequential(layers | {"output": nn.Linear(WIDTH, 10)})


class Training:
    """A training loop that can be paused. `before_step(step)` may do the model some harm."""

    def __init__(
        self,
        model,
        logdir,
        rate=0.03,
        before_step=None,
        clip=None,
        start_step=0,
        optimizer=torch.optim.SGD,
        clears=True,
        **options,
    ):
        self.model, self.step, self._before_step = model, start_step, before_step
        self._clip, self._clears = clip, clears
        self.optimizer = optimizer(model.parameters(), rate)
        options = {"budget": None, "hparams": {"rate": rate, "batch": 64}} | options
        self._random = torch.Generator().manual_seed(0)
        self.watcher = watch(model, logdir=logdir, start_step=start_step, strict=True, **options)

    def until(self, last_step):
        x, y = digits()
        while self.step <= last_step:
            if self._before_step:
                self._before_step(self.step)
            batch = torch.randint(len(x), (64,), generator=self._random)
            loss = nn.functional.cross_entropy(self.model(x[batch]), y[batch])
            if self._clears:
                self.optimizer.zero_grad()
            loss.backward()
            if self._clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self._clip)
            self.optimizer.step()
            self.watcher.log(loss=loss)
            self.step += 1
        self.watcher.writer.flush()
        return self


def train(model, logdir, last_step, **options):
    Training(model, logdir, **options).until(last_step).watcher.close()


def poison(layer, step):
    """From `step` on, one of the layer's weights is NaN."""

    def before_step(now):
        if now == step:
            layer.weight.data[0, 0] = float("nan")

    return before_step


def jolt(layer, *steps, factor=1e8):
    """At these steps alone, the layer's output is far too large."""
    now = [None]

    def scale(module, inputs, output):
        return output * factor if now[0] in steps else output

    layer.register_forward_hook(scale)
    return lambda each: now.__setitem__(0, each)


def train_with_a_wrong_rate(logdir):
    """For three steps, the rate is a hundred times too high."""
    training = Training(shallow(), logdir)
    for rate, until in ((0.03, 139), (3.0, 142), (0.03, 220)):
        training.optimizer.param_groups[0]["lr"] = rate
        training.until(until)
    training.watcher.close()


def train_all(logs):
    train(shallow(), logs / "healthy", 300)
    train(shallow(dead=True), logs / "dead", 200)
    train(cut_off(), logs / "cut-off", 200)
    train(sigmoids(), logs / "vanishing", 100)
    train(shallow(third=HOSTILE, dead=True), logs / "<b>markup", 200)
    train(shallow(), logs / "weights-only", 4, kinds=["weights"])
    with pytest.warns(LayerboardWarning, match="no training step"):
        watch(shallow(), logdir=logs / "untrained").close()

    train(shallow(), logs / "stale", 100, rate=0.1, clears=False)
    train_with_a_wrong_rate(logs / "wrong-rate")
    model = shallow()
    train(model, logs / "spikes", 400, before_step=jolt(model.output, *SPIKES, factor=-20), clip=1)
    train(Transformer(), logs / "inside", 100, rate=1e-3, optimizer=torch.optim.Adam, kinds="all")
    model = shallow()
    train(model, logs / LONG_NAME, 4, before_step=poison(model.dense1, 0))

    deep = residual()
    train(deep, logs / "deep", 20, rate=0.003, before_step=poison(deep.blocks[20].expand, 16))
    # More samples than either of TensorBoard's readers keeps.
    model = shallow()
    before_step = jolt(model.dense2, 77)
    train(model, logs / "group" / "jolted", 129, before_step=before_step, clip=1, every=1)
