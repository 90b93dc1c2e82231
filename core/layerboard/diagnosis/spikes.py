"""Following the spikes of a run's loss: what jumped before each, and how it ended."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from layerboard.diagnosis import jumps
from layerboard.diagnosis.jumps import FEWEST_STEPS, PATIENCE
from layerboard.diagnosis.network import Network
from layerboard.diagnosis.snapshot import Snapshot, State
from layerboard.model.tables import Table

# One hard batch counts only if it is so many times worse than the untrained model.
TIMES_UNTRAINED = 2.0
# A jump in the rate or the norm counts as the cause of a spike within so many steps.
LEAD = 16
# More harmless spikes than these would leave no room for a finding on a harmful one.
MOST_HARMLESS = 3
_RECENT, _MOST_SPANS = 8, 200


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


def _leading(found: list[Jump], step: int) -> Jump | None:
    leading = (each for each in found if step - LEAD <= each.step < step)
    return min(leading, key=lambda each: (each.is_restart, each.step), default=None)
