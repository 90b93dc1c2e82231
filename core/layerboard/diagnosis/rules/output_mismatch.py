"""Finds a last activation that does not suit the loss function, or cannot reach the targets.

Example: a classifier ends in `nn.Softmax`, and is trained with `nn.CrossEntropyLoss`. The finding
is:

    output-mismatch in probabilities at step 1: cross_entropy takes raw scores and applies a softmax
    itself, but is given probabilities, so the loss cannot fall far.
"""

from typing import Any

from layerboard.diagnosis.network import Network
from layerboard.diagnosis.rule import Check, Explanation, Group, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot
from layerboard.model import setup
from layerboard.model.setup import BINARY, CATEGORICAL, LossTerm, Summary

# Of the targets' mean square.
MOST_OUT_OF_REACH = 0.05
# How far below zero the loss must be, in units of its first value.
UNBOUNDED = 100
_SOFTMAXES = ("softmax", "log_softmax")
# These cannot give both large positive and large negative scores.
_NO_LOGITS = ("softmax", "sigmoid", "hard_sigmoid", "tanh", "relu", "relu6")
_NO_PROBABILITIES = ("linear", "relu", "leaky_relu", "elu", "selu", "gelu", "tanh", "log_softmax")

Words = tuple[str, str] | None


def output_mismatch(now: Snapshot, past: Past) -> Symptom | None:
    """It goes by the function that made the predictions where that is known, and else by values."""
    for term in now.facts.losses:
        words = next(filter(None, (problem(term) for problem in _PROBLEMS)), None)
        if words := words or _two_activations(term, now.network):
            return _symptom(now, term, words, samples=2)
    # Whether targets are out of reach varies from batch to batch.
    near = [now.network.at(each.layer) for each in now.facts.losses if each.out_of_reach > 0]
    return Symptom.lingering_in(near[0]) if near else None


def risky_output(now: Snapshot, past: Past) -> Symptom | None:
    """These choices can work, so they are reported only in place of what they cause."""
    for term, first in zip(now.facts.losses, past.first.facts.losses, strict=False):
        if term.function not in (setup.SQUARED, setup.ABSOLUTE):
            continue
        if term.activation == "linear" and term.classes > 1 and _is_one_hot(term.targets):
            words = (
                f"The targets are one-hot classes, but {term.name} compares them with an output "
                "that has no activation.",
                "End the model in a softmax, and use a categorical cross-entropy.",
            )
            return _symptom(now, term, words, proven=False)
        if term.activation == "relu" and first.predictions.high == 0 < term.targets.high:
            words = (
                "It ends in a relu that gave 0 for every example from the start, and so passes no "
                "gradient back.",
                "Give the last layer no activation, or a softplus if it must be positive.",
            )
            return _symptom(now, term, words, proven=False)
    return None


def unbounded_loss(now: Snapshot, past: Past) -> Symptom | None:
    """A critic's loss or a log-likelihood may be negative too, so it must also do harm."""
    first, latest = past.first_loss, past.recent_loss
    if now.facts.has_other_optimizers or not latest < -UNBOUNDED * max(abs(first), 1):
        return None
    words = Explanation(
        f"The loss began at {first:.3g}, and its mean since step {past.previous.step:,} is "
        f"{latest:.3g}. It has no lower bound, so the model lowers it just by growing.",
        "Check the loss's sign, and that the last activation gives what the loss takes: "
        "log-probabilities for a negative log-likelihood.",
        {"loss": figure(latest), "expected_above": 0},
    )
    return Symptom.of(now.network.whole_model, words, proven=False)


def _is_one_hot(targets: Summary) -> bool:
    return targets.sums_to_one and targets.whole_share == 1 and targets.low == 0


def _one_class(term: LossTerm) -> Words:
    is_constant = term.predictions.low == term.predictions.high
    fix = "For a yes or no, use one unit with a sigmoid and binary cross-entropy; for a number, no "
    fix += "activation; for classes, one unit for each."
    if term.activation in _SOFTMAXES and is_constant and term.predictions.low in (0, 1):
        return "It ends in a softmax over a single unit, which always gives 1.", fix
    if term.function == CATEGORICAL and term.classes == 1:
        return f"{term.name} compares classes, but there is one output, so it is constant.", fix
    return None


def _into_logits(term: LossTerm) -> Words:
    if term.expects != setup.LOGITS:
        return None
    own = "softmax" if term.function == CATEGORICAL else "sigmoid"
    if term.activation in _NO_LOGITS:
        given = f"the output of a {term.activation}"
    elif term.predictions.sums_to_one and term.classes > 1:
        given = "probabilities"
    else:
        return None
    return (
        f"{term.name} takes raw scores and applies a {own} itself, but is given {given}, so the "
        "loss cannot fall far.",
        f"Remove the last {term.activation or 'softmax'} in training, and apply a {own} only to "
        "predict.",
    )


