"""Activations' gradients, the optimizer's state, experts' shares and taps."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import layerboard
from layerboard import LayerboardWarning, tapping
from tests.support.checks import assert_logged
from tests.torch.helpers import (
    CHECKPOINTING,
    array,
    facts_of,
    python_calls,
    train,
    watched_and_unchanged,
    watching,
)

X = torch.randn(4, 3, 6, generator=torch.Generator().manual_seed(0))


def fitting(loss_of, kind=torch.optim.SGD, steps=2):
    def fit(model):
        train(model, kind(model.parameters(), 0.01), steps, lambda model, _: loss_of(model))

    return fit


def plain_loss(model):
    return model(X).square().mean()


# ---- The gradients of activations ----


class Tail(nn.Module):
    def forward(self, x):
        return x[:, 1:, ::2]


class Chain(nn.Module):
    """Its in-place layers overwrite views: a dense layer's output of three axes, and a slice."""

    def __init__(self, checkpointing=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.relu, self.shared = nn.Linear(6, 8), nn.ReLU(True), nn.Linear(8, 8)
        self.tanh, self.tail, self.elu = nn.Tanh(), Tail(), nn.ELU(inplace=True)
        self.checkpointing = checkpointing

    def forward(self, x):
        x = self.relu(self.first(x))
        for _ in range(2):
            if self.checkpointing:
                x = checkpoint(self.segment, x, **self.checkpointing)
            else:
                x = self.segment(x)
        return self.elu(self.tail(self.shared(x)))

    def segment(self, x):
        return self.tanh(self.shared(x))


def true_gradients():
    model, outputs, x = Chain(), {}, X
    functions = {"relu": F.relu, "elu": F.elu}
    calls = "first relu shared tanh shared_1 tanh_1 shared_2 tail elu"
    for name, _, number in (each.partition("_") for each in calls.split()):
        x = functions.get(name, getattr(model, name))(x)
        outputs[f"{name}/activations{_}{number}/gradients"] = x
    gradients = torch.autograd.grad(x.square().mean(), list(outputs.values()))
    return dict(zip(outputs, map(array, gradients), strict=True))


def assert_true_gradients(run):
    expected = true_gradients()
    assert {tag for tag, e in run.stats.items() if e.kind == "activation_gradients"} == {*expected}
    for tag, values in expected.items():
        assert_logged(run, tag, 0, values)
        assert list(run.stats[tag].steps) == [0, 1]


@pytest.mark.parametrize("how", [None, *CHECKPOINTING])
def test_gradients_with_in_place_layers_and_checkpointing(how):
    def build():
        return Chain(CHECKPOINTING.get(how))

    assert_true_gradients(watched_and_unchanged(build, fitting(plain_loss), kinds="all"))


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_unscaled_and_cover_all_micro_batches(fused):
    def fit(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=fused)
        scaler = torch.amp.GradScaler("cpu", 1024)
        for _ in range(2):
            optimizer.zero_grad()
            for x in X.chunk(2):
                scaler.scale(model(x).square().mean() / 2).backward()
            scaler.step(optimizer)
            scaler.update()

    assert_true_gradients(watched_and_unchanged(Chain, fit, kinds="activation_gradients"))


def test_a_pass_that_only_probes_the_gradient_does_not_count():
    def loss_of(model):
        output = model(x := X.clone().requires_grad_())
        torch.autograd.grad(output.sum() * 100, x, retain_graph=True)
        return output.square().mean()

    assert_true_gradients(watched_and_unchanged(Chain, fitting(loss_of), kinds="all"))


def test_a_generator_gets_its_gradient_after_the_critics_update():
    generator, critic = nn.Linear(6, 2), nn.Linear(2, 1)
    first, second = (torch.optim.SGD(each.parameters(), 0.1) for each in (critic, generator))
    with watching({"generator": generator, "critic": critic}, kinds="all"):
        fake = generator(X)
        critic(fake.detach()).sum().backward()
        first.step()
        critic(fake).sum().backward()
        second.step()
    expected = array(critic.weight.expand(12, 2))
    assert_logged(layerboard.read("run"), "generator/activations/gradients", 0, expected)


def test_compiled_layers_have_a_notice_in_place_of_their_gradients():
    model = nn.Sequential(torch.compile(nn.Linear(6, 6), backend="eager"), nn.Linear(6, 1))
    with pytest.warns(LayerboardWarning, match="left out inside"), watching(model, kinds="all"):
        fitting(plain_loss)(model)
    stats = layerboard.read("run").stats
    assert "0/activations/gradients" not in stats
    assert "1/activations/gradients" in stats


# ---- The optimizer's state ----


def test_adams_moments_are_those_after_the_update():
    gradients = []

    def fit(model):
        gradients.clear()
        model[0].weight.register_hook(lambda gradient: gradients.append(array(gradient)))
        fitting(plain_loss, torch.optim.Adam)(model)

    run = watched_and_unchanged(lambda: nn.Sequential(nn.Linear(6, 2)), fit, kinds="all")
    first, second = gradients
    assert_logged(run, "0/weights/exp_avg", 0, 0.1 * first)
    assert_logged(run, "0/weights/exp_avg", 1, 0.09 * first + 0.1 * second)
    assert_logged(run, "0/weights/exp_avg_sq", 1, 0.001 * (0.999 * first**2 + second**2))
    logged = {tag for tag, each in run.stats.items() if each.kind == "optimizer_state"}
    assert logged == {f"0/{a}/exp_avg{b}" for a in ("weights", "biases") for b in ("", "_sq")}


def test_the_default_kinds_leave_out_gradients_of_activations_and_state():
    run = watched_and_unchanged(Chain, fitting(plain_loss, torch.optim.Adam))
    assert not {e.kind for e in run.stats.values()} & {"optimizer_state", "activation_gradients"}


# ---- Experts ----


class Routed(nn.Module):
    """Each token goes to two of five, in one of the ways in which people write that."""

    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        self.how, self.router = how, nn.Linear(6, 5)
        with torch.no_grad():
            self.router.bias[3] = -20
        if how == "stacked":
            self.w = nn.Parameter(torch.randn(5, 6, 6))
        else:
            name = "mlps" if how == "unnamed" else "experts"
            self.add_module(name, nn.ModuleList(nn.Linear(6, 6) for _ in range(5)))

    def forward(self, x):
        x = x.flatten(0, 1)
        weights, chosen = (scores := self.router(x)).softmax(-1).topk(2)
        self.favourites = scores.argmax(-1)
        if self.how == "stacked":
            return torch.einsum("tk,td,tkde->te", weights, x, self.w[chosen])
        output = torch.zeros_like(x)
        for at, expert in enumerate(list(self.children())[1]):
            rows, ranks = torch.where(chosen == at)
            if self.how == "dense":
                output = output + (weights * (chosen == at)).sum(-1, keepdim=True) * expert(x)
            elif len(rows):
                output = output.index_add(0, rows, weights[rows, ranks, None] * expert(x[rows]))
        return output


@pytest.mark.parametrize("how", ["list", "dense", "unnamed", "stacked"])
def test_each_experts_share_of_the_tokens(how):
    def loss_of(model):
        model(X[:1]).square().mean().backward()
        return model(X[1:]).square().mean()

    run = watched_and_unchanged(lambda: nn.Sequential(Routed(how)), fitting(loss_of))
    chosen = np.argsort(-array(Routed(how).router(X)), axis=-1)[..., :2]
    tokens = np.bincount(chosen.ravel(), minlength=5)
    assert tokens[3] == 0
    assert facts_of()[0].expert_tokens == {"0": tokens.tolist()}
    assert_logged(run, "0/expert_shares", 0, tokens / 24)
    assert list(run.stats["0/expert_shares"].steps) == [0, 1]


def test_stacked_experts_count_what_they_are_handed():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=1, **sizes)

    def build():
        model, fixed = transformers.MixtralModel(config), torch.tensor([1, 6])
        gate = model.layers[0].mlp.gate
        gate.register_forward_hook(lambda _, __, output: (*output[:-1], output[-1] * 0 + fixed))
        return model

    watched_and_unchanged(build, fitting(lambda model: model(torch.arange(9)[None])[0].sum()))
    assert facts_of()[1].expert_tokens == {"layers.0.mlp": [0, 9, 0, 0, 0, 0, 9, 0]}


