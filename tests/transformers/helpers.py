"""The problem that is worked out in NumPy, under Hugging Face's Trainer."""

import socket

from torch import nn
from torch.utils.data import SequentialSampler
from transformers import Trainer, TrainingArguments

from layerboard.transformers import BoardCallback
from tests.support.checks import assert_logged
from tests.support.problem import BATCH, LEARNING_RATE, Problem
from tests.support.processes import python_processes
from tests.torch.helpers import problem_batch, problem_model

RUN = "output/runs/layerboard"


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        for name, layer in problem_model().named_children():
            self.add_module(name, layer)

    def forward(self, x, labels):
        return (nn.functional.mse_loss(self.output(self.hidden(x)), labels),)


class InOrder(Trainer):
    """Old releases have no argument for this."""

    def _get_train_sampler(self, *dataset):
        return SequentialSampler(self.train_dataset)


def rows(steps, problem=None):
    batches = (problem_batch(step, problem) for step in range(steps))
    return [{"x": x, "labels": y} for batch in batches for x, y in zip(*batch, strict=True)]


def board(**options):
    return BoardCallback(**{"every": 1, "strict": True} | options)


def trainer(callbacks, model=None, data=None, **arguments):
    usual = {
        "output_dir": "output",
        "max_steps": 4,
        "per_device_train_batch_size": BATCH,
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1e6,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
    }
    data = data or rows(8)
    return InOrder(
        model or Regression(),
        TrainingArguments(**usual | arguments),
        train_dataset=data,
        eval_dataset=data[:4],
        callbacks=callbacks,
    )


def two_processes(module):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    python_processes(["-m", module], [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"])


def assert_solves_problem(run, steps, skip=()):
    """The Trainer's first update is its step 1."""
    for step, expected in enumerate(Problem().expected(steps), 1):
        for tag, values in expected.items():
            if tag != "loss" and not tag.endswith(skip):
                assert_logged(run, tag, step, values, 1e-4)
    assert list(run.stats["hidden/weights"].steps) == list(range(1, steps + 2))


def assert_norms_agree(run, steps, tolerance=1e-4):
    ours, theirs = (run.scalars[tag] for tag in ("layerboard/gradient_norm", "train/grad_norm"))
    assert list(ours.steps) == list(theirs.steps) == list(range(1, steps + 1))
    assert abs(ours.values / theirs.values - 1).max() < tolerance