def _into_logarithms(term: LossTerm) -> Words:
    """Focal losses and policy gradients give it weighted logarithms, so not all others count."""
    if term.expects != setup.LOG_PROBABILITIES or term.is_log_normalized:
        return None
    if term.predictions.sums_to_one:
        given = "probabilities"
    elif term.activation and term.predictions.high > 0:
        given = (
            "raw scores" if term.activation == "linear" else f"the output of a {term.activation}"
        )
    else:
        return None
    return (
        f"{term.name} takes log-probabilities, but is given {given}, so it computes something "
        "else, which goes below zero.",
        "Give it the log_softmax of the raw scores.",
    )


def _into_probabilities(term: LossTerm) -> Words:
    if term.expects != setup.PROBABILITIES:
        return None
    predictions, needed = term.predictions, "sigmoid" if term.function == BINARY else "softmax"
    if predictions.low < 0 or predictions.high > 1.001 or term.activation in _NO_PROBABILITIES:
        ending = {None: "", "linear": " with no activation"}.get(
            term.activation, f" from a {term.activation}"
        )
        given = f"values from {predictions.low:.3g} to {predictions.high:.3g}{ending}"
    elif term.function == CATEGORICAL and term.activation in ("sigmoid", "hard_sigmoid"):
        given = "sigmoids, which do not sum to 1"
    elif term.function == CATEGORICAL and (predictions.highest_sum or 0) > 1.1:
        given = f"rows that sum to as much as {predictions.highest_sum:.3g}"
    else:
        return None
    advice = f"End the model in a {needed}, or in no activation with a loss that takes logits."
    if term.function == CATEGORICAL and (term.targets.highest_sum or 0) > 1.5:
        advice = "Examples have several labels, so use sigmoids with binary cross-entropy."
    elif term.function == BINARY and term.targets.high > 1.5:
        advice = "If the targets are quantities, use a regression loss such as the squared error."
    return f"{term.name} takes probabilities, but is given {given}.", advice


def _classes_as_yes_or_no(term: LossTerm) -> Words:
    """For two classes it comes to the same. Several labels to an example are `target-mismatch`."""
    is_softmax = term.function == BINARY and term.activation == "softmax" and term.classes > 2
    if not (is_softmax and term.targets.sums_to_one):
        return None
    return (
        f"It ends in a softmax over {term.classes:,} classes, but {term.name} takes each output "
        "for a yes or no of its own. That weakens the gradient, and inflates a binary accuracy.",
        "Use a categorical cross-entropy.",
    )


def _two_activations(term: LossTerm, network: Network) -> Words:
    """The scores go through a function that bounds them on their way into the softmax."""
    if term.activation not in _SOFTMAXES or term.layer not in network.position:
        return None
    layer = network.layers[network.position[term.layer]]
    functions = [layer.activation]
    while layer.kind in ("activation", "dropout") and len(sources := network.sources(layer)) == 1:
        functions.append((layer := sources[0]).activation)
    if layer.kind != "dense" or (layer.output_shape or [0])[-1] != term.classes:
        return None
    own, *later = [each for each in reversed(functions) if each] or [layer.followed_by or ""]
    if own not in _NO_LOGITS or (own == term.activation and not later):
        return None
    return (
        f"The scores of {layer.name} go through a {own} before the {term.activation}, so they "
        "cannot tell the classes far apart.",
        f"Remove the {own} after the last layer.",
    )


def _too_narrow(term: LossTerm) -> Words:
    if term.function in (CATEGORICAL, BINARY) or term.has_class_numbers:
        return None
    targets = term.targets
    advice = "Give the last layer no activation, or scale the targets into its range."
    is_known = term.function != ""
    if is_known and term.out_of_reach > MOST_OUT_OF_REACH * (targets.mean**2 + targets.std**2):
        return (
            f"It ends in a {term.activation}, which cannot reach targets from {targets.low:.3g} to "
            f"{targets.high:.3g}.",
            advice,
        )
    if is_known and term.activation == "softmax" and (targets.highest_sum or 0) > 1.2:
        return "It ends in a softmax, whose outputs sum to 1, but the targets do not.", advice
    return None


def _symptom(now: Snapshot, term: LossTerm, words: tuple[str, str], **demands: Any) -> Symptom:
    evidence = {
        "loss": term.name,
        "activation": term.activation,
        "lowest_prediction": figure(term.predictions.low),
        "highest_prediction": figure(term.predictions.high),
        "expected": term.expects,
    }
    return Symptom.of(now.network.at(term.layer), Explanation(*words, evidence), **demands)


_PROBLEMS = (
    _one_class,
    _into_logits,
    _into_logarithms,
    _into_probabilities,
    _classes_as_yes_or_no,
    _too_narrow,
)
_CAUSES = [*Group.ALL, "not-updated", "target-mismatch", "data-scale", "weight-decay"]
CHECKS = [
    Check(output_mismatch, priority=2, causes=_CAUSES, is_setup=True),
    Check(risky_output, priority=11, causes=Group.ALL, is_setup=True),
    Check(unbounded_loss, priority=13, causes=["exploding"], is_setup=True),
]
RULE = Rule("output-mismatch", CHECKS, measure="activations", section="loss_function")
