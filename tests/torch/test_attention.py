"""Attention logits and entropy, against values worked out in NumPy."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import layerboard
from tests.support.checks import assert_logged
from tests.torch.helpers import CHECKPOINTING, array, train, watched_and_unchanged, watching

STEPS = 2  # the first pass is followed more closely than the others


def assert_attention(run, layer, logits, tolerance=1e-5):
    """`logits` are -inf where they are masked. The weights must not have changed."""
    rows = [row[np.isfinite(row)] for row in logits.reshape(-1, logits.shape[-1])]
    rows = [row for row in rows if len(row)]
    weights = [np.exp(row) / np.exp(row).sum() for row in rows]
    entropy = [-(each * np.log(each)).sum() for each in weights]
    for step in range(STEPS):
        assert_logged(run, f"{layer}/attention_logits", step, np.concatenate(rows), tolerance)
        assert_logged(run, f"{layer}/attention_entropy", step, entropy, tolerance)
    assert not run.stats[f"{layer}/attention_logits"].sampled.any()


def run_of(build, loss_of, **options):
    """The gradients are compared too, since a rate of 0 leaves the weights alone."""
    gradients = []

    def fit(model):
        optimizer = torch.optim.SGD([e for e in model.parameters() if e.requires_grad], 0)
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
        gradients.append([each.grad for each in model.parameters() if each.grad is not None])

    run = watched_and_unchanged(build, fit, **options)
    assert all(map(torch.equal, *gradients))
    return run


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


class Calling(nn.Module):
    """Neither its name nor its layers say that it is an attention."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(()))

    def forward(self, query, key):
        return self.function(query * self.gain, key)


def calling(function):
    return lambda: nn.ModuleDict({"mix": Calling(function)})


def fused(**arguments):
    return calling(lambda q, k: F.scaled_dot_product_attention(q, k, k, **arguments))


def products(query, key, scale):
    return array(query) @ array(key).swapaxes(-1, -2) * scale


def hidden_where(is_hidden):
    return np.where(is_hidden, -np.inf, 0)


ALLOWED = normal(2, 1, 5, 7) > -0.5
ALLOWED[..., 0] = True
BIAS = normal(4, 5, 7).masked_fill(~ALLOWED[0], torch.finfo(torch.float32).min)
FUSED = {
    "plain": ({}, 0),
    "scale": ({"scale": 0.1, "dropout_p": 0.5}, 0),
    "causal": ({"is_causal": True}, hidden_where(np.tri(5, 7) == 0)),
    "lower-right": ({"attn_mask": causal_lower_right(5, 7)}, hidden_where(np.tri(5, 7, 2) == 0)),
    "boolean": ({"attn_mask": ALLOWED}, hidden_where(~ALLOWED)),
    "bias": ({"attn_mask": BIAS}, np.where(ALLOWED[0], BIAS, -np.inf)),
    "grouped": ({"enable_gqa": True}, 0),
}


@pytest.mark.parametrize(("arguments", "added"), FUSED.values(), ids=FUSED)
def test_the_fused_function(arguments, added):
    groups = 2 if "enable_gqa" in arguments else 1
    query, key = normal(2, 4, 5, 9), normal(2, 4 // groups, 7, 9)
    run = run_of(fused(**arguments), lambda model: model.mix(query, key).square().sum())
    logits = products(query, key.repeat_interleave(groups, 1), arguments.get("scale", 1 / 3))
    assert_attention(run, "mix", logits + added)


@pytest.mark.parametrize(
    ("queries", "keys"), [((), ()), ((3,), (3,)), ((2, 3, 2), (2, 3, 1)), ((1, 2), (3, 2))]
)
def test_any_leading_axes(queries, keys):
    query, key = normal(*queries, 5, 4), normal(*keys, 6, 4)
    run = run_of(fused(is_causal=True), lambda model: model.mix(query, key).square().sum())
    assert_attention(run, "mix", products(query, key, 0.5) + hidden_where(np.tri(5, 6) == 0))


def test_a_softmax_is_attention_only_after_a_product_of_its_shape():
    query, key, later = normal(2, 5, 4), normal(2, 6, 4), torch.ones(5, 6).triu(1).bool()

    def attend(query, key):
        mixed = (query @ key.mT).masked_fill(later, -1e9).softmax(-1) @ key
        return F.linear(mixed, normal(3, 4)).softmax(-1)

    run = run_of(calling(attend), lambda model: model.mix(query, key).square().sum())
    assert_attention(run, "mix", products(query, key, 1) + hidden_where(later))


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize(("batch_first", "training"), [(True, False), (False, True)])
def test_multihead_attention(need_weights, batch_first, training):
    x, later = normal(3, 5, 8), torch.ones(5, 5).triu(1).bool()
    padding = torch.arange(5) >= torch.tensor([[5], [3], [2]])

    def build():
        torch.manual_seed(0)
        layer = nn.MultiheadAttention(8, 2, batch_first=batch_first).train(training)
        nn.init.normal_(layer.in_proj_bias)
        return nn.ModuleDict({"attend": layer})

    def loss_of(model):
        given = x if batch_first else x.transpose(0, 1)
        return model.attend(given, given, given, padding, need_weights, later)[0].square().sum()

    run, layer = run_of(build, loss_of), build().attend
    projected = F.linear(x, layer.in_proj_weight, layer.in_proj_bias).view(3, 5, 3, 2, 4)
    query, key, _ = projected.permute(2, 0, 3, 1, 4)
    hidden = hidden_where(later | padding[:, None, None])
    assert_attention(run, "attend", products(query, key, 0.5) + hidden)


def test_a_frozen_encoder_in_eval_mode_keeps_its_fused_path():
    def build():
        frozen = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        return nn.Sequential(frozen.eval().requires_grad_(False), nn.Linear(16, 1))

    run = run_of(build, lambda model: model(normal(3, 5, 16)).square().sum())
    assert "1/weights/gradients" in run.stats


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_hugging_face_with_grouped_heads_and_padding(implementation):
    tokens = torch.randint(20, (2, 6), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])

    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=20, initializer_range=0.3, **sizes, **heads)
        return transformers.AutoModel.from_config(config, attn_implementation=implementation)

    run, model = run_of(build, lambda model: model(tokens, mask)[0].sum()), build()
    block = model.layers[0]
    x = block.input_layernorm(model.embed_tokens(tokens))
    layer = block.self_attn
    query, key = (e(x).view(2, 6, -1, 4).transpose(1, 2) for e in (layer.q_proj, layer.k_proj))
    turns = model.rotary_emb(x, torch.arange(6)[None])
    query, key = transformers.models.llama.modeling_llama.apply_rotary_pos_emb(query, key, *turns)
    hidden = hidden_where((np.tri(6) == 0) | (mask[:, None, None] == 0).numpy())
    logits = products(query, key.repeat_interleave(2, 1), 0.5) + hidden
    assert_attention(run, "layers.0.self_attn", logits)


