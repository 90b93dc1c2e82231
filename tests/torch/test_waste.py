"""Work that a sample does not repeat, and weights that it cannot read."""

from collections import Counter

import bitsandbytes
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import layerboard
from layerboard import LayerboardWarning
from layerboard.backends.device import meter as device_meter
from layerboard.backends.torch.meter import Meter
from tests.support.checks import assert_logged
from tests.torch.helpers import array, train, watching


@pytest.fixture
def measured(monkeypatch):
    """How often a tensor at each address has been measured."""
    counts, measure = Counter(), Meter.measure

    def counting(self, tensor, axis=None):
        counts[tensor.data_ptr()] += 1
        return measure(self, tensor, axis)

    monkeypatch.setattr(Meter, "measure", counting)
    return counts


def loss_of(model, step=0):
    return model(torch.randn(8, 80)).square().mean()


def test_micro_batches_do_not_have_weights_or_gradients_measured_again(measured):
    model = nn.Linear(80, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watching(model):
        for _ in range(16):
            loss_of(model).backward()
        optimizer.step()
        assert measured[model.weight.data_ptr()] == measured[model.weight.grad.data_ptr()] == 2
    assert_logged(layerboard.read("run"), "(root)/weights/gradients", 0, array(model.weight.grad))


CHANGES = {
    "none": lambda weight: None,
    "one value": lambda weight: weight[3, 3].fill_(5),
    "through data": lambda weight: weight.data.mul_(1.01),
    "new data": lambda weight: setattr(weight, "data", weight.data * 1.01),
}


@pytest.mark.parametrize("kernel", ["host", "device"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_weight_is_measured_again_only_if_it_changes(
    change, kernel, measured, monkeypatch
):
    monkeypatch.setenv("LAYERBOARD_KERNEL", kernel)
    model = nn.Sequential(nn.Linear(80, 80).requires_grad_(False), nn.Linear(80, 2))
    optimizer, weight = torch.optim.SGD(model[1].parameters(), 0.01), model[0].weight
    before, old = array(weight), weight.data
    with watching(model, optimizer):
        train(model, optimizer, 2, loss_of)
        CHANGES[change](weight)
        train(model, optimizer, 2, loss_of)
    times = sum(measured[each] for each in {old.data_ptr(), weight.data_ptr()})
    assert times == 1 + (change != "none")
    for step, values in enumerate([before] * 2 + [array(weight)] * 3):
        assert_logged(layerboard.read("run"), "0/weights", step, values, 1e-4)


def test_passes_before_the_first_update_do_not_pile_up(monkeypatch):
    monkeypatch.setenv("LAYERBOARD_KERNEL", "device")
    monkeypatch.setattr(device_meter, "MOST_WAITING", 20_000)
    model, most = nn.Linear(80, 4), 0
    with watching(model, optimizer := torch.optim.SGD(model.parameters(), 0.01)) as watcher:
        for _ in range(100):
            loss_of(model)
            (batches,) = watcher._loop._sampler._meter._batches.values()
            most = max(most, len(batches._outbox))
        train(model, optimizer, 1, loss_of)
    assert 0 < most <= 20
    assert layerboard.read("run").stats["(root)/activations"].count[0] == 32


def test_a_scaled_gradient_is_not_copied():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not operation.is_view:
                self.largest = max(self.largest, result.numel())
            return result

    model, scaler = nn.Linear(80, 100), torch.amp.GradScaler("cpu", 1000.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)
    with watching(model, optimizer):
        scaler.scale(loss_of(model)).backward()
        gradient = array(model.weight.grad) / 1000
        with Sizes() as sizes:
            scaler.step(optimizer)
    assert sizes.largest < gradient.size
    assert_logged(layerboard.read("run"), "(root)/weights/gradients", 0, gradient)


class Coded(nn.Module):
    """Keeps its weight as GPTQ, a float8 checkpoint or torchao would."""

    def __init__(self, codes):
        super().__init__()
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.register_buffer("weight_scale", torch.ones(()))

    def forward(self, x):
        return x * self.weight_scale


CODES = torch.full((80, 80), 100, dtype=torch.int8)
QUANTIZED = {
    "nf4": lambda: bitsandbytes.nn.Linear4bit(80, 80, False, quant_type="nf4").to("cpu"),
    "nf4 in floats": lambda: bitsandbytes.nn.Linear4bit(
        80, 80, False, quant_type="nf4", quant_storage=torch.bfloat16
    ).to("cpu"),
    "int8": lambda: bitsandbytes.nn.Linear8bitLt(80, 80, False, False).to("cpu"),
    "int32": lambda: Coded(CODES.int()),
    "float8": lambda: Coded(CODES.to(torch.float8_e4m3fn)),
    "wrapped": lambda: Coded(TwoTensor(CODES, CODES)),
}


@pytest.mark.parametrize("make", QUANTIZED.values(), ids=QUANTIZED)
def test_quantized_weights_are_left_out_with_a_notice(make):
    model = nn.Sequential(make(), head := nn.Linear(80, 2))
    norm = float(nn.utils.parameters_to_vector(head.parameters()).detach().norm())
    told = pytest.warns(LayerboardWarning, match="quantized weights are left out.*0/weight")
    with told, watching(model):
        train(model, torch.optim.SGD(head.parameters(), 0.01), 2, loss_of)
    run = layerboard.read("run")
    assert run.scalars["layerboard/weight_norm"].values[0] == pytest.approx(norm)
    assert "0/weights" not in run.stats
    assert {"0/activations", "1/weights/updates"} <= set(run.stats)
