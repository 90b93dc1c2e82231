"""A model and a training loop that we did not write."""

import pydoc_data.topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import layerboard
from layerboard.torch import watch
from tests.support.checks import assert_identical, assert_logged
from tests.torch.helpers import array

NAME = "distilbert/distilgpt2"
PROBED = "transformer.h.3.mlp.c_fc"


class KeepGradient(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradient = array(model.get_submodule(PROBED).bias.grad)


def fine_tune(model, tokens):
    arguments = TrainingArguments(
        "output",
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": each, "labels": each} for each in tokens]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[kept := KeepGradient()])
    trainer.train()
    return kept.gradient, trainer.state.log_history[1]["grad_norm"]


def test_distilgpt2_under_the_trainer():
    text = pydoc_data.topics.topics["assignment"][:1500]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text)["input_ids"][:64]).view(8, 8)
    plain, model = (AutoModelForCausalLM.from_pretrained(NAME) for _ in range(2))
    gradient, norm_before_clipping = fine_tune(plain, tokens)
    with watch(model, logdir="run", strict=True):
        fine_tune(model, tokens)

    assert_identical(plain.state_dict().values(), model.state_dict().values())
    run = layerboard.read("run")
    assert_logged(run, f"{PROBED}/biases/gradients", 1, gradient)
    torch.testing.assert_close(
        run.scalars["layerboard/gradient_norm"].values[1], norm_before_clipping, rtol=1e-3, atol=0
    )
    for name, _ in model.named_parameters():
        tag = name.replace(".weight", "/weights").replace(".bias", "/biases")
        assert {
            tag,
            f"{tag}/gradients",
            f"{tag}/updates",
            f"{name.rpartition('.')[0]}/activations",
        } < set(run.stats)
    assert list(run.stats[f"{PROBED}/activations"].count) == [2 * 2 * 8 * 3072] * 2
    layers = {layer.name: layer for layer in run.layers}
    assert (layers[PROBED].kind, layers["transformer.h.3.mlp.act"].activation) == ("dense", "gelu")
    assert {"lm_head", "transformer.h.3", "transformer.h.3.attn"} < set(layers)
    assert run.findings == []
