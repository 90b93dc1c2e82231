"""Finds optimizer steps that overwrite a large part of a weight matrix at once.

Example: a dense network is trained by Adam with a learning rate of 1. The finding is:

    updates-too-large in fc1 at step 0: One step changed fc1/weights by 11.8 times its size (a norm
    of 54.6 against 4.62); under 0.3 is expected, and 0.001 is usual.
"""

import numpy as np

from layerboard.diagnosis.rule import Check, Explanation, Group, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot
from layerboard.model.arrays import Array

LARGE_UPDATE, EXTREME_UPDATE = 0.3, 3.0
INFLATED = 5.0
# A smaller matrix may rightly be fitted in a few large steps.
FEWEST_VALUES = 64


def updates_too_large(now: Snapshot, past: Past) -> Symptom | None:
    """One step changes a weight matrix by `LARGE_UPDATE` of its norm, sample after sample.

    RMSprop and Adagrad begin with two steps that are far larger than the rest, so it takes three.
    A single step of `EXTREME_UPDATE` is enough, as it leaves nothing of the weights. Large steps
    inflate the weights, which lowers the ratio but repairs nothing, so the finding stands while
    any matrix is `INFLATED` times its first size.
    """
    parameters = now.network.parameters
    ratio = now.updates.norm / now.cached(_matrix_size)
    near = ratio >= LARGE_UPDATE / 10
    is_inflated = _is_inflated(now, past)
    if not is_inflated and not near.any():
        return None
    # A line search or a convex fit may rightly get there in a few large steps.
    least = EXTREME_UPDATE if past.has_loss_halved() else LARGE_UPDATE
    large = _largest_first(ratio, ratio >= least)

    def explain(index: int) -> Explanation:
        at = large[index]
        tag, change, norm = parameters.tags[at], now.updates.norm[at], now.weights.norm[at]
        limit = LARGE_UPDATE * now.cached(_matrix_size)[at]
        if norm > 0:
            message = (
                f"One step changed {tag} by {figure(change / norm):g} times its size (a norm of "
                f"{change:.3g} against {norm:.3g}); under {LARGE_UPDATE} is expected, and 0.001 is "
                "usual."
            )
            evidence = {"update_ratio": figure(change / norm), "expected_below": LARGE_UPDATE}
        else:
            message = f"One step took {tag} from zero to a norm of {change:.3g}; under "
            message += f"{limit:.3g} is expected."
            evidence = {"update_norm": figure(change), "expected_below": figure(limit)}
        return Explanation(message, _slow_down(now, at), {"tensor": f"{tag}/updates", **evidence})

    samples = 1 if (ratio >= EXTREME_UPDATE).any() else 3
    lingering = parameters.layer if is_inflated else parameters.layer[near]
    return Symptom(parameters.layer[large], explain, samples, lingering=lingering)


def weights_jumped(now: Snapshot, past: Past) -> Symptom | None:
    """A matrix is `INFLATED` times what it was at the previous regular sample, and grew fast.

    This finds large steps that fell between two samples. Fast means by a tenth of `LARGE_UPDATE`
    at every step between them, which ordinary learning does not do.
    """
    parameters, before = now.network.parameters, past.previous_regular
    growth = now.cached(_matrix_size) / before.cached(_matrix_size)
    limit = max(INFLATED, np.float64(1 + LARGE_UPDATE / 10) ** (now.step - before.step))
    jumped = growth >= limit
    if not jumped.any() and not _is_inflated(now, past):
        return None
    large = _largest_first(growth, jumped)

    def explain(index: int) -> Explanation:
        at = large[index]
        tag, most = parameters.tags[at], limit * before.cached(_matrix_size)[at]
        return Explanation(
            f"The norm of {tag} has grown from {before.weights.norm[at]:.3g} at step {before.step} "
            f"to {now.weights.norm[at]:.3g}; under {most:.3g} is expected.",
            _slow_down(now, at),
            {"tensor": tag, "growth": figure(growth[at]), "expected_below": figure(limit)},
        )

    return Symptom(parameters.layer[large], explain, lingering=parameters.layer)


def large_first_step(now: Snapshot, past: Past) -> Symptom | None:
    """The first step was half as large as is reported by itself, which counts if harm follows."""
    first = past.first
    ratio = first.updates.norm / first.cached(_matrix_size)
    large = _largest_first(ratio, ratio >= LARGE_UPDATE / 2)
    if 2 * len(large) <= np.isfinite(ratio).sum() or past.has_loss_halved():
        return None
    tag = now.network.parameters.tags[at := large[0]]
    change, norm = first.updates.norm[at], first.weights.norm[at]
    words = Explanation(
        f"Step {first.step:,} changed {tag} by a norm of {change:.3g} against its own {norm:.3g}, "
        "where a thousandth is usual, and the model has not recovered.",
        _slow_down(first, at),
        {"tensor": f"{tag}/updates", "update_norm": figure(change), "expected": figure(norm / 1e3)},
    )
    return Symptom.of(now.network.parameters.layer[large[:1]], words, proven=False)


def weights_inflated(now: Snapshot, past: Past) -> Symptom | None:
    """A matrix has grown `INFLATED` times, which counts only if the model does not learn."""
    growth = now.cached(_matrix_size) / past.first.cached(_matrix_size)
    large = _largest_first(growth, growth >= INFLATED)
    if not len(large) or past.has_loss_halved():
        return None
    tag, first = now.network.parameters.tags[at := large[0]], past.first
    words = Explanation(
        f"The norm of {tag} has grown from {first.weights.norm[at]:.3g} to "
        f"{now.weights.norm[at]:.3g}, and the model has not learned from it.",
        _slow_down(now, at),
        {"tensor": tag, "growth": figure(growth[at]), "expected_below": INFLATED},
    )
    return Symptom.of(now.network.parameters.layer[large[:1]], words, proven=False)


def _matrix_size(sample: Snapshot) -> Array:
    """What a change of each matrix is compared with. NaN for other and for tiny parameters.

    A weight that starts at or near zero has to change by more than itself. So a matrix of `n`
    values counts as having a norm of at least `n ** 0.25`, that of a square one which keeps the
    signal's size.
    """
    count = sample.weights.count
    judged = sample.network.parameters.is_matrix & (count >= FEWEST_VALUES)
    return np.where(judged, np.maximum(sample.weights.norm, np.sqrt(np.sqrt(count))), np.nan)


def _is_inflated(now: Snapshot, past: Past) -> bool:
    return bool((now.cached(_matrix_size) >= INFLATED * past.first.cached(_matrix_size)).any())


def _largest_first(values: Array, chosen: Array) -> Array:
    positions = np.flatnonzero(chosen)
    return positions[np.argsort(-values[positions], kind="stable")]


def _slow_down(now: Snapshot, parameter: int) -> str:
    return (
        f"Lower the learning rate{now.rate_note(parameter)} or warm it up, and check the scale of "
        "the loss and the inputs."
    )


CHECKS = [
    Check(updates_too_large, priority=70, causes=Group.ALL, damages_weights=True, follows_up=True),
    Check(weights_jumped, priority=80, causes=Group.ALL, damages_weights=True),
    Check(
        large_first_step, priority=84, causes=["dead-units", "vanishing-gradients"], is_setup=True
    ),
    Check(weights_inflated, priority=85, is_setup=True),
]
RULE = Rule("updates-too-large", CHECKS, group=Group.DIVERGENCE, measure="updates")
