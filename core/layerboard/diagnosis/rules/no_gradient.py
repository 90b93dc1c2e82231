"""Finds a trainable layer that the loss does not depend on, so that it cannot learn.

Example: the forward pass has `x = self.fc0(x).detach()`. The finding is:

    no-gradient in fc0 at step 8: It is trainable but gets no gradient, so the loss does not depend
    on it.
"""

import re
from collections.abc import Iterator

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
_NUMBER, _ROUTER = re.compile(r"\d+"), re.compile(r"[^.]*(rout|gat(e|ing))")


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
    waiting = set(_awaiting_tokens(now)) if len(cut) else set()
    cut = cut[[now.network.names[each] not in waiting for each in cut]]

    def explain(index: int) -> Explanation:
        is_missing = parameters.any_by_layer(missing)[cut[index]]
        seen = "no gradient" if is_missing else "a gradient of exactly zero"
        return Explanation(
            f"It is trainable but gets {seen}, so the loss does not depend on it.",
            _IN_ONE_LAYER if (gradients.norm > 0).any() else _IN_ALL_LAYERS,
            {"gradient_norm": None if is_missing else 0.0, "expected_above": 0.0},
        )

    return Symptom(cut, explain, samples=4, steps=8)


def _awaiting_tokens(now: Snapshot) -> Iterator[str]:
    """The layers of experts that were given no token, which is a matter for `idle-experts`."""
    for mixture, tokens in now.facts.expert_tokens.items():
        if all(tokens):
            continue
        prefix = "" if mixture == ROOT else f"{mixture}."
        inside = [each[len(prefix) :] for each in now.network.names if each.startswith(prefix)]
        members = [each for each in inside if "expert" in each]
        members = members or [each for each in inside if not _ROUTER.match(each)]
        numbers = [int(found[0]) if (found := _NUMBER.search(each)) else -1 for each in members]
        # Other numbers, as in Keras's dense_7, do not say which expert is which.
        if set(numbers).issuperset(range(len(tokens))):
            idle = {place for place, count in enumerate(tokens) if not count}
            members = [each for each, at in zip(members, numbers, strict=True) if at in idle]
        yield from (prefix + each for each in members)


CHECKS = [Check(no_gradient, priority=130, causes=["updates-too-small"], blame_last=True)]
RULE = Rule("no-gradient", CHECKS, group=Group.WEAK_SIGNAL, state=LastGradient)
