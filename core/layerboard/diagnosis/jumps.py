"""Telling a jump in a curve from its noise. The schedule and `loss-spike` share this."""

import math
from operator import sub

# The names of the signals. That of a rate goes on with a slash and its group.
LOSS, NORM, RATE = "loss", "gradient_norm", "learning_rate"

RATE_JUMP = 3.0
# A jump is this many times the largest recent rise.
TIMES_THE_NOISE = 2.5
# A shorter one is a hard batch, and a longer one than the second number is a new level.
FEWEST_STEPS, PATIENCE = 3, 60
_BLOCK, _FEWEST_BLOCKS = 8, 3
# A rise is half forgotten after 400 steps.
_FADING = 0.5 ** (_BLOCK / 400)


def is_rate_jump(before: float, after: float) -> bool:
    return after > RATE_JUMP * before > 0


def least_rise(signal: str, first: float, now: float) -> float:
    """What is too little for a jump, however smooth a curve is."""
    first, now = abs(first), abs(now)
    if signal == NORM:
        return max(0.5 * first, 2 * now)
    # A language model starts at 11 and ends near 2, where a quarter is much.
    return max(0.1 * now, 0.01 * first, min(0.1 * first, 0.25))


class Level:
    """Where a curve lay 8 to 16 steps ago, so that a rise over several steps cannot raise it."""

    def __init__(self, signal: str) -> None:
        self.first = self.mean = math.nan
        # A value above this is a jump.
        self.limit = math.inf
        self._signal = signal
        self._noise, self._blocks = 0.0, 0
        self._values: list[float] = []
        self._high: list[float] = []

    def follow(self, value: float) -> bool:
        """Add a value unless it is part of a spike, and return whether it is above the limit."""
        if self.limit < value < math.inf and len(self._high) < PATIENCE:
            self._high.append(value)
            return True
        if self._high:
            is_spike = FEWEST_STEPS <= len(self._high) < PATIENCE
            for each in () if is_spike else self._high:
                self.add(each)
            self._high.clear()
        self.add(value)
        return False

    def add(self, value: float) -> None:
        if value - value == 0:  # it is finite
            self._values.append(value)
            if len(self._values) == 2 * _BLOCK:
                self._add_block(self._values[:_BLOCK])
                del self._values[:_BLOCK]

    def _add_block(self, block: list[float]) -> None:
        mean = sum(block) / _BLOCK
        if not self._blocks:
            self.first = self.mean = max(block)  # a quick learner's mean is already far lower
        rise = max(max(block) - self.mean, *map(sub, block[1:], block))
        self._noise = max(rise, _FADING * self._noise)
        self.mean, self._blocks = mean, self._blocks + 1
        if self._blocks >= _FEWEST_BLOCKS:
            least = least_rise(self._signal, self.first, mean)
            self.limit = mean + max(TIMES_THE_NOISE * self._noise, least)