@pytest.mark.parametrize("how", [*CHECKPOINTING, "autocast", "micro-batches", "compiled"])
def test_other_ways_to_run_a_pass(how):
    query, key = normal(2, 2, 5, 4).requires_grad_(), normal(2, 2, 6, 4)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.head = fused()().mix, nn.Linear(4, 1)
            if how == "compiled":
                self.mix.compile(backend="eager", fullgraph=True)

        def forward(self, query, key):
            if how in CHECKPOINTING:
                return self.head(checkpoint(self.mix, query, key, **CHECKPOINTING[how]))
            return self.head(self.mix(query, key))

    def loss_of(model):
        if how == "micro-batches":
            model(query[:1], key[:1]).sum().backward()
            return model(query[1:], key[1:]).sum()
        with torch.autocast("cpu", enabled=how == "autocast"):
            return model(query, key).float().sum()

    run = run_of(Model, loss_of)
    assert_attention(run, "mix", products(query, key, 0.5))
    assert run.stats["mix/attention_logits"].replayed.all() == (how == "compiled")


def test_a_compiled_function_in_an_attention_is_not_compiled_again_for_each_sample():
    graphs, query = [], normal(2, 2, 5, 4)
    turn = torch.compile(
        lambda x: x.flip(-1), backend=lambda graph, _: graphs.append(graph) or graph
    )
    model = calling(lambda q, k: F.scaled_dot_product_attention(turn(q), k, k))()
    with watching(model, every=2):
        train(
            model,
            torch.optim.SGD(model.parameters(), 0),
            8,
            lambda *_: model.mix(query, query).sum(),
        )
    assert len(graphs) <= 3
    assert_logged(
        layerboard.read("run"), "mix/attention_logits", 6, products(query.flip(-1), query, 0.5)
    )


def test_a_long_sequence_is_sampled_beside_the_fused_kernel():
    query, operations = normal(1, 2, 4096, 4), {}

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            operations[str(function)] = True
            return result

    with watching(model := fused(is_causal=True)()):
        with torch.profiler.profile(profile_memory=True) as profile, Sizes():
            output = model.mix(query, query)
        output.sum().backward()
        torch.optim.SGD(model.parameters(), 0).step()
    assert any("flash_attention" in each for each in operations)
    assert max(each.self_cpu_memory_usage for each in profile.events()) < 4096**2 / 16
    stats = layerboard.read("run").stats
    assert stats["mix/attention_logits"].sampled[0]
    assert stats["mix/attention_entropy"].count[0] == 2 * 16
    assert stats["mix/attention_logits"].count[0] == pytest.approx(2 * 16 * 4096 / 2, rel=0.01)


@pytest.mark.parametrize(
    ("options", "is_logged"),
    [
        ({"kinds": "attention"}, True),
        ({"kinds": "activations"}, False),
        ({"exclude": "0.self*"}, False),
    ],
)
def test_kinds_and_exclude_decide(options, is_logged):
    def build():
        return nn.Sequential(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True))

    run = run_of(build, lambda model: model(normal(2, 3, 4)).square().sum(), **options)
    assert ("0.self_attn/attention_entropy" in run.stats) == is_logged
