"""Finds inputs or targets that are far from unit scale, where that does harm.

Example: a classifier is given pixels from 0 to 255. The finding is:

    data-scale in conv at step 0: A column of (data)/inputs has a root mean square of 131, and
    nothing rescales it before this layer. The first loss is 48 times that of a blind guess.

Large numbers alone are no fault. So unless the first loss shows the harm, this is reported only in
place of what it causes, such as saturation, a NaN, or a loss that does not fall.
"""

import math
from functools import partial

import numpy as np

from layerboard.diagnosis.rule import Check, Explanation, Group, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot
from layerboard.model.setup import ABSOLUTE, BINARY, CATEGORICAL, SQUARED, Input

LARGE_INPUT, SMALL_INPUT = 20.0, 5e-3
# Targets that slow a model down, and those that no usual learning rate could be blamed beside.
LARGE_TARGET, HUGE_TARGET = 50.0, 300.0
# A first layer that is given unit-scale inputs gives about 1.
LARGE_OUTPUT, SMALL_OUTPUT = 3.0, 0.1
OVERCONFIDENT = 3.0


def input_scale(now: Snapshot, past: Past) -> Symptom | None:
    """The first sample shows any rescaling, as later the weights make up for the scale."""
    if not (odd := _odd_input(now)) or not (first := _odd_input(past.first)):
        return None
    is_large, layer = first.largest_column > 1, _first_weighted_layer(past.first)
    if layer is None or _is_rescaled(past.first, layer, first):
        return None
    excess = _first_loss_over_blind_guess(past) if is_large else 0.0
    size = f"{'A' if is_large else 'The largest'} column of {odd.tag} has a root mean square of"
    message = f"{size} {odd.largest_column:.3g}, and nothing rescales it before this layer."
    if excess > OVERCONFIDENT:
        message += f" The first loss is {excess:.2g} times that of a blind guess."
    advice = "Standardize each column of the inputs, or divide pixels by their largest value once."
    if not odd.largest_column:
        advice = "Convert the inputs to floats before scaling, and check how they are loaded."
    if _large_targets(now):
        advice += " Standardize the targets too."
    evidence = {"tensor": odd.tag, "largest_column": figure(odd.largest_column), "expected": 1}
    words = Explanation(message, advice, evidence)
    return Symptom.of(np.array([layer]), words, proven=excess > OVERCONFIDENT)


def rescaled_twice(now: Snapshot, past: Past) -> Symptom | None:
    """The inputs are of a usual size, but the layers before the first weights make them tiny."""
    layer, outputs = _first_weighted_layer(now), now.network.outputs
    if layer is None or len(now.facts.inputs) != 1 or _odd_input(now):
        return None
    before = np.flatnonzero(outputs.layer < layer)
    tiny = before[now.activations.peak[before] < SMALL_INPUT]
    if not len(tiny) or tiny[-1] != before[-1]:
        return None
    tag, peak = outputs.tags[tiny[0]], now.activations.peak[tiny[0]]
    words = Explanation(
        f"It scales the inputs down so far that {tag} reaches only {peak:.3g}.",
        "Rescale the inputs once: in the model or in the data's preparation, but not in both.",
        {"tensor": tag, "largest_value": figure(peak), "expected": 1},
    )
    return Symptom.of(outputs.layer[tiny[:1]], words, proven=False)


def target_scale(now: Snapshot, past: Past, least: float) -> Symptom | None:
    """A model that rescales its own output starts near the targets' size."""
    size, terms = _large_targets(now), past.first.facts.losses
    if size < least or not terms:
        return None
    if max(-terms[0].predictions.low, terms[0].predictions.high) > size / 10:
        return None
    words = Explanation(
        f"(data)/targets has a root mean square of {size:.3g}, but the model began with outputs "
        "near 1, and is slow to grow that far.",
        "Standardize the targets for training, and undo that to predict. As they are, they need "
        "many more steps, and a learning rate to suit them.",
        {"tensor": "(data)/targets", "root_mean_square": figure(size), "expected": 1},
    )
    return Symptom.of(now.network.at(terms[0].layer), words, proven=False)


def _odd_input(now: Snapshot) -> Input | None:
    odd = (e for e in now.facts.inputs if not SMALL_INPUT < e.largest_column < LARGE_INPUT)
    # One input of several may well be left at zero.
    return next((each for each in odd if each.largest_column or len(now.facts.inputs) == 1), None)


def _large_targets(now: Snapshot) -> float:
    """Their root mean square if they are large, and otherwise 0."""
    for term in now.facts.losses[:1]:
        size = math.hypot(term.targets.mean, term.targets.std)
        if term.function in (SQUARED, ABSOLUTE) and size > LARGE_TARGET:
            return size
    return 0.0


def _first_weighted_layer(now: Snapshot) -> int | None:
    """None if it is an embedding, which takes indices, or a normalization comes first or next."""
    layers = now.network.layers
    weighted = [at for at, e in enumerate(layers) if e.parameters or e.kind == "normalization"]
    kinds = [layers[at].kind for at in weighted[:2]]
    if not kinds or kinds[0] not in ("dense", "convolution", "recurrent"):
        return None
    is_normalized = kinds[-1] == "normalization" and not layers[weighted[0]].activation
    return None if is_normalized else weighted[0]


def _is_rescaled(now: Snapshot, layer: int, odd: Input) -> bool:
    outputs, sizes = now.network.outputs, now.activations.rms
    before, own = sizes[outputs.layer < layer], outputs.layer == layer
    if odd.largest_column < 1:
        return bool(
            (before > SMALL_OUTPUT).any() or (now.activations.std[own] > SMALL_OUTPUT).any()
        )
    if (before < LARGE_OUTPUT).any():
        return True
    # A bounded function hides its input's size, but not that it has reached its ends.
    is_bounded = own & outputs.is_bounded & ~outputs.is_before_function
    # A gated cell's end is tanh(1) after its first step.
    end = 0.75 if now.network.layers[layer].kind == "recurrent" else 0.99
    return not (np.where(is_bounded, now.activations.peak > end, sizes > LARGE_OUTPUT) & own).any()


def _first_loss_over_blind_guess(past: Past) -> float:
    """A classifier that starts out sure of itself has to unlearn that first."""
    for term in past.first.facts.losses[:1] if past.is_from_start else ():
        if term.function in (CATEGORICAL, BINARY) and term.value is not None:
            return term.value / math.log(
                max(term.classes, 2) if term.function == CATEGORICAL else 2
            )
    return 0.0


_OF_HUGE_TARGETS = [Group.DIVERGENCE, "saturation", "data-scale"]
CHECKS = [
    Check(input_scale, priority=6, causes=[*Group.ALL, "data-scale"], is_setup=True),
    Check(rescaled_twice, priority=6, causes=[Group.WEAK_SIGNAL, "dead-units"], is_setup=True),
    Check(partial(target_scale, least=HUGE_TARGET), 7, causes=_OF_HUGE_TARGETS, is_setup=True),
    Check(partial(target_scale, least=LARGE_TARGET), 12, causes=["saturation"], is_setup=True),
]
RULE = Rule("data-scale", CHECKS, measure="activations", section="data")
