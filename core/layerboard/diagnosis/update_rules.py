"""Rules about what the optimizer does to the weights: too much, too little or nothing."""

import numpy as np

from layerboard.diagnosis.flow_rules import has_moved
from layerboard.diagnosis.snapshot import Past, Snapshot
from layerboard.diagnosis.symptom import Explanation, Symptom, figure
from layerboard.stats.reading import Array

LARGE_UPDATE, RUINOUS_UPDATE = 0.3, 3.0
FEWEST_VALUES = 64
SMALL_IN_MODEL, SMALL_IN_LAYER = 1e-5, 1e-7
CLEAR_GRADIENT = 1e-3
# Ten times the spacing of float32 values: an update this large cannot be rounded away.
_VISIBLE = 1e-6


def updates_too_large(now: Snapshot, past: Past) -> Symptom | None:
    """One step changes a weight matrix by `LARGE_UPDATE` of its norm, sample after sample.

    A weight that starts at or near zero must change by more than itself. So a matrix of `n` values
    counts as having a norm of at least `n ** 0.25`, that of a square one which keeps the signal's
    size. A single step of `RUINOUS_UPDATE` is enough, as it leaves nothing of the weights.
    """
    count = now.weights.count
    ratio = now.updates.norm / np.maximum(now.weights.norm, np.sqrt(np.sqrt(count)))
    judged = now.network.parameters.is_matrix & (count >= FEWEST_VALUES)
    # Large steps inflate the weights, which lowers the ratio without mending anything.
    if not len(near := np.flatnonzero(judged & (ratio >= LARGE_UPDATE / 10))):
        return None
    large = near[ratio[near] >= LARGE_UPDATE]
    large = large[np.argsort(-ratio[large], kind="stable")]

    def explain(index: int) -> Explanation:
        at = large[index]
        return Explanation(
            f"One step changed {now.network.parameters.tags[at]} by {ratio[at]:.3g} times its "
            f"size; under {LARGE_UPDATE} is expected, and 0.001 is usual.",
            f"Lower the learning rate{_now_at(now)} or warm it up, and check the scale of the loss "
            "and the inputs.",
            {"update_ratio": figure(ratio[at]), "expected_below": LARGE_UPDATE},
        )

    samples = 1 if len(large) and ratio[large[0]] >= RUINOUS_UPDATE else 2
    layer = now.network.parameters.layer
    return Symptom(layer[large], explain, samples, lingering=layer[near])


def updates_too_small(now: Snapshot, past: Past) -> Symptom | None:
    """A matrix has a clear gradient, yet no step has ever moved it by a useful amount.

    The limit is `SMALL_IN_MODEL` of its norm if no other matrix does better, and `SMALL_IN_LAYER`
    otherwise, since fine-tuning slows some layers on purpose. Going by the best step so far leaves
    out a decayed learning rate, asking for a gradient of `CLEAR_GRADIENT` of the weight leaves out
    a converged model, and a warm-up is waited for.
    """
    parameters, best = now.network.parameters, past.best_update_ratio
    slow = parameters.is_matrix & (best < SMALL_IN_MODEL)
    if not slow.any() or not past.is_from_start or is_warming_up(now, past):
        return None
    others_move = (parameters.is_matrix & (best >= SMALL_IN_MODEL)).any()
    limit = SMALL_IN_LAYER if others_move else SMALL_IN_MODEL
    pulled = now.gradients.norm >= CLEAR_GRADIENT * now.weights.norm
    small = np.flatnonzero(slow & (best < limit) & pulled & ~_has_jumped(now, past))

    def explain(index: int) -> Explanation:
        at = small[index]
        return Explanation(
            f"No sampled step has changed {parameters.tags[at]} by more than {best[at]:.1e} of its "
            f"size; over {limit:.0e} is expected, and 0.001 is usual.",
            "Raise this layer's learning rate, or freeze it."
            if others_move
            else f"Raise the learning rate{_now_at(now)}, and check its schedule and any clipping.",
            {"update_ratio": figure(best[at]), "expected_above": limit},
        )

    lingering = parameters.layer[slow & (best < limit)]
    return Symptom(parameters.layer[small], explain, samples=3, steps=50, lingering=lingering)


def not_updated(now: Snapshot, past: Past) -> Symptom | None:
    """A parameter has a gradient, but stays exactly as it is.

    Either it is in no optimizer, or its update is zero though the learning rate times the gradient
    is too large to be rounded away. One that moves between samples, by another optimizer or by
    hand, is well.
    """
    parameters, facts = now.network.parameters, now.facts
    still = now.updates.norm == 0
    if not facts.unoptimized and not still.any():
        return None
    outside = parameters.named(facts.unoptimized) & ~parameters.named(facts.disconnected)
    outside &= ~(now.gradients.norm == 0) & ~(now.updates.norm > 0)
    step = (facts.learning_rate or 0) * now.gradients.norm
    skipped = still & (step > _VISIBLE * now.weights.norm) & (now.gradients.rms > _VISIBLE)
    skipped &= ~now.has_half_weights & ~(past.best_update_ratio > 0)
    stuck = np.flatnonzero((outside | skipped) & ~has_moved(now, past))

    def explain(index: int) -> Explanation:
        at = stuck[index]
        why = "is in no optimizer" if outside[at] else "the optimizer leaves it exactly as it is"
        norm = now.gradients.norm[at]
        return Explanation(
            f"{parameters.tags[at]} has a gradient, but {why}.",
            "Give the optimizer every parameter, after the last layer is added or replaced, with a "
            "learning rate above 0. If it should stay as it is, freeze it.",
            {
                "gradient_norm": None if np.isnan(norm) else figure(norm),
                "update_norm": 0.0,
                "expected_above": 0.0,
            },
        )

    return Symptom(parameters.layer[stuck], explain, samples=4, steps=8)


def is_warming_up(now: Snapshot, past: Past) -> bool:
    """Whether the learning rate has risen since the previous sample, or else the updates have."""
    rate, before = now.facts.learning_rate, past.previous.facts.learning_rate
    if rate is not None and before is not None:
        return rate > before
    return bool(np.nansum(now.updates.norm) > 1.2 * np.nansum(past.previous.updates.norm))


def _has_jumped(now: Snapshot, past: Past) -> Array:
    """Which weights have changed far more since the previous sample than sampled steps explain.

    Their real updates fall on steps that are not sampled, as with an optimizer that takes turns.
    """
    before = past.previous
    change = np.abs(now.weights.norm / before.weights.norm - 1)
    jumped: Array = change > (now.step - before.step) * 10 * past.best_update_ratio + _VISIBLE
    return jumped


def _now_at(now: Snapshot) -> str:
    rate = now.facts.learning_rate
    return "" if rate is None else f" (now {rate:.3g})"
