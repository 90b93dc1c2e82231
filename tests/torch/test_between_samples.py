"""What is followed in every step, and how the schedule reacts to it."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import layerboard
from layerboard.session.budget import Budget
from layerboard.session.schedule import OPENING
from layerboard.torch import watch

pytestmark = pytest.mark.filterwarnings("ignore::layerboard.LayerboardWarning")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))


def backward(model):
    inputs = torch.randn(64, 8)
    model.zero_grad()
    nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1)).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm()


def sampled(run, tag="2/weights/gradients"):
    return run.stats[tag].steps.tolist()


def test_three_steps_at_a_wrong_rate_are_caught():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with watch(model, logdir="run", strict=True, budget=None):
        for step in range(260):
            optimizer.param_groups[0]["lr"] = 3.0 if 140 <= step < 143 else 0.01
            backward(model)
            optimizer.step()
    run = layerboard.read("run")
    assert {141, 142, 143, 145} <= set(sampled(run))
    rate = run.scalars["layerboard/learning_rate"]
    points = dict(zip(rate.steps.tolist(), rate.values.tolist(), strict=True))
    assert [points[n] for n in range(139, 144)] == pytest.approx([0.01, 3, 3, 3, 0.01])
    (spike,) = (each for each in run.findings if each.rule == "loss-spike")
    assert (spike.since_step, spike.evidence["rate_step"]) == (141, 140)


def test_each_group_of_each_optimizer_has_its_rate():
    model = network()
    groups = [{"params": [model[0].bias]}, {"params": [model[2].bias], "lr": 0.25, "name": "head"}]
    first = torch.optim.AdamW(groups, 0.125)
    second = torch.optim.SGD([model[0].weight, model[2].weight], torch.tensor(0.5))
    with watch(model, logdir="run", strict=True, budget=None):
        for _ in range(5):
            backward(model)
            first.step()
            second.step()
    scalars = layerboard.read("run").scalars
    rates = {tag[24:]: s.values[-1] for tag, s in scalars.items() if "learning_rate" in tag}
    assert rates == {"": 0.125, "/AdamW": 0.125, "/head": 0.25, "/SGD": 0.5}


def norms_of(clip, steps=40, **options):
    model, expected = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, logdir="run", strict=True, budget=None, **options):
        for _ in range(steps):
            expected.append(backward(model).item())
            clip(model)
            optimizer.step()
    chart = layerboard.read("run").scalars["layerboard/gradient_norm"]
    assert chart.values == pytest.approx([expected[each] for each in chart.steps], rel=1e-5)
    return chart.steps.tolist()


def test_the_norm_that_clipping_computes_is_followed():
    original = nn.utils.clip_grad._get_total_norm
    assert norms_of(lambda model: clip_grad_norm_(model.parameters(), 0.01)) == list(range(40))
    assert nn.utils.clip_grad._get_total_norm is original


@pytest.mark.parametrize(
    "clip",
    [
        lambda model: clip_grad_norm_(model[0].parameters(), 0.01),
        lambda model: clip_grad_norm_(model.parameters(), 0.01, norm_type="inf"),
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.001),
    ],
)
def test_another_norm_is_not_taken_for_it(clip, monkeypatch):
    monkeypatch.setattr(Budget, "allows_every_step", lambda *_: True)
    assert norms_of(clip, 120) == [*OPENING, 100]


@pytest.mark.parametrize("fits", [True, False])
def test_without_clipping_it_is_computed_if_that_fits_the_budget(fits, monkeypatch):
    monkeypatch.setattr(Budget, "allows_every_step", lambda *_: fits)
    assert norms_of(lambda model: None, 120) == [*OPENING, *range(100, 120 if fits else 101)]


@pytest.mark.parametrize("change", ["unfreeze", "optimizer", "group"])
def test_a_change_in_the_training_opens_the_schedule_again(change):
    model = network()
    model[0].requires_grad_(change != "unfreeze")
    optimizer = torch.optim.SGD((model[2] if change == "group" else model).parameters(), 0.1)
    with watch(model, logdir="run", strict=True, budget=None, ignore="not-updated"):
        for step in range(199):
            if step == 110:
                model.requires_grad_()
                if change == "optimizer":
                    optimizer = torch.optim.SGD(model.parameters(), 0.05)
                elif change == "group":
                    optimizer.add_param_group({"params": model[0].parameters()})
            backward(model)
            optimizer.step()
    later = [each for each in sampled(layerboard.read("run"), "0/weights/updates") if each > 100]
    assert later == [111 + each for each in OPENING]


def test_so_does_unfreezing_a_layer_that_was_frozen_on_the_way():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, logdir="run", strict=True, budget=None):
        for step in range(199):
            model[0].requires_grad_(not 40 <= step < 110)
            backward(model)
            optimizer.step()
    assert sampled(layerboard.read("run")) == [*OPENING, 100, *(111 + each for each in OPENING)]


def test_freezing_by_turns_does_not():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, logdir="run", strict=True, budget=None):
        for step in range(199):
            model[0].requires_grad_(step % 3 == 1)
            backward(model)
            optimizer.step()
    assert sampled(layerboard.read("run")) == [*OPENING, 100]
