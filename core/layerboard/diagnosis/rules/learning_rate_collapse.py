"""Finds a learning rate that has all but vanished, long before the loss had settled.

Example: a scheduler that is meant for each epoch is stepped after each batch. The finding is:

    learning-rate-collapse in (root) at step 100: The learning rate has fallen from 0.001 to 1e-28.
    It was below a tenth of that by step 8, before the loss had settled.
"""

from layerboard.diagnosis.rule import Check, Explanation, Group, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot, State

VANISHED, LOW = 1e-3, 0.1
# The run must be this many times as long as its stretch at a high rate, and have this many steps.
TIMES_LONGER, FEWEST_STEPS = 4, 50
# Less will do if the loss is above this share of a constant guess's.
TIMES_LONGER_IF_POOR, POOR_LOSS = 2, 0.8
# A loss that has fallen to this share of its first value has done most of its falling.
MOSTLY_FALLEN = 0.2


class Rates(State):
    """The highest rate of any group, and the first sampled step since which it has been low."""

    now = peak = 0.0
    low_since: int | None = None

    def add(self, now: Snapshot) -> None:
        rates = [each.learning_rate for each in now.facts.groups] or [now.facts.learning_rate]
        if known := [each for each in rates if each is not None]:
            self.now, self.peak = max(known), max(self.peak, *known)
            is_low = self.now < LOW * self.peak
            self.low_since = (self.low_since or now.step) if is_low else None


def learning_rate_collapse(now: Snapshot, past: Past) -> Symptom | None:
    """A decay to zero at the end of a run is too short to count, and one on a plateau is sound."""
    rates, start = past.state(Rates), past.first.step
    if rates.low_since is None or rates.now > VANISHED * rates.peak or not past.is_from_start:
        return None
    high = rates.low_since - start
    times = TIMES_LONGER_IF_POOR if now.share_of_guess > POOR_LOSS else TIMES_LONGER
    if now.step - start < max(times * high, FEWEST_STEPS):
        return None
    loss = past.loss.mean(rates.low_since, now.step + 1)
    middle, last = (start + high / 3, start + 2 * high / 3), (start + 2 * high / 3, start + high)
    had_settled = high >= FEWEST_STEPS and not past.loss.fall(middle, last)
    if had_settled or not loss > MOSTLY_FALLEN * past.loss.mean(start, start + 3) > 0:
        return None
    words = Explanation(
        f"The learning rate has fallen from {rates.peak:.3g} to {rates.now:.3g}. It was below a "
        f"tenth of that by step {rates.low_since:,}, before the loss had settled; the mean loss "
        f"since is {loss:.3g}.",
        "Check what the schedule counts: one that is meant for each epoch must not be stepped "
        "after each batch. Otherwise decay it more slowly.",
        {
            "learning_rate": rates.now,
            "peak": rates.peak,
            "expected_above": figure(VANISHED * rates.peak),
        },
    )
    return Symptom.of(now.network.whole_model, words)


_CAUSES = [Group.WEAK_SIGNAL, "not-updated"]
CHECKS = [Check(learning_rate_collapse, priority=9, causes=_CAUSES, is_setup=True)]
RULE = Rule(
    "learning-rate-collapse", CHECKS, measure="updates", section="learning_rate", state=Rates
)
