"""The loss and the data, which need no `self.log`."""

import pytest
from lightning.pytorch.plugins import MixedPrecision
from torch import amp

import layerboard
from tests.lightning.helpers import Module, batches, board, trainer
from tests.support.checks import assert_logged
from tests.support.problem import Problem, gradient_norm
from tests.torch.helpers import facts_of


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_every_step_has_its_loss_and_sampled_ones_its_function(parts, is_scaled):
    scaler = amp.GradScaler("cpu", 64, growth_interval=2)
    plugins = [MixedPrecision("16-mixed", "cpu", scaler)] * is_scaled
    arguments = {"accumulate_grad_batches": parts, "log_every_n_steps": 3, "plugins": plugins}
    trainer(board(every=2), **arguments).fit(Module(), batches(5, parts=parts))
    run, expected = layerboard.read("run"), [each["loss"] for each in Problem().expected(5)[:5]]
    assert list(run.scalars["layerboard/loss"].steps) == [0, 1, 2, 3, 4]
    assert list(run.scalars["layerboard/loss"].values) == pytest.approx(expected, rel=1e-2)
    facts = facts_of()[1]
    assert [(each.name, each.layer) for each in facts.losses] == [("mse_loss", "output")]
    assert (facts.stale_gradients, facts.model_in_train_mode) == (False, True)
    for name, values in zip(("inputs", "targets"), Problem().batch(2), strict=True):
        assert_logged(run, f"(data)/{name}", 2, values[: len(values) // parts], 1e-2)


def test_the_norm_that_the_trainer_clips_by_is_followed_at_every_step():
    trainer(board(every=4), gradient_clip_val=1e9).fit(Module(), batches(6))
    norms = layerboard.read("run").scalars["layerboard/gradient_norm"].values
    assert norms == pytest.approx(list(map(gradient_norm, Problem().expected(6)[:6])), rel=1e-4)
