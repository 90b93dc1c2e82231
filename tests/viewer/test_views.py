"""The numbers that the page is sent, against those worked out from the tensors themselves."""

import base64
import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import layerboard
from layerboard.model.losses import loss_tag
from layerboard.session.options import Options
from layerboard.session.session import Session
from layerboard.torch import watch
from layerboard.viewer import wire
from layerboard.viewer.following import FollowedRun
from layerboard.viewer.loss import Loss, thinned
from tests.viewer.training import Training, Transformer, digits, poison, shallow, train


def measure(logdir, name):
    """Each layer's values by step."""
    found = FollowedRun(str(logdir)).views().measure(name)
    steps = found["steps"].tolist()
    rows = zip(found["layers"], found["values"].tolist(), strict=True)
    return {layer: dict(zip(steps, values, strict=True)) for layer, values in rows}


def one_step(model, logdir, rate=0.1):
    x, y = (each[:64] for each in digits())
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with watch(model, logdir=logdir, strict=True):
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return x


def test_each_measure_is_what_it_says(tmp_path):
    model = shallow()
    model.dense1.bias.data[:8] = -50
    before = copy.deepcopy(model)
    x = one_step(model, tmp_path)

    def flat(tensors):
        return torch.cat([each.detach().flatten() for each in tensors]).double()

    def rms(values):
        return values.square().mean().sqrt().item()

    weights, after = flat(before.dense1.parameters()), flat(model.dense1.parameters())
    output = before.dense1(x).detach()
    expected = {
        "gradients": {0: rms(flat(each.grad for each in model.dense1.parameters()))},
        "updates": {0: rms(after - weights) / rms(weights)},
        "activations": {0: rms(output)},
        "weights": {0: rms(weights), 1: rms(after)},
        "dead": {0: (output.amax(0) <= 0).double().mean().item()},
        "non-finite": {0: 0, 1: 0},
    }
    assert expected["dead"][0] >= 0.25
    for name, values in expected.items():
        assert measure(tmp_path, name)["dense1"] == pytest.approx(values, rel=1e-4), name


def test_each_measure_of_the_inside_is_what_it_says(tmp_path):
    model, (x, y) = Transformer(), (each[:64] for each in digits())
    twin, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    with watch(model, logdir=tmp_path, kinds="all", strict=True):
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    def rms(*tensors):
        return torch.cat([each.flatten() for each in tensors]).square().mean().sqrt().item()

    tokens = twin.embed(x.view(-1, 8, 8))
    attended, weights = twin.attention(tokens, tokens, tokens, average_attn_weights=False)
    projected = nn.functional.linear(tokens, *list(twin.attention.parameters())[:2])
    queries, keys, _ = projected.view(64, 8, 3, 2, 16).permute(2, 0, 3, 1, 4)
    gates, chosen = twin.mixture.router(tokens + attended).softmax(-1).max(-1)
    scores = twin(x)
    (slope,) = torch.autograd.grad(nn.functional.cross_entropy(scores, y), scores)
    moments = [optimizer.state[each]["exp_avg_sq"] for each in model.head.parameters()]
    entropy = torch.special.entr(weights).sum(-1).mean().item()
    expected = {
        ("attention_logits", "attention"): (queries @ keys.mT / 4).abs().max().item(),
        ("attention_entropy", "attention"): entropy / np.log(8),
        ("experts", "mixture"): 1 - len(chosen.unique()) / 4,
        ("taps/gate", "mixture"): rms(gates),
        ("activation_gradients", "head"): rms(slope),
        ("optimizer_state/exp_avg_sq", "head"): rms(*moments),
    }
    for (name, layer), value in expected.items():
        assert measure(tmp_path, name)[layer] == pytest.approx({0: value}, rel=1e-4), name
    (experts,) = (
        FollowedRun(str(tmp_path)).views().details(["mixture"], [], 1)["mixture"]["experts"]
    )
    assert experts["tokens"] == chosen.flatten().bincount(minlength=4).tolist()


