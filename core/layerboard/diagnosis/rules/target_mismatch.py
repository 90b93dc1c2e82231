"""Finds targets whose shape or values do not suit the predictions or the loss function.

Example: a model's output has the shape (32, 1), and its targets (32,). The finding is:

    target-mismatch in head at step 0: mse_loss is given predictions of shape (32, 1) and targets of
    shape (32,), so it compares every prediction with every example's target.
"""

from layerboard.diagnosis.rule import Check, Explanation, Group, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot, State
from layerboard.model.setup import BINARY, CATEGORICAL, LossTerm

# Labels with noise, as for a GAN, go a little outside 0 to 1.
LABEL_NOISE = 0.3
# A batch may happen to have none of the wrong targets, so a finding outlasts this many samples.
SAMPLES_TO_FORGET = 4

Words = tuple[str, str] | None


class LastSeen(State):
    """The layer of the latest mismatch, and how many samples ago that was."""

    layer: str | None = None
    age = 0

    def add(self, now: Snapshot) -> None:
        self.age += 1
        if found := _found(now):
            self.layer, self.age = found[0], 0


def target_mismatch(now: Snapshot, past: Past) -> Symptom | None:
    seen = past.state(LastSeen)
    if found := _found(now):
        return Symptom.of(now.network.at(found[0]), found[1])
    if seen.layer is not None and seen.age < SAMPLES_TO_FORGET:
        return Symptom.lingering_in(now.network.at(seen.layer))
    return None


def _found(now: Snapshot) -> tuple[str, Explanation] | None:
    for term in now.facts.losses:
        if words := next(filter(None, (problem(term) for problem in _PROBLEMS)), None):
            evidence = {
                "loss": term.name,
                "target_shape": term.targets.shape,
                "lowest_target": figure(term.targets.low),
                "highest_target": figure(term.targets.high),
                "expected_for_shape": term.predictions.shape,
            }
            return term.layer, Explanation(*words, evidence)
    return None


def _broadcast(term: LossTerm) -> Words:
    """Quantile and ensemble losses broadcast on purpose, but not across the batch."""
    ours, theirs = tuple(term.predictions.shape), tuple(term.targets.shape)
    if term.function == CATEGORICAL or ours == theirs or not (ours and theirs):
        return None
    given = f"{term.name} is given predictions of shape {ours} and targets of shape {theirs}"
    long_ours, long_theirs = ([size for size in each if size > 1] for each in (ours, theirs))
    if term.function and long_ours == long_theirs and len(long_ours) == 1:
        if ours[::-1].index(long_ours[0]) == theirs[::-1].index(long_ours[0]):
            return None
        return (
            f"{given}, so it compares every prediction with every example's target.",
            "Give both the same shape, with squeeze(-1) on one or unsqueeze(-1) on the other.",
        )
    if len(ours) != 2 or len(theirs) != 2 or ours[0] != theirs[0] or term.targets.whole_share < 1:
        return None
    # The heads of an ensemble share one column on purpose, which then is no set of class numbers.
    are_classes = term.targets.low == 0 and term.targets.high == ours[1] - 1 > 0
    if (are_classes and term.function) or (ours[1] == 1 and term.targets.sums_to_one):
        return (
            f"{given}, so one column is compared with all of the other's.",
            "Give the last layer one unit for each column of the targets. For class numbers, use a "
            "cross-entropy that takes them, or make them one-hot.",
        )
    return None


def _not_binary(term: LossTerm) -> Words:
    low, high = term.targets.low, term.targets.high
    if term.function != BINARY or -LABEL_NOISE <= low <= high <= 1 + LABEL_NOISE:
        return None
    advice = (
        "Scale the targets to lie from 0 to 1, or use a regression loss and no last activation."
    )
    if term.targets.whole_share == 1 and high - low <= 20:
        advice = (
            "For two classes, label them 0 and 1. For more, give the last layer one unit for each, "
            "with a softmax and a categorical cross-entropy."
        )
    return (
        f"{term.name} needs targets from 0 to 1, but they go from {low:.3g} to {high:.3g}, so the "
        "loss can fall below zero without end.",
        advice,
    )


def _not_classes(term: LossTerm) -> Words:
    targets = term.targets
    if term.function != CATEGORICAL or not term.has_class_numbers:
        return None
    if targets.whole_share < 1:
        return (
            f"{term.name} needs class numbers, but the targets are fractions from "
            f"{targets.low:.3g} to {targets.high:.3g}, which are cut to whole numbers.",
            "Scale only the inputs, and leave the labels as they are. If the targets are "
            "quantities, use a regression loss.",
        )
    if targets.high >= term.classes:
        return (
            f"The targets name class {targets.high:.0f}, but there are {term.classes:,} outputs.",
            "Number the classes from 0, and give the last layer one unit for each.",
        )
    return None


def _not_shares(term: LossTerm) -> Words:
    """A contrastive loss has several positives on purpose, but its scores are no layer's output."""
    targets, most = term.targets, term.targets.highest_sum or 0
    competes = term.function == CATEGORICAL or term.activation == "softmax"
    if not (competes and term.activation and term.function in (CATEGORICAL, BINARY)):
        return None
    if targets.whole_share == 1 and (targets.low, targets.high) == (0, 1) and most > 1:
        return (
            f"An example has up to {most:.0f} labels, but a softmax lets the classes share a "
            "probability of only 1.",
            "For several labels at once, end in a sigmoid, and use binary cross-entropy.",
        )
    # One-hot rows may be weighted, but then none is negative, and each has just one entry.
    if term.has_class_numbers or not (targets.low < 0 or most > max(1.5, 1.1 * targets.high)):
        return None
    return (
        f"{term.name} needs each example's targets to be shares of 1, but they go from "
        f"{targets.low:.3g} to {targets.high:.3g} and sum to as much as {most:.3g}.",
        "For quantities, use a regression loss and no last activation. For several labels at once, "
        "end in a sigmoid, and use binary cross-entropy. For one class, make the targets one-hot.",
    )


_PROBLEMS = (_broadcast, _not_binary, _not_classes, _not_shares)
_CAUSES = [*Group.ALL, "not-updated", "data-scale", "weight-decay"]
CHECKS = [Check(target_mismatch, priority=3, causes=_CAUSES, is_setup=True)]
RULE = Rule(
    "target-mismatch", CHECKS, measure="activations", section="loss_function", state=LastSeen
)
