"""Finds a loss that is no better than a constant guess, where no other rule says why.

Example: a line with a slope of 8 is fitted by RMSprop at 0.001 for 200 steps. The finding is:

    not-learning in (root) at step 200: After 200 steps the loss is 1.2 times that of the best
    constant prediction, which ignores the inputs.

It needs the targets, and a training loss that is nothing but their error. That leaves out GANs and
policy gradients, whose losses need not fall.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from layerboard.diagnosis.loss_curve import LossCurve
from layerboard.diagnosis.network import Network
from layerboard.diagnosis.rule import ANY_RULE, Check, Explanation, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot, State
from layerboard.model.setup import BINARY, CATEGORICAL, LOG_PROBABILITIES, LOGITS, LossTerm

# The loss over a constant's, above which it does not learn: once it is level, and while it falls.
NO_BETTER, TOO_SLOW = 0.99, 0.95
NEAR, STANDARD_ERRORS = 1.1, 2.5
# Below this loss of a constant, one class is rare. The batches must then hold enough of it,
# about twenty examples, to add up to this loss.
RARE, ENOUGH_NATS = 0.3, 100
# A run may begin on a plateau, so it gets longer while it is still going on.
STEPS_WHILE_RUNNING, STEPS_AT_END = 500, 100
# Predictions that vary by this share of what the targets do cannot account for much of them.
FLAT = 0.05
SMALL_UPDATE, LARGE_UPDATE = 3e-4, 3e-2
_RULED_OUT = (
    "No NaN, dead or saturated layer, missing gradient, or mismatch of output, targets and loss "
    "was found."
)
_CHECK_PAIRS = "Check that each input still goes with its own target."


class _Batch(NamedTuple):
    step: int
    value: float
    guess: float
    term: LossTerm


class Batches(State):
    """The latest samples that had one loss term, and the training loss at their steps."""

    def __init__(self, network: Network) -> None:
        self.latest: deque[_Batch] = deque(maxlen=4)
        self.training_loss: dict[int, float] = {}

    def add(self, now: Snapshot) -> None:
        terms = now.facts.losses
        if len(terms) != 1 or not now.has_plain_loss or not terms[0].is_hard_to_guess:
            self.latest.clear()
        elif (term := terms[0]).value is not None and term.guess_on_batch:
            self.latest.append(_Batch(now.step, term.value, term.guess_on_batch, term))
        known = self.training_loss | dict(now.signal("loss").tolist())
        self.training_loss = {e.step: known[e.step] for e in self.latest if e.step in known}

    def is_whole_loss(self) -> bool:
        """Whether the training loss has been a steady multiple of the term."""
        pairs = [(self.training_loss.get(each.step), each.value) for each in self.latest]
        ratios = [whole / term for whole, term in pairs if whole is not None and term > 0]
        return len(ratios) > 1 and 0 < max(ratios) < 1.25 * min(ratios)

    def are_typical(self) -> bool:
        """Batches that lack a rare class or the outliers would favour the constant."""
        last = self.latest[-1].term
        usual = last.constant_guess or 0
        if last.function in (CATEGORICAL, BINARY) and usual < RARE:
            per_label = last.classes if last.function == CATEGORICAL else 1
            values = math.prod(last.predictions.shape) / per_label
            if values * sum(each.guess for each in self.latest) < ENOUGH_NATS:
                return False
        return bool(np.mean([each.guess for each in self.latest]) > usual / 2)


def not_learning(now: Snapshot, past: Past) -> Symptom | None:
    """The latest batches are compared with the constant's loss on those very batches."""
    batches, curve = past.state(Batches), past.loss_until(now)
    steps = now.step - past.first.step
    if steps < STEPS_AT_END or not batches.is_whole_loss():
        return None
    is_falling = curve.fall(*_last_two_quarters(now.step, steps)) > 0
    ratio, noise = _over_guess(list(batches.latest), curve, now.step, max(steps / 8, 20))
    if not ratio > TOO_SLOW:
        return None
    # A model that has hardly moved cannot have found even a weak signal.
    has_moved = not (past.best_update_ratio[now.network.parameters.is_matrix] < SMALL_UPDATE).all()
    is_clear = not has_moved or ratio - noise > (TOO_SLOW if is_falling else NO_BETTER)
    is_certain = is_clear and batches.are_typical()
    may_yet_learn = steps < STEPS_WHILE_RUNNING or is_falling or past.is_warming_up()
    if not is_certain or (may_yet_learn and not now.facts.final):
        return Symptom.lingering_in(now.network.whole_model)
    level = "no better than" if NO_BETTER < ratio < NEAR else f"{ratio:.2g} times"
    message = (
        f"After {steps:,} steps the loss is {level} that of the best constant prediction, which "
        f"ignores the inputs. {_after_cleared(past) or _RULED_OUT}"
    )
    # Well above the constant and below its own start, it has yet to reach even that.
    start = past.first.step
    quarters = (start, start + steps / 4), (now.step - steps / 4, now.step + 1)
    is_on_its_way = ratio > NEAR and curve.fall(*quarters) > 0
    advice, update_ratio = _advice(past, is_falling or is_on_its_way)
    if ratio < NEAR and not past.cleared:
        advice += f" {_CHECK_PAIRS}"
    evidence = {"over_constant_guess": figure(ratio), "update_ratio": update_ratio}
    words = Explanation(message, advice, evidence | {"expected_below": TOO_SLOW})
    return Symptom.of(now.network.whole_model, words)


