"""Every operation of ours must have a kernel for MPS in PyTorch's own dispatch table."""

import sys
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from layerboard.backends.torch import internals
from layerboard.backends.torch.meter import Meter
from layerboard.torch import watch


@pytest.fixture(scope="module")
def table():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text(), yaml.CSafeLoader)
    return {each["func"].partition("(")[0]: each for each in entries}


def exists_on_mps(name, table):
    entry = table[name]
    keys = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
    if "structured_delegate" in entry and "MPS" not in keys:
        return exists_on_mps(entry["structured_delegate"], table)
    return not keys or any(key.endswith("MPS") or key.startswith("Composite") for key in keys)


class Ours(TorchDispatchMode):
    """The operations that layerboard's own code calls, and those of them that make a float64."""

    def __init__(self):
        super().__init__()
        self.names, self.wide = set(), set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, frame = operation(*args, **kwargs or {}), sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("torch._", "torch.utils", "torch.overrides")):
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("layerboard"):
            self.names.add(name := operation.name().removeprefix("aten::"))
            if getattr(result, "dtype", None) is torch.float64:
                self.wide.add(name)
        return result


def test_the_table_is_read_rightly(table):
    assert [exists_on_mps(each, table) for each in ("take", "add.Tensor")] == [False, True]


def test_a_watched_run_needs_nothing_that_mps_lacks(table, monkeypatch):
    monkeypatch.setenv("LAYERBOARD_KERNEL", "device")
    monkeypatch.setattr(internals, "dispatch_modes", int)  # so that activations are seen too
    layers = nn.Conv2d(3, 96, 1).requires_grad_(False), nn.Conv2d(96, 96, 3), nn.BatchNorm2d(96)
    model = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(96 * 36, 4))
    optimizer = torch.optim.Adam(model.to(memory_format=torch.channels_last).parameters(), 1e-4)
    x, y = torch.randn(4, 3, 8, 8), torch.arange(4)
    with Ours() as ours, watch(model, logdir="run", every=1, kinds="all", strict=True):
        for _ in range(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        meter = Meter()
        meter.measure(torch.ones(200, 50, dtype=torch.int8), 1)
        meter.measure(torch.sparse_coo_tensor([[1, 1]], torch.ones(2, 3), check_invariants=True))
        meter.collect()
    assert {"index_select", "scatter_add_", "sort"} <= ours.names
    assert [each for each in ours.names & {*table} if not exists_on_mps(each, table)] == []
    assert not ours.wide