def test_only_rectified_units_can_be_dead_and_they_belong_to_their_weights(tmp_path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.smooth = (nn.Linear(64, 64) for _ in range(4))
            self.shared = nn.ReLU()

        def forward(self, x):
            x = torch.relu(self.c(self.shared(self.b(self.shared(self.a(x))))))
            return torch.tanh(self.smooth(x))

    model = Mixed()
    for layer, dead in ((model.a, 8), (model.b, 16), (model.c, 32), (model.smooth, 60)):
        layer.bias.data[:], layer.weight.data[:] = 1, 1e-4
        layer.bias.data[:dead] = -1
    one_step(model, tmp_path)
    assert measure(tmp_path, "dead") == {"a": {0: 1 / 8}, "b": {0: 1 / 4}, "c": {0: 1 / 2}}


def test_non_finite_values_are_counted_and_never_pass_for_a_size(tmp_path):
    model = shallow()
    model.output.weight.data[0, 0] = float("nan")
    one_step(model, tmp_path)

    # One weight, one output for each of 64 inputs, and every gradient and update.
    assert measure(tmp_path, "non-finite")["output"][0] == 1 + 64 + 2 * 330
    sizes = measure(tmp_path, "weights")
    assert sizes["output"][0] == np.inf
    assert np.isfinite(sizes["dense1"][0])


def test_a_layer_that_starts_at_zero_has_no_update_ratio(tmp_path):
    model = shallow()
    for parameter in model.output.parameters():
        nn.init.zeros_(parameter)
    train(model, tmp_path, 1)
    ratios = measure(tmp_path, "updates")["output"]
    assert np.isnan(ratios[0])
    assert 0 < ratios[1] < np.inf


def test_a_loss_scalers_overflow_is_not_shown_as_a_fault(tmp_path):
    model, (x, y) = shallow(), digits()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-35)
    with watch(model, logdir=tmp_path, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.cross_entropy(model(x[:16]), y[:16])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    for name in ("gradients", "updates"):
        assert np.inf not in measure(tmp_path, name)["output"].values()
    assert not any(measure(tmp_path, "non-finite")["output"].values())


def test_a_second_fit_shares_a_column_with_the_end_of_the_first(tmp_path):
    session = Session(Options.parse({"logdir": tmp_path, "every": 1, "strict": True}), "numpy")
    session.start(0)
    for step, final in ((0, False), (1, True), (1, False)):
        sample = session.sample(step, final=final)
        for kind in ("weights", "gradients"):
            sample.add(kind, ("undescribed", "weight"), np.full(6, step + 1.0))
        sample.commit()
    session.finish()

    views = FollowedRun(str(tmp_path)).views()
    assert views.measure("weights")["steps"].tolist() == [0, 1]
    for tensor in views.details(["undescribed"], [], 100)["undescribed"]["tensors"]:
        assert tensor["counts"].sum(axis=1).tolist() == [6, 6]
    assert measure(tmp_path, "gradients") == {"undescribed": pytest.approx({0: 1, 1: 2})}


def test_few_histograms_still_include_the_ends_the_findings_and_the_widest_step(logs):
    views = FollowedRun(str(logs / "group" / "jolted")).views()
    finding = layerboard.Finding("exploding", "warning", "dense2", 31, {}, "")
    tensors = views.details(["dense2"], [finding], most_histograms=1)["dense2"]["tensors"]
    activations = next(each for each in tensors if each["name"] == "activations")

    assert {0, 31, 77, 129} <= set(activations["steps"].tolist())
    assert len(activations["steps"]) < 15
    assert (activations["counts"].sum(axis=1) == 64 * 32).all()


def test_a_finding_that_adds_a_step_to_the_distributions_changes_the_version(logs):
    views = FollowedRun(str(logs / "group" / "jolted")).views()
    finding = layerboard.Finding("exploding", "warning", "dense2", 31, {}, "")
    assert views.overview([])["version"] != views.overview([finding])["version"]


def test_a_nan_that_was_noticed_late_leads_to_the_sample_after_it(tmp_path):
    training = Training(shallow(), tmp_path).until(24)
    training.watcher.log(train_loss=float("nan"), step=17)
    training.until(26).watcher.close()

    run = FollowedRun(str(tmp_path))
    run.judge(run.views(), np.inf)
    (finding,) = run.views().overview(run.findings)["findings"]
    assert (finding["step"], finding["sampled_step"]) == (17, 25)


def test_a_diagnosis_in_pieces_is_the_whole_one(logs):
    run = FollowedRun(str(logs / "vanishing"))
    views = run.views()
    counts = [run.judge(views, seconds=-1) for _ in views.samples]
    assert counts == list(range(len(views.samples)))[::-1]
    assert run.findings == layerboard.read(logs / "vanishing").findings != []


def test_a_resume_takes_back_the_abandoned_steps_and_their_findings(tmp_path):
    model, run = shallow(), FollowedRun(str(tmp_path))
    train(model, tmp_path, 8, before_step=poison(model.dense2, 8))
    run.judge(run.views(), np.inf)
    assert [each.rule for each in run.findings] == ["non-finite"]

    resumed = Training(shallow(), tmp_path, start_step=3).until(7)
    views = run.views(read_on=True)
    run.judge(views, np.inf)
    assert views.measure("gradients")["steps"].tolist() == [0, 1, 2, 3, 4, 5, 7]
    assert run.findings == []
    resumed.watcher.close()


@pytest.mark.parametrize(
    ("tags", "chosen"),
    [
        (["epoch/loss", "epoch/val_loss", "loss", "accuracy"], "loss"),
        (["val_loss", "train_loss_epoch", "train_loss_step", "loss_scale"], "train_loss_step"),
        (["kl_loss", "train_loss", "val_loss"], "train_loss"),
        (["loss/aux", "loss/total"], "loss/total"),
        (["val_loss", "mse_loss"], "mse_loss"),
        (["Loss/validation"], "Loss/validation"),
        (["accuracy"], None),
    ],
)
def test_the_loss_shown_is_that_of_the_training_steps(tags, chosen):
    assert loss_tag(tags) == chosen


def test_a_long_loss_curve_is_thinned_but_keeps_its_start_its_spikes_and_its_nan():
    steps = np.arange(200_000)
    values = np.random.default_rng(0).uniform(1, 2, len(steps))
    values[[77_777, 88_888, 99_999]] = 50, 0.01, np.nan
    sampled = np.array([0, 1, 2, 4, 8, 16, 32, 64, *range(100, len(steps), 1000)])
    _, kept, their_values = thinned(Loss("loss", steps, values), sampled)

    assert len(kept) <= 2004
    assert {*range(9), 77_777, 88_888, 99_999, 199_999} <= set(kept.tolist())
    np.testing.assert_array_equal(their_values, values[kept])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0.5, np.nan, np.inf, 0], "float32"),
        ([1e300], "float64"),
        ([1e-300], "float64"),
        ([2**24 + 1], "float64"),
    ],
)
def test_arrays_are_sent_in_the_smaller_type_that_holds_them(values, dtype):
    sent = json.loads(wire.encode(np.array(values)))
    np.testing.assert_array_equal(np.frombuffer(base64.b64decode(sent[dtype]), dtype), values)
