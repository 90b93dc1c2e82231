"""Finds a jump in the training loss, and says what moved first and whether the loss recovered.

Example: a scheduler's bug sets a rate that is 100 times too high for three steps. The finding is:

    loss-spike in (root) at step 205, first seen at step 141: The loss jumped from 3.1 to 10.1. The
    learning rate moved first, from 0.003 to 0.3 at step 140. After 64 steps the loss is still 3.7.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from layerboard.diagnosis import jumps
from layerboard.diagnosis.jumps import FEWEST_STEPS, PATIENCE
from layerboard.diagnosis.network import Network
from layerboard.diagnosis.rule import Check, Explanation, Group, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot, State
from layerboard.model.layers import ROOT
from layerboard.model.tables import Table

# One hard batch counts only if it is so many times worse than the untrained model.
TIMES_UNTRAINED = 2.0
# A jump in the rate or the norm counts as the cause of a spike within so many steps.
LEAD = 16
# A tensor has moved if its root mean square has changed by this factor.
MOVED = 1.5
# More harmless spikes than these would leave no room for a finding on a harmful one.
MOST_HARMLESS = 3
_RECENT, _MOST_NAMED, _MOST_SPANS = 8, 3, 200

_ADVICE = {
    "rate": "Check the schedule at that step, and that a resume restores the scheduler's state. If "
    "the rise is meant, make it gradual. If harm remains, go back to an earlier checkpoint.",
    "data": "Look at the batches from that step on, for corrupt or unshuffled examples. If the "
    "data or the loss was meant to change there, ignore this rule.",
    "layers": "Clip the gradient's norm, or lower the learning rate or Adam's beta2. If the loss "
    "stays high, go back to a checkpoint from before that step.",
}


class Jump(NamedTuple):
    step: int
    before: float
    after: float
    # For a rate: that it is no higher than it has been before, as at a warm restart.
    is_restart: bool = False


@dataclass
class Spike:
    step: int
    # The loss at the start, or that of a constant guess if it is higher, as in a fine-tuning.
    untrained: float
    # The loss before the spike, and the least that counts as a jump.
    level: float
    limit: float
    rate: Jump | None
    norm: Jump | None
    # The last sample before anything moved, and the first one in the spike.
    calm: Table | None
    # A loss that is still high after so many steps has not recovered.
    patience: int
    during: Table | None = None
    peak: float = -math.inf
    high_steps: int = 0
    last_step: int = 0
    ends_at: int = 0
    recovered: int | None = None
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))

    def add(self, step: int, loss: float) -> None:
        self.peak, self.last_step = max(self.peak, loss), step
        self.high_steps += loss > self.limit
        self.recent.append(loss)
        if len(self.recent) == _RECENT and fmean(self.recent) < (self.level + self.limit) / 2:
            self.recovered = max(step - _RECENT + 1, self.step + self.high_steps)

    @property
    def has_new_rate(self) -> bool:
        return self.rate is not None and not self.rate.is_restart

    @property
    def has_lost_progress(self) -> bool:
        return fmean(self.recent) > max(self.limit, self.level + (self.untrained - self.level) / 3)

    @property
    def has_lasted(self) -> bool:
        return self.last_step - self.step >= self.patience

    def is_harmful(self, now: Snapshot) -> bool:
        """The losses of networks that take turns, as in a GAN, need not come back."""
        if self.recovered is not None or len(self.recent) < _RECENT:
            return False
        if self.patience > PATIENCE and not self.has_lasted:
            return False
        return self.has_new_rate or (self.has_lost_progress and not now.facts.has_other_optimizers)

    def is_notable(self, now: Snapshot) -> bool:
        """A loss that has not been falling towards zero, as in reinforcement learning, may jump."""
        if self.has_new_rate:
            return True
        if not 0 <= self.level <= 1.1 * self.untrained or (self.rate and not self.is_harmful(now)):
            return False
        is_long = self.high_steps >= FEWEST_STEPS and not now.facts.has_other_optimizers
        is_high = self.peak - self.level > jumps.least_rise(jumps.LOSS, self.untrained, self.level)
        return (is_long and is_high) or self.peak > TIMES_UNTRAINED * self.untrained

    def is_alarming(self, now: Snapshot) -> bool:
        return self.is_harmful(now) and self.is_notable(now)


class _Rate:
    """One group's rate, which may jump at once or over a few steps."""

    def __init__(self) -> None:
        self._latest = self._highest = 0.0
        # For each recent change: its step, the rate before it, and the highest until then.
        self._changes: deque[tuple[int, float, float]] = deque()

    def add(self, step: int, rate: float) -> Jump | None:
        changes = self._changes
        if self._latest:
            changes.append((step, self._latest, self._highest))
        while changes and changes[0][0] <= step - LEAD:
            changes.popleft()
        is_rising = rate > self._latest
        self._latest, self._highest = rate or self._latest, max(rate, self._highest)
        if is_rising and changes:
            _, before, highest = min(changes, key=lambda change: change[1])
            if jumps.is_rate_jump(before, rate):
                return Jump(step, before, rate, rate < 1.5 * highest)
        return None


