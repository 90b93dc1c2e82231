"""Taps, the gradients of activations and the optimizer's state under Lightning."""

import torch

import layerboard
from tests.lightning.helpers import Module, batches, board, trainer
from tests.support.checks import assert_logged
from tests.support.problem import LEARNING_RATE, Problem
from tests.torch.helpers import array, problem_batch


class Tapped(Module):
    def training_step(self, batch, batch_idx):
        return layerboard.tap("errors", self(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LEARNING_RATE, momentum=0.9)


def test_all_kinds_with_accumulation():
    trainer(board(kinds="all"), accumulate_grad_batches=2).fit(Tapped(), batches(1, parts=2))
    run, (expected, *_) = layerboard.read("run"), Problem().expected(1)
    errors = expected["output/activations"] - array(problem_batch(0)[1])
    assert_logged(run, "(root)/errors", 0, errors)
    assert_logged(run, "output/activations/gradients", 0, 2 * errors / errors.size)
    assert_logged(run, "hidden/weights/momentum_buffer", 0, expected["hidden/weights/gradients"])
