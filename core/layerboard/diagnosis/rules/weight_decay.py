"""Finds a weight decay that shrinks the weights faster than the gradient can build them.

Example: a language model is trained by Adam with `weight_decay=0.01`. The finding is:

    weight-decay in (root) at step 200: Decay outweighs the gradient: embed/weights has shrunk from
    a norm of 69.3 to 1.2.
"""

import numpy as np

from layerboard.diagnosis.rule import Check, Explanation, Group, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot

SHRUNK, POOR_LOSS = 0.4, 0.7


def weight_decay(now: Snapshot, past: Past) -> Symptom | None:
    """Most matrices have shrunk under a decay, or under a penalty in the loss.

    A strong decay on a model that learns is sound. So unless the loss is poor, this is reported
    only in place of what it causes.
    """
    parameters, facts = now.network.parameters, past.latest.facts
    kept = now.weights.norm / past.first.weights.norm
    matrices = np.flatnonzero(parameters.is_matrix & parameters.trainable & np.isfinite(kept))
    shrunk = matrices[kept[matrices] < SHRUNK]
    if not len(shrunk) or 2 * len(shrunk) < len(matrices):
        return None
    decay = max((each.weight_decay for each in facts.groups), default=0.0)
    if not decay and not _has_large_penalty(past):
        return None
    at, share = shrunk[kept[shrunk].argmin()], past.latest.share_of_guess
    message = (
        f"Decay outweighs the gradient: {parameters.tags[at]} has shrunk from a norm of "
        f"{past.first.weights.norm[at]:.3g} to {now.weights.norm[at]:.3g}."
    )
    if share > 0:
        message += f" The latest batch's loss is {share:.0%} of that of a constant guess."
    advice = "Lower the penalty on the weights in the loss, by ten times or more."
    if decay:
        advice = f"Lower weight_decay (now {decay:.3g}) by ten times or more."
        if any(
            e.weight_decay and "Adam" in e.optimizer and not e.is_decoupled for e in facts.groups
        ):
            advice += (
                " Adam adds it to the gradient, where it acts far more strongly than in AdamW."
            )
    evidence = {
        "tensor": parameters.tags[at],
        "share_left": figure(kept[at]),
        "expected_above": SHRUNK,
    }
    words = Explanation(message, advice, evidence)
    return Symptom.of(now.network.whole_model, words, samples=2, proven=share > POOR_LOSS)


def _has_large_penalty(past: Past) -> bool:
    """Whether the first loss was well above what the predictions and targets account for."""
    terms = past.first.facts.losses
    values = [each.value for each in terms if each.value is not None]
    return len(values) == len(terms) == 1 and past.first_loss > 1.5 * values[0]


_CAUSES = [Group.WEAK_SIGNAL, Group.UNIT_FAULTS, "updates-too-large"]
CHECKS = [
    Check(
        weight_decay, priority=10, causes=_CAUSES, is_setup=True, follows_up=True, runs_at_end=True
    )
]
RULE = Rule("weight-decay", CHECKS, measure="weights", section="weight_norm")
