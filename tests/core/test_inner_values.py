"""What backends hand over from inside a model: attention, experts, taps and optimizer state."""

import numpy as np
import pytest

import layerboard
from layerboard import tapping
from layerboard.backends.device import attention
from layerboard.model.layers import Layer, Parameter
from layerboard.session.options import Options
from layerboard.session.session import Session

NUMPY = attention.Library(np, np.shape, np.asarray, np.arange)
LAYER = Layer("a", "Dense", parameters=(Parameter("weight", (2,), "float32"),))
random = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")


def stored(fill, kinds="all"):
    session = Session(Options.parse({"logdir": "run", "kinds": kinds, "strict": True}), "numpy")
    session.start(0)
    session.describe([LAYER])
    sample = session.sample(0)
    sample.before_update([(("a", "weight"), np.ones(2), False)])
    fill(sample)
    sample.commit()
    session.finish("")
    return layerboard.read("run")


def entropy_of(logits):
    weights = np.exp(logits - logits.max())
    return -sum(p * np.log(p) for p in weights / weights.sum())


def test_tags_of_inner_values_are_unique():
    def fill(sample):
        sample.add("activations", ("a", 0), np.ones(2))
        for value in (1.0, 3.0):
            sample.add("activation_gradients", ("a", 0), np.full(2, value))
            sample.add("optimizer_state", ("a", "weight", "exp_avg"), np.full(2, value))
            for name in ("weight", "weights", "activations"):
                sample.add("taps", ("a", name), np.full(2, value))

    seen = {tag: (each.kind, each.mean[0]) for tag, each in stored(fill).stats.items()}
    assert seen == {
        "a/weights": ("weights", 1),
        "a/activations": ("activations", 1),
        "a/activations/gradients": ("activation_gradients", 2),
        "a/weights/exp_avg": ("optimizer_state", 3),
        "a/weight": ("taps", 2),
        "a/weights_1": ("taps", 2),
        "a/activations_tap": ("taps", 2),
    }


def test_kinds_has_defaults_and_all():
    default, everything = Options().kinds, Options.parse({"kinds": "all"}).kinds
    assert "attention" in default
    assert set(everything) - set(default) == {"activation_gradients", "optimizer_state"}
    with pytest.raises(ValueError, match=r"cannot be 'taps'.*optimizer_state, all"):
        Options.parse({"kinds": ["weights", "taps"]})


@pytest.mark.parametrize("kinds", [["weights", "activations"], ["weights"]])
def test_the_tokens_of_experts_add_up_over_micro_batches(kinds):
    def fill(sample):
        sample.add_experts("a", [3, 0, 1])
        sample.add_experts("a", np.array([3.0, 0.0, 1.0]))

    run = stored(fill, kinds)
    if "activations" not in kinds:
        assert list(run.stats) == ["a/weights"]
        return
    shares = run.stats["a/expert_shares"]
    assert (shares.count[0], shares.zeros[0], shares.max[0]) == (3, 1, 0.75)
    assert run._tables[0].facts.expert_tokens == {"a": [6, 0, 2]}


def test_attention_honours_masks_scale_and_grouped_heads():
    query, key = random.normal(size=(2, 4, 5, 3)), random.normal(size=(2, 2, 6, 3))
    allowed = np.array([[1, 1, 1, 0, 1, 1], [0, 1, 1, 1, 1, 1]], bool)[:, None, None]
    bias = random.normal(size=(1, 4, 5, 6))
    bias[..., 2] = -1e4
    rows = []
    for example, head, at in np.ndindex(2, 4, 5):
        keys = [each for each in range(at + 1) if allowed[example, 0, 0, each] and each != 2]
        logits = key[example, head // 2, keys] @ query[example, head, at] * 0.3
        rows += [logits + bias[0, head, at, keys]] if keys else []
    seen = attention.of_queries(NUMPY, query, key, 0.3, [allowed], [bias], is_causal=True)
    run = stored(lambda sample: sample.add_attention("a", *seen))
    expected = {"logits": np.concatenate(rows), "entropy": np.array([*map(entropy_of, rows)])}
    for name, values in expected.items():
        stats = run.stats[f"a/attention_{name}"]
        assert (stats.count[0], stats.inf[0], stats.sampled[0]) == (len(values), 0, False)
        actual = [stats.min[0], stats.max[0], stats.mean[0]]
        assert actual == pytest.approx([values.min(), values.max(), values.mean()], abs=1e-12)


@pytest.mark.parametrize(("mask", "offset"), [(-1e4, 0), (-np.inf, 0), (-1e9, -5e4)])
def test_a_mask_is_told_from_the_scores_that_it_was_added_to(mask, offset):
    scores = random.normal(size=(1, 1, 3, 3)) + offset + np.triu(np.full((3, 3), mask), 1)
    assert (np.isfinite(attention.of_scores(NUMPY, scores).logits) == np.tri(3)).all()


@pytest.mark.parametrize("shape", [(8, 4, 512), (1, 2, 16_384), (4096, 2, 4), (3, 32, 1000)])
def test_a_large_attention_is_sampled(shape):
    query = random.normal(size=(*shape, 2))
    seen = attention.of_queries(NUMPY, query, query, 1.0, [np.ones((1, 1, 1, shape[2]), bool)])
    most = max(attention.MOST_LOGITS // 2, attention.FEWEST_QUERIES * shape[1] * shape[2])
    assert most / 2 <= seen.logits.size <= most
    stats = stored(lambda sample: sample.add_attention("a", *seen)).stats["a/attention_logits"]
    assert stats.sampled[0]
    assert stats.count[0] == seen.logits.size


def test_tap_returns_its_argument_and_tells_only_those_who_listen():
    heard, value = [], object()
    with tapping.listening(lambda *call: heard.append(call)):
        assert layerboard.tap("inside", value) is value
    assert layerboard.tap("outside", value) is value
    assert heard == [("inside", value)]
    with pytest.raises(TypeError, match="a name and then a tensor"):
        layerboard.tap(value, "swapped")
