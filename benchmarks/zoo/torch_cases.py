"""The runs in PyTorch and Lightning. A recipe with no `Fault` is healthy."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.zoo.case import Fault
from benchmarks.zoo.language_models import language_loss, language_model, mixtral, with_mixture
from benchmarks.zoo.pretrained import (
    GPT2,
    LLAMA,
    MIXTURE,
    PYTHIA,
    DigitClassifier,
    TopicClassifier,
    next_tokens,
    pretrained_language_model,
    pretrained_mixture,
    tokenized_passages,
)
from benchmarks.zoo.torch_models import (
    Functional,
    Recurrent,
    Transformer,
    bigram,
    cnn,
    deep,
    filled,
    frozen,
    mlp,
    resnet,
    scaled,
    with_low_rank,
    with_normal_weights,
)
from benchmarks.zoo.torch_training import LightningRecipe, Recipe, using, usual_loss

SGD, MOMENTUM = using("SGD", 0.1), using("SGD", 0.03, momentum=0.9)
ADAM, FAST_ADAM, ADAMW = using("Adam", 1e-3), using("Adam", 1e-2), using("AdamW", 3e-3)
Text = partial(Recipe, dataset="text", optimizer=ADAMW, batch=8)
Topics = partial(Recipe, dataset=tokenized_passages, batch=4, steps=201)
Language = partial(Text, loss=language_loss, clip=1.0)


def fine_tuning(name, **arguments):
    model = partial(pretrained_language_model, name, **arguments)
    dataset, optimizer = partial(next_tokens, name), using("AdamW", 2e-5)
    return Language(model, dataset=dataset, optimizer=optimizer, batch=2, steps=33)


def warm_up(steps, total=301):
    """From zero up over `steps`, then along a cosine down to zero."""
    return lambda at: min(at / steps, (1 + math.cos(math.pi * at / (total - 1))) / 2)


def glitch(factor, start, steps):
    return lambda at: factor if start <= at < start + steps else 1


def warm_restarts(period):
    return lambda at: 1e-3 + (1 + math.cos(math.pi * (at % period) / period)) / 2


def slow_group(name, lr):
    def make(model):
        optimizer = using("Adam", 1e-3, leave_out=name)(model)
        optimizer.add_param_group({"params": model.get_submodule(name).parameters(), "lr": lr})
        return optimizer

    return make


def low_rank_encoder():
    model = frozen(TopicClassifier(), "bert")
    blocks = (f"bert.encoder.layer.{at}.attention.self" for at in range(3, 6))
    return with_low_rank(model, *(f"{at}.{name}" for at in blocks for name in ("query", "value")))


TUNING = {
    "mlp": Recipe(mlp),
    "mlp-sgd": Recipe(mlp, optimizer=SGD),
    "mlp-fast-adam": Recipe(partial(deep, 4), optimizer=FAST_ADAM),
    "mlp-rmsprop-tanh": Recipe(partial(mlp, act=nn.Tanh), optimizer=using("RMSprop", 3e-3)),
    "mlp-sigmoid": Recipe(partial(mlp, 30, 16, 2, act=nn.Sigmoid), "cancer", FAST_ADAM),
    "mlp-rmsprop-default": Recipe(mlp, optimizer=using("RMSprop", 0.01)),
    "mlp-deep-converged": Recipe(partial(mlp, 30, *[64] * 4, 2), "cancer", FAST_ADAM, steps=801),
    "mlp-tanh-converged": Recipe(
        partial(mlp, 30, 32, 32, 2, act=nn.Tanh), "cancer", using("Adam", 0.03), steps=801
    ),
    "mlp-narrow": Recipe(partial(mlp, 4, 8, 8, 3), "iris", FAST_ADAM),
    "mlp-dropout": Recipe(partial(mlp, dropout=0.5), optimizer=ADAMW),
    "mlp-bias-before-norm": Recipe(partial(mlp, norm=nn.BatchNorm1d), optimizer=MOMENTUM),
    "mlp-frozen": Recipe(lambda: frozen(mlp(), "fc0")),
    "mlp-converged": Recipe(partial(mlp, 13, 32, 32, 3), "wine", FAST_ADAM, steps=2001),
    "mlp-large-targets": Recipe(partial(mlp, 10, 32, 32, 1), "diabetes", FAST_ADAM),
    "mlp-zero-head": Recipe(lambda: filled(mlp(), 0, "head.weight"), schedule=warm_up(100)),
    "mlp-batch-of-one": Recipe(Functional, batch=1, steps=601),
    "mlp-loss-scaler": Recipe(mlp, autocast=torch.float16, loss_scale=2.0**30),
    "mlp-bfloat16-weights": Recipe(lambda: mlp().bfloat16(), optimizer=ADAMW),
    "cnn": Recipe(cnn, "images", batch=16),
    "resnet-zero-gain": Recipe(resnet, "images", MOMENTUM, batch=16, schedule=warm_up(50)),
    "lstm": Recipe(Recurrent, "rows", FAST_ADAM),
    "gru-text": Text(partial(Recurrent, nn.GRU, text=True), clip=1.0),
    "transformer": Text(partial(Transformer, std=0.02, tied=True), schedule=warm_up(30)),
    "transformer-layer-scale": Text(partial(Transformer, layer_scale=1e-6)),
    "sparse-embedding": Text(partial(bigram, True), optimizer=using("Adagrad", 0.03)),
    "pretrained-encoder": Topics(
        TopicClassifier, optimizer=using("AdamW", 2e-5), schedule=warm_up(20, 201)
    ),
    "pretrained-gpt2": fine_tuning(GPT2),
    "pretrained-pythia": fine_tuning(PYTHIA),
    "gpt2": Language(partial(language_model, "gpt2")),
    "gpt2-warm-restarts": Language(partial(language_model, "gpt2"), schedule=warm_restarts(90)),
    "mixture": Text(with_mixture),
    "mixtral": Language(mixtral),
    "lightning-mlp": LightningRecipe(mlp, clip=1.0, schedule=warm_up(20)),
    "lightning-cnn": LightningRecipe(partial(cnn, norm=nn.BatchNorm2d), "images", SGD, batch=16),
    # Broken
    "missing-value": Recipe(
        mlp, fault=Fault("non-finite", "(data)"), poisoned_step=137, trace_nan=True
    ),
    "root-of-zero": Recipe(
        partial(mlp, after={"fc1": lambda x: (x * (x > 0)).sqrt()}),
        fault=Fault("non-finite", "fc1"),
    ),
    "log-of-zero": Recipe(
        partial(cnn, after={"act0": torch.log}), "images", fault=Fault("non-finite", "after_act0")
    ),
    "large-init": Recipe(partial(deep, 6, std=1.0), fault=Fault("exploding", "fc[0-2]")),
    "large-init-sgd": Recipe(
        partial(deep, 8, std=0.7), optimizer=SGD, fault=Fault("exploding", "fc[0-3]")
    ),
    "large-recurrence": Recipe(
        lambda: scaled(Recurrent(nn.RNN, nonlinearity="relu"), 15, "rnn.weight_hh_l0"),
        "rows",
        fault=Fault("exploding", "rnn"),
    ),
    "deep-sigmoid": Recipe(
        partial(deep, 10, act=nn.Sigmoid), optimizer=SGD, fault=Fault("vanishing-gradients", "fc*")
    ),
    "small-init": Recipe(
        partial(deep, 8, std=0.01, act=nn.Tanh),
        optimizer=SGD,
        fault=Fault("vanishing-gradients", "fc*"),
    ),
    "negative-bias": Recipe(
        lambda: filled(mlp(), -3, "fc1.bias"), fault=Fault("dead-units", "fc1")
    ),
    "negative-bias-cnn": Recipe(
        lambda: filled(cnn(), -2, "conv0.bias"), "images", fault=Fault("dead-units", "conv0")
    ),
    "negative-bias-transformer": Text(
        lambda: filled(Transformer(act=nn.ReLU), -5, "blocks.1.up.bias"),
        fault=Fault("dead-units", "blocks.1.up"),
    ),
    "raw-inputs-tanh": Recipe(
        partial(mlp, 30, 32, 32, 2, act=nn.Tanh), "raw-cancer", fault=Fault("data-scale", "fc0")
    ),
    "large-sigmoid": Recipe(
        lambda: scaled(Functional(torch.sigmoid), 200, "fc1.weight"),
        fault=Fault("saturation", "fc1"),
    ),
    "adam-0.3": Recipe(mlp, optimizer=using("Adam", 0.3), fault=Fault("updates-too-large")),
    "adam-0.1": Recipe(mlp, optimizer=using("Adam", 0.1), fault=Fault("updates-too-large")),
    "rate-leaps": Recipe(
        mlp, schedule=lambda step: 1 if step < 150 else 1000, fault=Fault("loss-spike")
    ),
    "sgd-20": Recipe(mlp, optimizer=using("SGD", 20), fault=Fault("updates-too-large")),
    "transformer-adam-0.5": Text(
        Transformer, optimizer=using("Adam", 0.5), fault=Fault("updates-too-large")
    ),
    "pretrained-adam-0.1": Topics(
        TopicClassifier, optimizer=using("AdamW", 0.1), fault=Fault("updates-too-large")
    ),
    "adam-1e-7": Recipe(mlp, optimizer=using("Adam", 1e-7), fault=Fault("updates-too-small")),
    "slow-group": Recipe(
        mlp, optimizer=slow_group("fc1", 1e-10), fault=Fault("updates-too-small", "fc1")
    ),
    "detached": Recipe(
        partial(mlp, after={"act1": torch.detach}), fault=Fault("no-gradient", "fc1")
    ),
    "rounded": Recipe(
        partial(cnn, after={"conv0": lambda x: (4 * x).round()}),
        "images",
        fault=Fault("no-gradient", "conv0"),
    ),
    "head-left-out": Recipe(
        mlp, optimizer=using("Adam", 1e-3, "head"), fault=Fault("not-updated", "head")
    ),
    "constant-init": Recipe(lambda: filled(mlp(), 0.02), fault=Fault("identical-units", "fc0")),
    "zero-init": Recipe(
        lambda: filled(cnn(), 0), "images", SGD, fault=Fault("identical-units", "conv0")
    ),
    "float16-unscaled": Recipe(
        mlp,
        autocast=torch.float16,
        loss=lambda output, y: 1e-5 * usual_loss(output, y),
        fault=Fault("precision"),
    ),
    "bfloat16-small-steps": Recipe(
        lambda: mlp().bfloat16(), optimizer=using("Adam", 1e-5), fault=Fault("precision")
    ),
    "growing-logits": Language(
        partial(language_model, "gpt2"),
        optimizer=using("Adam", 0.03),
        fault=Fault("attention-collapse", "*.attn"),
    ),
    "rate-glitch": Language(
        partial(language_model, "gpt2"), schedule=glitch(100, 140, 3), fault=Fault("loss-spike")
    ),
    "large-queries": Text(
        lambda: scaled(Transformer(), 400, "blocks.0.query.weight"),
        fault=Fault("attention-collapse", "blocks.0"),
    ),
    "biased-router": Text(
        partial(with_mixture, favoured=2), fault=Fault("idle-experts", "blocks.2")
    ),
    "lightning-left-out": LightningRecipe(
        Recurrent, "rows", using("Adam", 1e-2, "rnn"), Fault("not-updated", "net.rnn")
    ),
    "lightning-negative-bias": LightningRecipe(
        lambda: filled(Functional(), -4, "fc0.bias"), fault=Fault("dead-units", "net.fc0")
    ),
}

HELD_OUT = {
    "wide-gelu": Recipe(partial(mlp, 64, 256, 128, 10, act=nn.GELU), optimizer=ADAMW),
    "warm-restarts": Recipe(mlp, optimizer=FAST_ADAM, schedule=warm_restarts(120), steps=601),
    "deep-layer-norm": Recipe(partial(deep, 10, norm=nn.LayerNorm)),
    "deep-plain": Recipe(partial(deep, 6, 64), optimizer=ADAMW),
    "raw-digits": Recipe(mlp, "raw-digits", using("SGD", 0.01, momentum=0.9, nesterov=True)),
    "functional-tanh": Recipe(partial(Functional, torch.tanh, 30, 2), "cancer", FAST_ADAM),
    "adadelta": Recipe(partial(mlp, act=nn.ELU), optimizer=using("Adadelta", 1.0)),
    "logistic": Recipe(partial(mlp, 30, 2), "cancer", using("SGD", 0.5)),
    "converged-decayed": Recipe(
        partial(mlp, 4, 32, 3, act=nn.Tanh),
        "iris",
        FAST_ADAM,
        steps=2001,
        schedule=lambda step: 0.1 ** (step // 300),
    ),
    "long-warm-up": Recipe(mlp, optimizer=SGD, steps=801, schedule=warm_up(600, 2000)),
    "low-rank": Recipe(lambda: with_low_rank(mlp(), "fc0", "fc1"), schedule=warm_up(100)),
    "micro-batches": Recipe(partial(mlp, dropout=0.8), batch=8, micro_batches=4),
    "bfloat16-autocast": Recipe(partial(deep, 3), autocast=torch.bfloat16),
    "loss-scaler-clipped": Recipe(
        partial(mlp, norm=nn.LayerNorm), autocast=torch.float16, loss_scale=2.0**24, clip=0.5
    ),
    "cnn-bias-before-norm": Recipe(
        partial(cnn, 4, norm=nn.BatchNorm2d, act=nn.ReLU6), "images", FAST_ADAM, batch=16
    ),
    "cnn-frozen": Recipe(lambda: frozen(cnn(3), "conv0", "conv1"), "images", ADAMW, batch=16),
    "stochastic-depth": Recipe(partial(resnet, survival=0.7), "images", ADAMW, batch=16),
    "rnn-tanh": Recipe(partial(Recurrent, nn.RNN), "rows", using("RMSprop", 3e-3)),
    "lstm-two-way": Recipe(partial(Recurrent, num_layers=2, bidirectional=True), "rows", ADAMW),
    "lstm-text-sgd": Text(partial(Recurrent, text=True), optimizer=using("SGD", 2.0), clip=0.25),
    "transformer-stock": Text(partial(Transformer, stock=True), schedule=warm_up(50), clip=1.0),
    "transformer-zero-branches": Text(
        lambda: filled(
            Transformer(act=nn.ReLU),
            0,
            *(f"blocks.{at}.{name}.weight" for at in range(2) for name in ("mix", "down")),
        ),
        schedule=warm_up(50),
    ),
    "large-table": Text(partial(bigram, False), optimizer=using("NAdam", 3e-3)),
    "pretrained-low-rank": Topics(low_rank_encoder, optimizer=using("AdamW", 5e-4)),
    "pretrained-resnet": Recipe(
        DigitClassifier, "images", using("AdamW", 3e-4), batch=8, steps=201
    ),
    "pretrained-mixture": replace(fine_tuning(MIXTURE), model=pretrained_mixture, steps=65),
    "pretrained-llama": fine_tuning(LLAMA, attn_implementation="eager"),
    "llama": Language(
        partial(language_model, "llama", intermediate_size=64, num_key_value_heads=2)
    ),
    "mixture-top-1": Text(partial(with_mixture, experts=4, chosen=1), batch=2),
    "mixtral-32": Language(partial(mixtral, num_local_experts=32, num_experts_per_tok=4)),
    "lightning-transformer": LightningRecipe(Transformer, "text", ADAMW, batch=4, micro_batches=2),
    "lightning-bfloat16": LightningRecipe(Functional, optimizer=MOMENTUM, autocast=torch.bfloat16),
    # Broken
    "missing-value-lstm": Recipe(
        Recurrent, "rows", fault=Fault("non-finite", "(data)"), poisoned_step=150
    ),
    "root-in-loss": Recipe(
        mlp,
        loss=lambda output, y: (output * F.one_hot(y, 10)).square().sqrt().mean(),
        fault=Fault("non-finite", "head"),
    ),
    "nan-checkpoint": Text(
        lambda: filled(Transformer(), math.nan, "blocks.1.value.bias"),
        fault=Fault("non-finite", "blocks.1.value"),
    ),
    "large-init-cnn": Recipe(
        lambda: with_normal_weights(cnn(5), 0.7),
        "images",
        MOMENTUM,
        Fault("exploding", "conv[0-2]"),
        batch=16,
    ),
    "one-large-layer": Recipe(
        lambda: scaled(deep(4), 3e4, "fc2.weight"), fault=Fault("exploding", "fc2")
    ),
    "deep-batch-norm": Recipe(
        partial(deep, 50, 16, norm=nn.BatchNorm1d),
        optimizer=using("Adam", 1e-4),
        fault=Fault("exploding", "fc*"),
    ),
    "deep-sigmoid-cnn": Recipe(
        partial(cnn, 8, 6, nn.Sigmoid),
        "images",
        MOMENTUM,
        Fault("vanishing-gradients", "conv*"),
        batch=16,
    ),
    "deep-plain-sgd": Recipe(
        partial(deep, 24), optimizer=SGD, fault=Fault("vanishing-gradients", "fc*")
    ),
    "negative-bias-functional": Recipe(
        lambda: filled(Functional(), -1.5, "fc1.bias"),
        optimizer=SGD,
        fault=Fault("dead-units", "fc1"),
    ),
    "negative-shift-resnet": Recipe(
        lambda: filled(resnet(), -8, "block1.norm1.bias"),
        "images",
        fault=Fault("dead-units", "block1.norm1"),
        batch=16,
    ),
    "negative-bias-stock": Text(
        lambda: filled(Transformer(stock=True), -6, "blocks.0.linear1.bias"),
        fault=Fault("dead-units", "blocks.0.linear1"),
    ),
    "raw-inputs-sigmoid": Recipe(
        partial(mlp, 13, 32, 3, act=nn.Sigmoid), "raw-wine", fault=Fault("data-scale", "fc0")
    ),
    "large-tanh": Recipe(
        partial(deep, 3, 64, act=nn.Tanh, std=2.0), optimizer=SGD, fault=Fault("saturation", "fc0")
    ),
    "large-rnn-inputs": Recipe(
        lambda: scaled(Recurrent(nn.RNN), 200, "rnn.weight_ih_l0"),
        "rows",
        fault=Fault("saturation", "rnn"),
    ),
    "cnn-rmsprop-0.1": Recipe(
        cnn, "images", using("RMSprop", 0.1), Fault("updates-too-large"), batch=16
    ),
    "lstm-adam-1": Recipe(Recurrent, "rows", using("Adam", 1.0), Fault("updates-too-large")),
    "regression-sgd": Recipe(
        partial(mlp, 10, 32, 32, 1), "diabetes", SGD, Fault("updates-too-large")
    ),
    "sgd-1e-6": Recipe(cnn, "images", using("SGD", 1e-6), Fault("updates-too-small"), batch=16),
    "clipped-to-nothing": Text(
        Transformer, optimizer=SGD, clip=1e-5, fault=Fault("updates-too-small")
    ),
    "never-called": Recipe(partial(Functional, spare=True), fault=Fault("no-gradient", "spare")),
    "detached-lstm": Text(
        partial(Recurrent, text=True, detach=True), fault=Fault("no-gradient", "rnn")
    ),
    "block-left-out": Text(
        Transformer,
        optimizer=using("AdamW", 3e-3, "blocks.1"),
        fault=Fault("not-updated", "blocks.1.*"),
    ),
    "pretrained-head-left-out": Topics(
        TopicClassifier, optimizer=using("AdamW", 2e-5, "head"), fault=Fault("not-updated", "head")
    ),
    "constant-tanh": Recipe(
        lambda: filled(mlp(act=nn.Tanh), 0.01),
        optimizer=MOMENTUM,
        fault=Fault("identical-units", "fc0"),
    ),
    "float16-large": Recipe(
        lambda: scaled(mlp(norm=nn.LayerNorm), 2e4, "fc1.weight"),
        autocast=torch.float16,
        loss_scale=2.0**10,
        fault=Fault("precision", "fc1"),
    ),
    "bfloat16-transformer": Text(
        lambda: Transformer().bfloat16(), optimizer=using("SGD", 1e-3), fault=Fault("precision")
    ),
    "growing-logits-neox": Language(
        partial(language_model, "gpt_neox", intermediate_size=64, attn_implementation="eager"),
        optimizer=using("Adam", 0.03),
        fault=Fault("attention-collapse", "*.attention"),
    ),
    "rate-glitch-stock": Text(
        partial(Transformer, stock=True), schedule=glitch(40, 230, 20), fault=Fault("loss-spike")
    ),
    "large-projections-stock": Text(
        lambda: scaled(Transformer(stock=True), 20, "blocks.0.self_attn.in_proj_weight"),
        fault=Fault("attention-collapse", "blocks.0.self_attn"),
    ),
    "stuck-router": Language(
        partial(mixtral, favoured=3), fault=Fault("idle-experts", "model.layers.1.mlp")
    ),
    "lightning-one-expert": LightningRecipe(
        partial(with_mixture, chosen=1, favoured=1),
        "text",
        ADAMW,
        Fault("idle-experts", "net.blocks.2"),
        batch=8,
    ),
    "lightning-adam-0.5": LightningRecipe(
        partial(deep, 3), optimizer=using("Adam", 0.5), fault=Fault("updates-too-large")
    ),
    "lightning-detached": LightningRecipe(
        partial(cnn, after={"act0": torch.detach}),
        "images",
        fault=Fault("no-gradient", "net.conv0"),
        batch=16,
    ),
}
