"""Numbers on a device, and CUDA graphs.

Without a GPU, real CPU tensors say that they are elsewhere, and their copies arrive steps later.
"""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import layerboard
from layerboard import LayerboardWarning
from layerboard.backends.torch import scalars
from layerboard.backends.torch.meter import Meter
from layerboard.torch import watch

READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__")


class Device(TorchFunctionMode):
    """Notes the steps in which anything is read, or a copy is waited for."""

    def __init__(self, monkeypatch, lag):
        super().__init__()
        self.step, self.waits, self.threads, self._lag = 0, set(), set(), lag
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(scalars, "start_copy", self._start_copy)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in READS:
            self.waits.add(self.step)
        return func(*args, **(kwargs or {}))

    def _start_copy(self, tensor):
        with torch._C.DisableTorchFunction():
            value, made = tensor.tolist(), self.step

        def is_ready():
            self.threads.add(threading.current_thread())
            return self.step >= made + self._lag

        def fetch():
            if not is_ready():
                self.waits.add(self.step)
            return value

        return is_ready, fetch


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def loss_of(model, factor=1.0):
    inputs = torch.randn(64, 8)
    return (model(inputs) - inputs[:, :1] * factor).square().mean()


@pytest.mark.filterwarnings("ignore::layerboard.LayerboardWarning")
@pytest.mark.parametrize(("factor", "rule"), [(10.0, "loss-spike"), (float("nan"), "non-finite")])
def test_a_loss_on_a_device_gives_the_same_findings(monkeypatch, factor, rule):
    def findings(device):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with watch(model, logdir="run", strict=True, budget=None) as watcher:
            for device.step in range(99):
                optimizer.zero_grad()
                loss_of(model, factor if device.step == 70 else 1).backward()
                optimizer.step()
        return [(each.rule, each.severity, each.step, each.since_step) for each in watcher.findings]

    on_host = findings(lambda: None)
    assert [each[0] for each in on_host] == [rule]
    assert findings(Device(monkeypatch, lag=2)) == on_host


def test_an_unsampled_step_reads_nothing_with_a_fused_optimizer_and_a_scaler(monkeypatch):
    model, expected = network(), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler, device = torch.amp.GradScaler("cpu", 2.0), Device(monkeypatch, lag=3)
    with watch(model, logdir="run", strict=True, every=1000) as watcher:
        for device.step in range(20):
            with device:
                optimizer.zero_grad()
                scaler.scale(loss := loss_of(model)).backward()
                if device.step == 7:  # an overflow, which is no step
                    model[0].weight.grad.fill_(float("inf"))
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                watcher.log(batch=torch.tensor(device.step))
            expected += [loss.item()] * (device.step != 7)
        assert (device.waits, device.threads) == ({0}, {threading.current_thread()})
    run = layerboard.read("run")
    assert run.scalars["layerboard/loss"].values == pytest.approx(expected)
    assert run.scalars["layerboard/gradient_norm"].steps.tolist() == list(range(19))
    assert run.scalars["batch"].steps.tolist() == [*range(7), *range(6, 19)]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Graph:
    """A step whose replays, like a CUDA graph's, run neither a module nor an optimizer."""

    def __init__(self, monkeypatch):
        self.model, self._monkeypatch = network(), monkeypatch
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        monkeypatch.setattr(scalars, "_stands_for_device", True)

    def step(self):
        self.optimizer.zero_grad()
        (loss := loss_of(self.model)).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss

    def capture(self, then=lambda loss: None):
        with self._monkeypatch.context() as patch, Operations() as operations:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            # A forward pass is measured where no dispatch mode sees it.
            patch.setattr(Meter, "measure", lambda *_: operations.seen.append("measure"))
            then(self.step())
        return operations.seen

    @torch.no_grad()
    def replay(self):
        self.model[2].bias += 0.25


@contextlib.contextmanager
def captured(graph, warm_up):
    with watch(graph.model, logdir="run", strict=True) as watcher:
        for _ in range(warm_up):
            watcher.log(loss=graph.step())
        with pytest.warns(LayerboardWarning, match="captured in a CUDA graph.*watcher.step"):
            graph.operations = graph.capture(lambda loss: (watcher.log(x=loss), watcher.flush()))
        yield watcher


@pytest.mark.parametrize("warm_up", [1, 2, 3, 4])
def test_a_capture_has_nothing_of_ours_and_replays_keep_what_is_logged(monkeypatch, warm_up):
    unwatched, graph = Graph(monkeypatch).capture(), Graph(monkeypatch)
    with captured(graph, warm_up) as watcher:
        for replay in range(50):
            graph.replay()
            watcher.log(loss=1 / (1 + replay))
            watcher.log(replay=replay)
    assert graph.operations == unwatched
    run = layerboard.read("run")
    assert run.scalars["loss"].steps.tolist() == list(range(warm_up + 50))
    assert run.scalars["replay"].steps.tolist() == list(range(warm_up, warm_up + 50))
    assert run.stats["2/biases"].steps[-1] == warm_up + 50


def test_a_tap_in_the_loop_measures_nothing_during_a_capture(monkeypatch):
    unwatched, graph = Graph(monkeypatch).capture(), Graph(monkeypatch)
    with watch(graph.model, logdir="run", strict=True):
        layerboard.tap("margin", graph.step())
        with pytest.warns(LayerboardWarning, match="CUDA graph"):
            assert graph.capture(lambda loss: layerboard.tap("margin", loss)) == unwatched


def test_asking_for_a_sample_during_a_capture_waits_for_nothing(monkeypatch):
    graph, device = Graph(monkeypatch), Device(monkeypatch, lag=3)
    graph.optimizer = torch.optim.SGD(graph.model.parameters(), 0.01, fused=True)
    graph.optimizer.found_inf = torch.zeros(())  # as a scaler sets it
    with watch(graph.model, logdir="run", strict=True, every=1000) as watcher:
        for device.step in range(4):
            graph.step()
        with pytest.warns(LayerboardWarning, match="CUDA graph"):
            graph.capture(lambda loss: watcher.sample())
        assert device.waits == {0}


def test_counted_replays_have_their_weights_and_updates(monkeypatch):
    with captured(graph := Graph(monkeypatch), 2) as watcher:
        for _ in range(20):
            graph.replay()
            watcher.step()
    updates = layerboard.read("run").stats["2/biases/updates"]
    assert updates.steps.tolist() == [0, 1, 4, 8, 16]
    assert updates.mean[2:] == pytest.approx([0.25] * 3)


@pytest.mark.gpu
def test_a_real_cuda_graph():
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    model, inputs = network().cuda(), torch.randn(64, 8, device="cuda")
    optimizer, stream = torch.optim.SGD(model.parameters(), 0.01), torch.cuda.Stream()

    def step():
        optimizer.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        optimizer.step()
        return loss

    with watch(model, logdir="run", strict=True) as watcher:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(4):
                watcher.log(loss=step())
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with pytest.warns(LayerboardWarning, match="CUDA graph"), torch.cuda.graph(graph):
            loss = step()
        expected = []
        for _ in range(20):
            graph.replay()
            watcher.log(loss=loss)
            expected.append(loss.detach().clone())
    logged = layerboard.read("run").scalars["loss"].values[4:]
    assert logged == pytest.approx(torch.stack(expected).tolist())
