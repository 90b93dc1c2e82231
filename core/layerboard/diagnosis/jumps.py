"""Telling a jump in a curve from its noise. The schedule and `loss-spike` share this."""

import math
from operator import sub

# The names of the signals. That of a rate goes on with a slash and its group.
LOSS, NORM, RATE = "loss", "gradient_norm", "learning_rate"

RATE_JUMP = 3.0
# A jump is this many times the largest recent rise.
TIMES_THE_NOISE = 2.5
# It is also at least these shares of the curve's first level, and of its present one.
_LEAST_RISE = {LOSS: (0.1, 0.1), NORM: (0.5, 2.0)}
_BLOCK, _FEWEST_BLOCKS = 8, 3
# A rise is half forgotten after 400 steps.
_FADING = 0.5 ** (_BLOCK / 400)


def is_rate_jump(before: float, after: float) -> bool:
    return after > RATE_JUMP * before > 0


class Level:
    """Where a curve lay 8 to 16 steps ago, so that a rise over several steps cannot raise it."""

    def __init__(self, signal: str) -> None:
        self.first = self.mean = math.nan
        # A value above this is a jump.
        self.limit = math.inf
        self._least_rise = _LEAST_RISE[signal]
        self._noise, self._blocks = 0.0, 0
        self._values: list[float] = []

    def add(self, value: float) -> None:
        if value - value == 0:  # it is finite
            self._values.append(value)
            if len(self._values) == 2 * _BLOCK:
                self._add_block(self._values[:_BLOCK])
                del self._values[:_BLOCK]

    def _add_block(self, block: list[float]) -> None:
        mean = sum(block) / _BLOCK
        if not self._blocks:
            self.first, self.mean = mean, max(block)
        rise = max(max(block) - self.mean, *map(sub, block[1:], block))
        self._noise = max(rise, _FADING * self._noise)
        self.mean, self._blocks = mean, self._blocks + 1
        if self._blocks >= _FEWEST_BLOCKS:
            of_first, of_now = self._least_rise
            least = max(of_first * abs(self.first), of_now * abs(mean))
            self.limit = mean + max(TIMES_THE_NOISE * self._noise, least)