def test_a_stack_of_layers_beside_a_gate_is_no_mixture():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.layers = nn.Linear(6, 2), nn.ModuleList([nn.Linear(6, 6), nn.Tanh()])

        def forward(self, x):
            output = self.gate(self.layers[1](self.layers[0](x)))
            self.predicted = output.argmax(-1)
            return output

    watched_and_unchanged(Gated, fitting(plain_loss))
    assert facts_of()[0].expert_tokens == {}


# ---- Taps ----


class Tapping(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.dense = nn.Linear(6, 6)

    def forward(self, x):
        x = layerboard.tap("doubled", x * 2).relu_()
        layerboard.tap("positive", x > 0)
        return self.dense(x)


@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled"])
def test_a_tap_is_logged_under_the_running_layer(how):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Tapping()

        def forward(self, x):
            if how == "checkpointed":
                return checkpoint(self.block, x, use_reentrant=False)
            return self.block(x)

    def fit(model):
        torch.compiler.reset()
        graphs.clear()
        run = torch.compile(model, backend=backend, fullgraph=True) if how == "compiled" else model
        fitting(lambda _: plain_loss(run), steps=3)(model)

    run = watched_and_unchanged(Model, fit, every=2)
    assert len(graphs) == (how == "compiled")
    assert list(run.stats["block/doubled"].steps) == [0, 2]
    assert run.stats["block/doubled"].replayed.all() == (how == "compiled")
    assert_logged(run, "block/doubled", 2, array(X * 2))
    assert_logged(run, "block/positive", 0, array(X > 0))
    assert "block" in [each.name for each in run.layers]


def test_taps_outside_the_model_are_the_roots_unless_they_are_another_models():
    def loss_of(model):
        copy.deepcopy(model)(X + 1)
        with torch.no_grad():
            model(X + 2)
        layerboard.tap("rate", 0.5)
        return layerboard.tap("errors", model(X) * 0 + 3).mean()

    run = watched_and_unchanged(lambda: nn.Sequential(Tapping()), fitting(loss_of))
    taps = {tag for tag, each in run.stats.items() if each.kind == "taps"}
    assert taps == {"0/doubled", "0/positive", "(root)/errors", "(root)/rate"}
    assert_logged(run, "0/doubled", 1, array(X * 2))
    assert_logged(run, "(root)/errors", 1, np.full(X.shape, 3))


def test_a_model_with_taps_can_be_scripted_and_exported():
    model = Tapping()
    assert torch.equal(torch.jit.script(model)(X), model(X))
    assert torch.equal(torch.export.export(model, (X,)).module()(X), model(X))


def test_a_tap_between_samples_calls_nothing():
    with watching(model := Tapping(), every=100):
        fitting(plain_loss)(model)
        # The lambda, the tap, and the question whether a compiler is reading it.
        quiet = python_calls(lambda: layerboard.tap("x", X))
    assert quiet == 1 + python_calls(lambda: tapping.is_compiling())


def test_a_tap_of_something_else_than_numbers_gets_a_warning():
    model = Tapping()
    with pytest.warns(LayerboardWarning, match="'words' in"), watching(model, strict=False):
        fitting(lambda model: (layerboard.tap("words", "abc"), plain_loss(model))[1])(model)
    assert "(root)/doubled" in layerboard.read("run").stats
