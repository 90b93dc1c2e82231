"""The loss of every step, and the function that the model computes it with."""

import math

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import layerboard
from tests.support.problem import Problem
from tests.torch.helpers import facts_of, watching
from tests.transformers.helpers import RUN, board, trainer


@pytest.mark.parametrize("parts", [1, 4])
def test_every_step_has_its_loss(parts):
    sizes = {"per_device_train_batch_size": 16 // parts, "gradient_accumulation_steps": parts}
    trainer([board(every=3)], logging_steps=4, **sizes).train()
    losses = layerboard.read(RUN).scalars["layerboard/loss"]
    assert list(losses.steps) == [1, 2, 3, 4]
    expected = [each["loss"] for each in Problem().expected(4)[:4]]
    assert list(losses.values) == pytest.approx(expected, rel=1e-4)
    facts = facts_of(RUN)[1]
    assert ([each.tag for each in facts.inputs], facts.stale_gradients) == (
        ["(data)/inputs"],
        False,
    )


def test_a_language_model_under_plain_watch():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2))
    data = [{"input_ids": each, "labels": each} for each in torch.randint(32, (16, 6))]
    with watching(model):
        (training := trainer([], model, data, max_steps=2)).train()
    expected = [each["loss"] for each in training.state.log_history[:2]]
    losses = layerboard.read("run").scalars["layerboard/loss"].values
    assert list(losses) == pytest.approx(expected, rel=1e-3)
    (term,) = (facts := facts_of()[0]).losses
    assert (term.name, term.layer, term.activation) == ("cross_entropy", "lm_head", "linear")
    assert term.value == pytest.approx(math.log(32), rel=0.02)
    assert (facts.unregistered, facts.batch_mixing) == ([], [])


def test_the_rate_and_the_norm_of_every_step_are_the_trainers_own():
    settings = {"logging_steps": 1, "max_grad_norm": 0.01, "lr_scheduler_type": "linear"}
    (training := trainer([board(every=100)], **settings)).train()
    scalars, logged = layerboard.read(RUN).scalars, training.state.log_history[:4]
    for ours, theirs in (("gradient_norm", "grad_norm"), ("learning_rate", "learning_rate")):
        expected = [each[theirs] for each in logged]
        assert scalars[f"layerboard/{ours}"].values == pytest.approx(expected, rel=1e-4)