class Spikes(State):
    def __init__(self, network: Network) -> None:
        # The spike that is under way, and the largest that has ended since the previous sample.
        self.open: Spike | None = None
        self.ended: Spike | None = None
        # The first and last step of each notable spike, also of those that get no finding.
        self.spans: dict[int, int] = {}
        self._loss, self._norm = jumps.Level(jumps.LOSS), jumps.Level(jumps.NORM)
        self._rates: defaultdict[str, _Rate] = defaultdict(_Rate)
        self._rate_jumps: list[Jump] = []
        self._norm_jumps: list[Jump] = []
        self._tables: deque[Table] = deque(maxlen=6)
        self._harmless = 0
        # A loss that has come back late before, as when tasks take turns, is given that time again.
        self._patience = PATIENCE
        # The highest level at which the curve has begun, or begun anew.
        self._untrained = -math.inf

    def add(self, now: Snapshot) -> None:
        self.ended = None
        self._add_rates(now)
        for step, norm in now.signal(jumps.NORM).tolist():
            if self._norm.limit < norm < math.inf:
                self._norm_jumps.append(Jump(step, self._norm.mean, norm))
            self._norm.add(norm)
        for step, loss in now.signal(jumps.LOSS).tolist():
            if math.isfinite(loss):
                self._add_loss(step, loss, now)
        if self.open and self.open.during is None and not now.facts.final:
            self.open.during = now.table
        if self.open and now.facts.final and not self.open.is_alarming(now):
            self._end(self.open, now)
        if self.open:
            self._note(self.open, now)
        self._harmless += self.ended is not None
        self._tables.append(now.table)
        for found in (self._rate_jumps, self._norm_jumps):
            found[:] = [each for each in found if each.step >= now.step - LEAD]

    def _add_rates(self, now: Snapshot) -> None:
        for name in (each for each in now.signal_names if each.startswith(jumps.RATE)):
            found = (self._rates[name].add(*each) for each in now.signal(name).tolist())
            self._rate_jumps += filter(None, found)

    def _add_loss(self, step: int, loss: float, now: Snapshot) -> None:
        level = self._loss
        if self.open is None and loss > level.limit:
            rate, norm = _leading(self._rate_jumps, step), _leading(self._norm_jumps, step)
            onset = min(each.step if each else step for each in (rate, norm))
            calm = next((each for each in reversed(self._tables) if each.step < onset), None)
            guesses = [each.constant_guess or 0 for each in now.facts.losses]
            self._untrained = max(self._untrained, level.first)
            untrained = max(self._untrained, guesses[0]) if len(guesses) == 1 else self._untrained
            patience = PATIENCE if rate and not rate.is_restart else self._patience
            self.open = Spike(step, untrained, level.mean, level.limit, rate, norm, calm, patience)
        if (spike := self.open) is None:
            level.add(loss)
            return
        spike.add(step, loss)
        if spike.has_lasted and spike.is_alarming(now):
            spike.ends_at = step + _RECENT  # in which a loss on its way back shows as recovered
        if spike.recovered is not None or (spike.has_lasted and step >= spike.ends_at):
            self._end(spike, now)

    def _note(self, spike: Spike, now: Snapshot) -> None:
        if len(self.spans) < _MOST_SPANS and spike.is_notable(now):
            self.spans[spike.step] = spike.last_step

    def _end(self, spike: Spike, now: Snapshot) -> None:
        self.open = None
        if (steps := spike.last_step - spike.step) > spike.patience:
            self._patience = 2 * steps
        self._note(spike, now)
        if spike.recovered is None:  # the curve has a new level
            self._loss = jumps.Level(jumps.LOSS)
        elif not spike.is_notable(now):
            self._loss.add(spike.peak)  # it was noise
        is_largest = self.ended is None or spike.peak > self.ended.peak
        if is_largest and self._harmless < MOST_HARMLESS and spike.is_notable(now):
            self.ended = spike