def not_recovered(now: Snapshot, past: Past) -> Symptom | None:
    """A warning has cleared, but the loss is no lower than at the start. It needs no targets."""
    start, curve = past.first.step, past.loss_until(now)
    steps = now.step - start
    if not past.cleared or steps < STEPS_AT_END or not past.latest.has_plain_loss:
        return None
    first, latest = curve.mean(start, start + 3), curve.mean(now.step - steps / 4, now.step + 1)
    if past.state(Batches).is_whole_loss() or not latest > TOO_SLOW * first > 0:
        return None
    advice, _ = _advice(past, is_falling=False)
    words = Explanation(
        f"The mean loss of the last quarter of {steps:,} steps is {latest:.3g}, and it began at "
        f"{first:.3g}. {_after_cleared(past)}",
        advice,
        {"loss": figure(latest), "expected_below": figure(first)},
    )
    return Symptom.of(now.network.whole_model, words)


def _over_guess(
    batches: list[_Batch], curve: LossCurve, step: int, width: float
) -> tuple[float, float]:
    """The model's loss over the constant's, allowing for any clear fall since each batch.

    And by how much it may be too high, going by how the batches differ among themselves.
    """

    def today(batch: _Batch) -> float:
        then = batch.step - width / 2, batch.step + width / 2
        fall = curve.fall(then, (step - width, step + 1))
        return batch.value * (1 - fall / curve.mean(*then)) if fall else batch.value

    values, guesses = np.array([(today(each), each.guess) for each in batches]).T
    ratios = 1 + (values - guesses) / guesses.mean()
    noise = STANDARD_ERRORS * ratios.std(ddof=1) / np.sqrt(len(ratios))
    if _is_flat(batches[-1].term):
        return float(np.clip(1, ratios.mean(), ratios.mean() + noise)), 0.0
    # The latest counts by itself too, as the model may only just have begun to learn.
    ratio = float(min(ratios.mean(), values[-1] / guesses[-1]))
    is_worse_on_all = (values > NEAR * guesses).all()
    return ratio, 0.0 if is_worse_on_all else max(ratio - float(ratios.mean() - noise), 0.0)


def _is_flat(term: LossTerm) -> bool:
    """Whether the predictions are all but the same for every example."""
    usual = term.classes**-0.5 if term.has_class_numbers else term.targets.std
    usual = 1.0 if term.expects in (LOGITS, LOG_PROBABILITIES) else usual
    has_examples = math.prod(term.predictions.shape[:1]) > 1 and term.targets.std > 0
    return has_examples and term.predictions.std < FLAT * usual


def _last_two_quarters(step: int, steps: int) -> tuple[tuple[float, float], tuple[float, float]]:
    return (step - steps / 2, step - steps / 4), (step - steps / 4, step + 1)


def _after_cleared(past: Past) -> str:
    return f"The earlier {past.cleared[0]} has passed, but not its damage." if past.cleared else ""


def _advice(past: Past, is_falling: bool) -> tuple[str, float | None]:
    """What the size of the latest updates suggests, and their median ratio to the weights."""
    now = past.latest
    ratios = (now.updates.norm / now.weights.norm)[now.network.parameters.is_matrix]
    ratio = float(np.median(known)) if len(known := ratios[np.isfinite(ratios)]) else None
    trained = np.flatnonzero(now.network.parameters.trainable)
    rate = now.rate_note(trained[-1]) if len(trained) else ""
    size = "" if ratio is None else f"A step changes the median matrix by {ratio:.1g} of its norm"
    if past.cleared:
        advice = f"Start again, with the advice on {past.cleared[0]}."
    elif ratio is not None and ratio > LARGE_UPDATE:
        advice = f"{size}, and 0.001 is usual: lower the learning rate{rate}."
    elif is_falling:
        advice = f"It is still falling: train for more steps, or raise the learning rate{rate}."
    elif ratio is not None and ratio < SMALL_UPDATE:
        advice = f"{size}, and 0.001 is usual: raise the learning rate{rate}, or train for longer."
    else:
        advice = (
            "The updates are of a usual size. See that the hidden layers have activations and "
            f"enough units; then train for more steps, or try another learning rate{rate}."
        )
    return advice, None if ratio is None else figure(ratio)


CHECKS = [
    Check(each, priority, caused_by=[ANY_RULE], blame_last=True, runs_at_end=True)
    for each, priority in ((not_learning, 180), (not_recovered, 181))
]
RULE = Rule("not-learning", CHECKS, measure="updates", section="loss", state=Batches)
