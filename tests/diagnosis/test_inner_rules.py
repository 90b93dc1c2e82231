"""The rules on attention and experts, and where a NaN begins among the values inside a layer."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import layerboard
from benchmarks.zoo.language_models import Mixture
from benchmarks.zoo.torch_models import Apply, mlp
from tests.diagnosis.helpers import batch_at, seeded, train


class Attend(nn.Module):
    """Over the rows of a digit. `gain` multiplies the logits."""

    def __init__(self, gain):
        super().__init__()
        self.gain, self.query, self.key = gain, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        query, key = F.normalize(self.query(x), dim=-1), F.normalize(self.key(x), dim=-1)
        return x + F.scaled_dot_product_attention(query, key, x, scale=self.gain)


def attending(*gains):
    return nn.Sequential(nn.Unflatten(1, (8, 8)), *map(Attend, gains), nn.Flatten(), mlp(64, 10))


def collapses(outcome):
    return [each for each in outcome.findings if each.rule == "attention-collapse"]


def test_a_sharp_layer_is_sound_until_its_logits_grow_and_again_when_they_shrink():
    model = seeded(attending, 1, 1, 1e5)

    def set_gain(gain):
        return lambda: setattr(model[2], "gain", gain)

    (found,) = collapses(train(model, 12, at={4: set_gain(1e4), 8: set_gain(1)}, every=1))
    assert (found.layer, found.since_step, found.step, found.cleared_step) == ("2", 4, 5, 8)
    assert "also_in" not in found.evidence
    assert found.evidence["largest_logit"] > 1000 > 1 > found.evidence["first_largest_logit"]
    assert "QK-norm" in found.advice


def test_a_first_layer_that_starts_collapsed_is_reported():
    (found,) = collapses(train(seeded(attending, 1e4, 1), 3))
    assert (found.layer, found.step) == ("1", 1)
    assert "reach" in found.message


def test_sharp_attention_that_solves_its_task_is_sound():
    model = seeded(attending, 1)

    def loss_of(model, step):
        x, y = batch_at(step)
        return F.cross_entropy(model(x), y) * (1 if step < 2 else 0.01)

    at = {4: lambda: setattr(model[1], "gain", 1e4)}
    assert collapses(train(model, 8, loss_of=loss_of, at=at, every=1)) == []


def mixing(**arguments):
    first = nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16, affine=False))
    return nn.Sequential(first, Mixture(16, **arguments), nn.Linear(16, 10))


def test_a_router_that_collapses_late_is_reported_and_may_recover():
    model = seeded(mixing, experts=4, chosen=1)
    bias = model[1].router.bias
    at = {20: lambda: bias[0].add_(30), 140: bias.zero_}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    (found,) = train(model, 181, optimizer, at=at, every=10).findings
    assert (found.rule, found.layer, found.evidence["idle_experts"]) == (
        "idle-experts",
        "1",
        [1, 2, 3],
    )
    assert (found.step, found.cleared_step) == (130, 140)
    assert "balancing" in found.advice
    assert "detach" not in found.advice


def test_one_idle_expert_is_no_finding_but_a_detached_layer_still_is():
    model = seeded(mixing, experts=4)
    model.insert(1, Apply(torch.detach))
    nn.init.constant_(model[2].router.bias[3], -20)
    assert train(model, 33).summary == [("no-gradient", "0.0", "warning")]


class Weighing(nn.Module):
    """Every expert works on every token, and the router's choice weighs their outputs."""

    def __init__(self, names):
        super().__init__()
        self.router = nn.Linear(64, len(names))
        self.members = nn.ModuleDict({name: nn.Linear(64, 10) for name in names})

    def forward(self, x):
        scores, chosen = self.router(x).topk(2)
        outputs = torch.stack([each(x) for each in self.members.values()], 1)
        return (outputs[torch.arange(len(x))[:, None], chosen] * scores.softmax(1)[..., None]).sum(
            1
        )


@pytest.mark.parametrize(
    "names",
    [
        ["dense", "dense_1", "dense_2", "dense_3"],
        ["dense_11", "dense_12", "dense_13", "dense_14"],
        ["expert_1", "expert_2", "expert_3", "expert_4"],
        ["nouns", "verbs", "names", "digits"],
    ],
)
def test_idle_experts_are_no_missing_gradient_whatever_their_names(names):
    model = nn.Sequential(seeded(Weighing, names))
    nn.init.constant_(model[0].router.bias[:2], -20)
    assert train(model, 33).summary == [("idle-experts", "0", "warning")]


def test_a_busy_expert_without_a_gradient_is_found_beside_an_idle_one():
    model = nn.Sequential(seeded(Weighing, ["0", "1", "2", "3"]))
    nn.init.constant_(model[0].router.bias[0], -20)
    model[0].members["2"].register_forward_hook(lambda *given: given[-1].detach())
    assert train(model, 33).summary == [("no-gradient", "0.members.2", "warning")]


def test_experts_that_take_turns_by_task_are_not_idle():
    model = nn.ModuleDict({"experts": nn.ModuleList(seeded(mlp, 64, 10) for _ in range(3))})
    model.router = nn.Identity()
    model.forward = lambda x, task: model.experts[task](x)

    def loss_of(model, step):
        x, y = batch_at(step, 64)
        return F.cross_entropy(model(x, 0 if step > 2 else step), y)

    outcome = train(model, 111, loss_of=loss_of)
    assert layerboard.read("run").stats["(root)/expert_shares"].zeros[-1] == 2
    assert "idle-experts" not in [each.rule for each in outcome.findings]


@pytest.mark.parametrize(
    ("function", "tensor"),
    [
        (lambda x: layerboard.tap("logs", (-x.abs()).log()), "after_fc1/logs"),
        (lambda x: (x * (x > 0)).sqrt(), "fc1/activations/gradients"),
    ],
)
def test_a_nan_is_traced_to_a_tap_or_to_an_activations_gradient(function, tensor):
    (found,) = train(seeded(mlp, after={"fc1": function}), 1, kinds="all").findings
    assert (found.rule, found.evidence["tensor"]) == ("non-finite", tensor)


def test_a_masked_tap_is_no_fault():
    model = seeded(
        mlp,
        after={
            "fc0": lambda x: layerboard.tap("logs", x.log().detach()).nan_to_num(0, 0, 0) * 0 + x
        },
    )
    assert train(model, 3, kinds="all").findings == []
