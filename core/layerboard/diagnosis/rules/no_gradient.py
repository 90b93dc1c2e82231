"""Finds a trainable layer that the loss does not depend on, so that it cannot learn.

Example: the forward pass has `x = self.fc0(x).detach()`. The finding is:

    no-gradient in fc0 at step 8: It is trainable but gets no gradient, so the loss does not depend
    on it.
"""

import re

import numpy as np

from layerboard.diagnosis.rule import Check, Explanation, Group, Rule, Symptom
from layerboard.diagnosis.snapshot import Past, Snapshot, State
from layerboard.model.arrays import Array
from layerboard.model.layers import ROOT

LONGEST_REST = 100
_IN_ONE_LAYER = (
    "Look for a detach, stop_gradient, no_grad, rounding or argmax after it, or an output that is "
    "never used. If that is meant, freeze the layer."
)
_IN_ALL_LAYERS = (
    "As no layer has a gradient, check that each step calls backward() between zero_grad() and "
    "step(). Then look for a detach, rounding, argmax or a new tensor on the way to the loss."
)
# BERT and its kind come with a last layer of this name, which most uses of them leave aside.
_OPTIONAL = "pooler"


class LastGradient(State):
    """The latest sampled step at which each parameter had a gradient."""

    per_parameter = ("step",)
    step: Array

    def add(self, now: Snapshot) -> None:
        self.step[now.gradients.logged] = now.step


def no_gradient(now: Snapshot, past: Past) -> Symptom | None:
    """None of a trainable layer's parameters gets a gradient.

    A layer that is used only for some batches is told apart by its weights, which move between
    samples, and one that has had a gradient may rest for `LONGEST_REST` steps. A gradient of exact
    zeros counts only if it has never been anything else, and not while a weight that starts at zero
    may be holding it back.
    """
    parameters, gradients = now.network.parameters, now.gradients
    zero = past.best_gradient_norm == 0
    if not now.facts.disconnected and not zero.any():
        return None
    missing = parameters.named(now.facts.disconnected)
    resting = now.step - past.state(LastGradient).step < LONGEST_REST
    idle = missing & ~resting & ~past.has_moved()
    if (
        (gradients.norm > 0).any() or past.has_only_zero_gradients()
    ) and not past.has_zero_init_block():
        idle |= zero & gradients.logged
    alive = parameters.any_by_layer((missing | parameters.trainable) & ~idle)
    alive |= [_OPTIONAL in each.name.split(".") for each in now.network.layers]
    cut = np.flatnonzero(parameters.any_by_layer(idle) & ~alive)[::-1]
    cut = cut[[not _awaits_tokens(now, now.network.names[each]) for each in cut]]

    def explain(index: int) -> Explanation:
        is_missing = parameters.any_by_layer(missing)[cut[index]]
        seen = "no gradient" if is_missing else "a gradient of exactly zero"
        return Explanation(
            f"It is trainable but gets {seen}, so the loss does not depend on it.",
            _IN_ONE_LAYER if (gradients.norm > 0).any() else _IN_ALL_LAYERS,
            {"gradient_norm": None if is_missing else 0.0, "expected_above": 0.0},
        )

    return Symptom(cut, explain, samples=4, steps=8)


def _awaits_tokens(now: Snapshot, layer: str) -> bool:
    """Whether it is in an expert that was given no token, which is a matter for `idle-experts`."""
    for mixture, tokens in now.facts.expert_tokens.items():
        if mixture == ROOT or layer.startswith(f"{mixture}."):
            inside = layer.removeprefix(f"{mixture}.")
            number = re.search(r"\d+", inside)
            if number and int(number[0]) < len(tokens):
                if not tokens[int(number[0])]:
                    return True
            elif "expert" in inside and not all(tokens):
                return True
    return False


CHECKS = [Check(no_gradient, priority=130, causes=["updates-too-small"], blame_last=True)]
RULE = Rule("no-gradient", CHECKS, group=Group.WEAK_SIGNAL, state=LastGradient)
