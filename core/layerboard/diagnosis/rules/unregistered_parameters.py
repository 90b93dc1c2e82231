"""Finds parameters that the forward pass uses, but that the model does not list and none trains.

Example: a module keeps its hidden layers in a plain Python list. The finding is:

    unregistered-parameters in (root) at step 2: The forward pass uses 4 parameters with 3,136
    values that neither the model nor an optimizer holds, so they are never trained or saved.
"""

import math

from layerboard.diagnosis.rule import Check, Explanation, Rule, Symptom
from layerboard.diagnosis.snapshot import Past, Snapshot


def unregistered_parameters(now: Snapshot, past: Past) -> Symptom | None:
    """It waits three samples, so that any other optimizer has stepped and is known."""
    if not (shapes := now.facts.unregistered):
        return None
    values = sum(map(math.prod, shapes))
    words = Explanation(
        f"The forward pass uses {len(shapes):,} parameter{'s' * (len(shapes) > 1)} with {values:,} "
        "values that neither the model nor an optimizer holds, so they are never trained or saved.",
        "Make every layer in __init__, and keep lists and dicts of them in nn.ModuleList, "
        "nn.ModuleDict or nn.ParameterList. If they are meant to stay fixed, freeze them.",
        {"shapes": shapes[:8], "parameters": len(shapes), "expected": 0},
    )
    return Symptom.of(now.network.whole_model, words, samples=3)


CHECKS = [Check(unregistered_parameters, priority=5, is_setup=True)]
RULE = Rule("unregistered-parameters", CHECKS, measure="updates", section="loop")
