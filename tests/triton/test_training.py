"""A watched run on the fused kernel, and on the plain path after each way in which that fails."""

import sys

import pytest
import torch
from torch import nn

import layerboard
from layerboard import LayerboardWarning
from layerboard.backends.torch.fused import batches, kernels, launcher
from tests.support.checks import assert_identical, assert_logged
from tests.torch.helpers import array, watching
from tests.triton.helpers import DEVICE


@pytest.fixture(autouse=True)
def _nothing_known_of_the_device(monkeypatch):
    monkeypatch.setattr(batches, "_checked", set())
    monkeypatch.setattr(batches, "_failures", {})


def train(watch=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True)).to(DEVICE)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(8, 8, device=DEVICE)
    before = array(model[0].weight.cpu())
    expected = {"0/weights": before, "0/activations": array(model[0](x).cpu())}
    watcher = watching(model, optimizer) if watch else None
    model(x).square().mean().backward()
    optimizer.step()
    expected["0/weights/gradients"] = array(model[0].weight.grad.cpu())
    expected["0/weights/updates"] = array(model[0].weight.cpu()) - before
    if watcher:
        watcher.close()
        for tag, values in expected.items():
            assert_logged(layerboard.read("run"), tag, 0, values, 1e-4)
    return [*expected.values(), torch.rand(3).numpy()]


def test_training_is_unchanged_and_its_tensors_share_launches(monkeypatch):
    sizes, launch = [], launcher.launch
    monkeypatch.setattr(launcher, "launch", lambda *a: sizes.append(len(a[0])) or launch(*a))
    assert_identical(train(watch=False), train())
    assert batches._checked
    assert max(sizes) > 3


def without_triton(patch):
    patch.delitem(sys.modules, kernels.__name__)
    patch.setitem(sys.modules, "triton", None)


def with_another_kernel(patch):
    patch.setattr(kernels, "count", kernels.settle)


def with_wrong_units(patch):
    fill = launcher._fill

    def spoiled(reading, row, units):
        fill(reading, row, units * 1.1)

    patch.setattr(launcher, "_fill", spoiled)


def with_a_failing_compiler(patch):
    patch.setattr(kernels, "WARPS", 3)
    patch.setattr(launcher, "constants", lambda *_: ("no dtype", True))


def failing_after_its_check(patch):
    batches._checked.update((DEVICE, launcher.Variant(torch.float32, each)) for each in (0, 1))
    with_a_failing_compiler(patch)


def in_the_wrong_mode(patch):
    patch.setattr(kernels, "IS_INTERPRETED", not kernels.IS_INTERPRETED)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (without_triton, "ModuleNotFoundError"),
        (with_another_kernel, "self-check on torch.float32 differs"),
        (with_wrong_units, "differs in the units"),
        (with_a_failing_compiler, "Error"),
        (failing_after_its_check, "Error"),
        (in_the_wrong_mode, "TRITON_INTERPRET=1"),
    ],
)
def test_a_failure_costs_one_notice_and_no_number(spoil, cause, monkeypatch):
    spoil(monkeypatch)
    with pytest.warns(LayerboardWarning, match=f"fused GPU kernel is not used.*{cause}") as caught:
        assert_identical(train(watch=False), train())
    assert len([each for each in caught if each.category is LayerboardWarning]) == 1
