"""Attention and the gradients of activations in a pretrained language model, under the Trainer."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import layerboard
from tests.support.checks import assert_identical, assert_logged
from tests.torch.helpers import array
from tests.transformers.helpers import RUN, board, trainer
from tests.transformers.test_pretrained import short_passages

NO_DROPOUT = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0)


def pretrained(implementation):
    """Its first four blocks, of which the later ones rest on the first token."""
    model = AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", n_layer=4, attn_implementation=implementation, **NO_DROPOUT
    )
    model.transformer.wte.requires_grad_(False)
    return model


@pytest.mark.parametrize(("implementation", "is_reentrant"), [("eager", True), ("sdpa", False)])
def test_the_numbers_are_true_and_attention_sinks_are_no_finding(implementation, is_reentrant):
    data, weights = short_passages(), []
    arguments = {"max_steps": 2, "per_device_train_batch_size": 1, "learning_rate": 1e-4}
    for callbacks in ([], [board(kinds=["attention", "activation_gradients"])]):
        model = pretrained(implementation)
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        trainer(callbacks, model, data, gradient_accumulation_steps=2, **arguments).train()
        weights.append([array(each) for each in model.transformer.h[0].parameters()])
    assert_identical(*weights)

    model, outputs = pretrained("eager"), []
    model.transformer.h[1].mlp.act.register_forward_hook(lambda *call: outputs.append(call[2]))
    tokens = torch.stack([torch.as_tensor(each["input_ids"]) for each in data[:2]])
    result = model(tokens, labels=tokens, output_attentions=True)
    run = layerboard.read(RUN)
    # The Trainer may count the last token too when it takes the mean.
    factor = run.scalars["train/loss"].values[0] / result.loss.item()
    (gradient,) = torch.autograd.grad(factor * result.loss, outputs)
    assert_logged(run, "transformer.h.1.mlp.act/activations/gradients", 1, array(gradient), 1e-3)
    for at, attention in enumerate(result.attentions):
        entropy = array(torch.special.entr(attention).sum(-1))
        assert_logged(run, f"transformer.h.{at}.attn/attention_entropy", 1, entropy, 1e-4)
    assert result.attentions[3][..., 1:, 0].mean() > 0.5
    assert run.findings == []