def loss_spike(now: Snapshot, past: Past, after_rate: bool) -> Symptom | None:
    """The finding waits until it is known whether the spike has done harm."""
    spikes = past.final_state(Spikes, now)
    spike = spikes.open
    is_known = bool(spike and (now.facts.final or spike.has_lasted))
    # Until then a new rate is only suspected, so that any damage in the layers is blamed on it.
    if not is_known and (spikes.ended or not (spike and spike.has_new_rate)):
        spike, is_known = spikes.ended, True
    if spike is None or (spike.rate is not None) != after_rate:
        return None
    cause, moved, evidence = _what_moved_first(spike)
    if spike.recovered is None:
        steps, loss = spike.last_step - spike.step, fmean(spike.recent)
        outcome = f"After {steps:,} steps the loss is still {loss:.3g}."
    else:
        outcome = f"The loss had recovered by step {spike.recovered:,}."
    evidence |= {"moved_first": cause, "peak": figure(spike.peak), "expected": figure(spike.level)}
    words = Explanation(
        f"The loss jumped from {spike.level:.3g} to {spike.peak:.3g}, beginning at step "
        f"{spike.step:,}. {moved} {outcome}",
        _ADVICE[cause],
        evidence | {"recovered_step": spike.recovered},
    )
    layers = now.network.at(evidence.get("layers", [ROOT])[0])
    passed = None if spike is spikes.open else spike.recovered or spike.last_step
    return Symptom.of(layers, words, began=spike.step, passed=passed, proven=is_known)


def _leading(found: list[Jump], step: int) -> Jump | None:
    leading = (each for each in found if step - LEAD <= each.step < step)
    return min(leading, key=lambda each: (each.is_restart, each.step), default=None)


def _what_moved_first(spike: Spike) -> tuple[str, str, dict[str, Any]]:
    """The cause, a sentence on it, and its evidence."""
    if rate := spike.rate:
        sentence = (
            f"The learning rate moved first, from {rate.before:.3g} to {rate.after:.3g} at step "
            f"{rate.step:,}."
        )
        return "rate", sentence, {"learning_rate": figure(rate.after), "rate_step": rate.step}
    calm, during, norm = spike.calm, spike.during, spike.norm
    if calm and during and (data := _changes(calm, during, ("data",), 2 * MOVED)):
        return "data", f"The data moved first: {_sentence(data[0], calm, during)}", {}
    if norm is None and spike.high_steps == 1 and spike.recovered is not None:
        return "data", "The data moved first: only that step's batch had a high loss.", {}
    sentence = ""
    if norm:
        sentence = (
            f"The gradient's norm rose first, from {norm.before:.3g} to {norm.after:.3g} at step "
            f"{norm.step:,}. "
        )
    if calm and during and (grown := _changes(calm, during, ("weights", "activations"), MOVED)):
        layers = list(dict.fromkeys(each.layer for each in grown))[:_MOST_NAMED]
        sentence += f"The layers that moved most are {', '.join(layers)}: "
        return "layers", sentence + _sentence(grown[0], calm, during), {"layers": layers}
    if norm or not (calm and during):
        return "layers", sentence.strip() or "No sample shows what moved first.", {}
    return "data", "Neither the rate nor any layer moved much, which points to the data.", {}


class Change(NamedTuple):
    factor: float
    tag: str
    layer: str
    before: float
    after: float


def _changes(calm: Table, during: Table, kinds: tuple[str, ...], least: float) -> list[Change]:
    """The tensors that have moved, the most first. Biases begin at zero, so they are left out."""
    before, after = (_sizes(table, kinds) for table in (calm, during))
    changes = [
        Change(max(new / old, old / new), key.tag, key.layer, old, new)
        for key, new in after.items()
        if (old := before.get(key)) and new and key.tensor != "biases"
    ]
    return sorted((each for each in changes if each.factor >= least), reverse=True)


def _sizes(table: Table, kinds: tuple[str, ...]) -> dict[Any, float]:
    sizes = (table.rows["norm"] / table.rows["count"] ** 0.5).tolist()
    return {
        key: size for key, size in zip(table.index.keys, sizes, strict=True) if key.kind in kinds
    }


def _sentence(change: Change, calm: Table, during: Table) -> str:
    return (
        f"the root mean square of {change.tag} was {change.before:.3g} at step {calm.step:,} and "
        f"{change.after:.3g} at step {during.step:,}."
    )


CHECKS = [
    Check(
        partial(loss_spike, after_rate=True),
        priority=92,
        causes=[Group.UNIT_FAULTS, Group.WEAK_SIGNAL, "attention-collapse", "idle-experts"],
        damages_weights=True,
        runs_at_end=True,
    ),
    Check(
        partial(loss_spike, after_rate=False),
        priority=180,
        caused_by=[Group.UNIT_FAULTS],
        runs_at_end=True,
    ),
]
RULE = Rule("loss-spike", CHECKS, measure="activations", section="loss", state=Spikes)
