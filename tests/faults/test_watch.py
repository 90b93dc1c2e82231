"""The same faults, met by a real training loop."""

import contextlib
import shutil
import signal

import pytest
import torch
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

import layerboard
from layerboard import LayerboardWarning
from layerboard.diagnosis.finding import RULES
from tests.core import logs
from tests.faults import disks, processes, soak
from tests.support.checks import assert_identical
from tests.support.tensorboard_readers import READERS
from tests.torch.helpers import (
    assert_solves_problem,
    problem_batch,
    problem_model,
    problem_optimizer,
    state_of,
    train,
    watching,
)

TAG = "hidden/weights/gradients"


def sampled(path="run"):
    return list(layerboard.read(path).stats[TAG].steps)


def unwatched_state(steps):
    model = problem_model()
    train(model, problem_optimizer(model), steps)
    return state_of(model)


def hook_count(model, optimizer):
    holders = (module_hooks, optimizer_hooks, optimizer, *model.modules())
    tables = [
        table
        for holder in holders
        for name, table in vars(holder).items()
        if "hooks" in name and isinstance(table, dict)
    ]
    for each in model.parameters():
        tables += [each._backward_hooks or {}, each._post_accumulate_grad_hooks or {}]
    return sum(map(len, tables))


@contextlib.contextmanager
def removed(folder, _):
    shutil.rmtree(folder)
    yield


@pytest.mark.parametrize(
    ("fault", "message", "expected"),
    [(removed, "was removed", [2, 3, 4]), (disks.stalled, "has stalled", [0, 1, 4])],
)
def test_training_goes_on_unchanged(fault, message, expected, monkeypatch):
    model = problem_model()
    optimizer = problem_optimizer(model)

    def fit():
        with watching(model, strict=False) as watcher:
            train(model, optimizer, 2)
            watcher.flush()
            with fault("run", monkeypatch):
                train(model, optimizer, [2, 3])
                watcher.flush()
            train(model, optimizer, [4])

    with pytest.warns(LayerboardWarning, match=message) as caught:
        fit()
    assert len(caught) == 1
    assert_identical(state_of(model), unwatched_state(5))
    assert set(sampled()) >= set(expected)
    assert len(layerboard.read("run").layers) == 2


def test_a_full_disk_and_then_kill_9():
    """One process meets both, as loading torch is most of the cost."""
    process = processes.start("""
        import itertools
        from tests.faults import disks
        from tests.torch.helpers import *
        model = problem_model()
        optimizer = problem_optimizer(model)
        watcher = watching(model, strict=False)
        train(model, optimizer, 2)
        watcher.flush()
        with disks.full():
            train(model, optimizer, [2, 3])
            watcher.flush()
        for step in itertools.count(4):
            train(model, optimizer, [step])
            if step == 9:
                watcher.flush()
                print(flush=True)
    """)
    process.stdout.readline()
    process.kill()
    _, warnings = processes.finish(process, -signal.SIGKILL)
    assert sum("could not write" in each for each in warnings) == 1
    expected = [0, 1, 4, 5, 6, 7, 8, 9]
    assert sampled()[:8] == expected
    for reader in READERS:
        assert reader("run").steps(TAG)[:8] == expected


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_step_loses_nothing_and_leaves_no_hook(error):
    model = problem_model()
    optimizer = problem_optimizer(model)
    before = hook_count(model, optimizer)

    def interrupt(*_):
        raise error

    def fit():
        with watching(model):
            train(model, optimizer, 3)
            assert hook_count(model, optimizer) > before
            with model.output.register_forward_pre_hook(interrupt):
                train(model, optimizer, [3])

    with pytest.raises(error):
        fit()
    assert hook_count(model, optimizer) == before
    assert sampled() == [0, 1, 2]
    assert list(layerboard.read("run").stats["hidden/weights"].steps) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_data_loader_workers_that_run_the_model_leave_the_log_alone():
    model = problem_model()
    optimizer = problem_optimizer(model)

    def load(steps):
        model(problem_batch(99)[0]).sum().backward()
        return problem_batch(steps[0])

    with watching(model):
        for epoch in (range(3), range(3, 6)):
            loader = torch.utils.data.DataLoader(
                epoch, collate_fn=load, num_workers=1, multiprocessing_context="fork", timeout=200
            )
            for x, y in loader:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
    assert logs.payloads_in(logs.only_file("run").read_bytes())
    assert sampled() == list(range(6))
    assert_solves_problem(layerboard.read("run"), 6)


def test_a_remote_logdir(s3):
    for expected in (s3.url, f"{s3.url}/run_2"):
        model = problem_model()
        with watching(model, logdir=s3.url) as watcher:
            train(model, problem_optimizer(model), 2)
        assert watcher.logdir == expected
        assert_solves_problem(layerboard.read(expected), 2)


def test_a_soak_of_100_000_steps_is_flat():
    model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x, vitals = torch.ones(1, 2), soak.Vitals(100_000)
    gradients = torch.tensor([1.0, -1.0]).reshape(2, 1, 1)

    with watching(model, every=100, ignore=RULES) as watcher:
        for step in range(100_000):
            model[0].weight.grad = None
            model(x).backward(gradients[step % 2])
            optimizer.step()
            watcher.log(loss=1.0)
            if vitals.are_due(step):
                watcher.flush()
                vitals.take(hook_count(model, optimizer))

    vitals.assert_flat()
    assert len(layerboard.read("run").scalars["loss"].steps) == 100_000
