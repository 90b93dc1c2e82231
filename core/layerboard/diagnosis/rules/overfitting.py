"""Notes that the validation loss has turned upwards, while the training loss goes on falling.

Example: a wide network is trained for long on 100 examples. The finding, which is only `info`, is:

    overfitting in (root) at step 400: The validation loss was lowest at step 120, at 0.412, and has
    risen to 0.598, while the training loss has fallen.
"""

import math
from collections import deque

from layerboard.diagnosis.network import Network
from layerboard.diagnosis.rule import Check, Explanation, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot, State

RISEN, EVALUATIONS = 1.15, 3


class Validation(State):
    """The lowest loss, and the latest ones since."""

    def __init__(self, network: Network) -> None:
        self.lowest, self.step = math.inf, 0
        self.since: deque[float] = deque(maxlen=EVALUATIONS)

    def add(self, now: Snapshot) -> None:
        for step, value in now.signal("validation_loss").tolist():
            self.since.append(value)
            if value < self.lowest:
                self.lowest, self.step = value, step
                self.since.clear()


def overfitting(now: Snapshot, past: Past) -> Symptom | None:
    validation = past.final_state(Validation, now)
    lowest, step, since = validation.lowest, validation.step, validation.since
    if len(since) < EVALUATIONS or not all(each > RISEN * lowest > 0 for each in since):
        return None
    width = (now.step - step) / 3
    if not past.loss_until(now).fall(
        (step - width, step + width), (now.step - width, now.step + 1)
    ):
        return None
    words = Explanation(
        f"The validation loss was lowest at step {step:,}, at {lowest:.3g}, and has risen to "
        f"{since[-1]:.3g}, while the training loss has fallen.",
        "Keep the weights from about that step, or add data, augmentation or regularization.",
        {"validation_loss": figure(since[-1]), "lowest_step": step, "expected": figure(lowest)},
    )
    return Symptom.of(now.network.whole_model, words)


CHECKS = [Check(overfitting, priority=190, blame_last=True, runs_at_end=True)]
RULE = Rule(
    "overfitting", CHECKS, measure="weights", section="loss", state=Validation, severity="info"
)
