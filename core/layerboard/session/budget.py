"""What a sample costs, and how many the run can afford."""

import math
import time
from collections import deque
from itertools import count
from statistics import median_low
from typing import NamedTuple

from layerboard.session.schedule import DENSE_EVERY, OPENING

# A run with cheaper samples is never thinned, so that its steps do not depend on the clock.
CHEAP_SECONDS = 0.03
# No device needs that long for so few values, so time off the processor is a busy machine's.
_FEW_VALUES = 4_000_000
# The budget's shares: for regular samples, for extra ones, and for a norm in every step. The rest
# is for the opening, and for following the loss.
_REGULAR, _EXTRA, _EVERY_STEP = 0.5, 0.15, 0.2
_SHORT, _LONG = 4, 16


class _Gap(NamedTuple):
    """Some steps, of which the last is sampled."""

    steps: int
    seconds: float
    processor_seconds: float = math.inf

    def sample_cost(self, longer: "_Gap") -> float:
        added = self.seconds * longer.steps - longer.seconds * self.steps
        return added / (longer.steps - self.steps)


class Budget:
    """Works the cost out from the times at which samples end.

    A sample ends by waiting for the device, so the time between two is that of their steps and of
    one sample, however far the host runs ahead. The opening has short gaps and long ones, which
    separates the two. Compilation and warm-up slow the short ones, so the cost is also held to the
    time of a later sampled step, which is too long only by what the device had queued.
    """

    def __init__(self, share: float) -> None:
        self.share = share
        # Both are 0 until they are known.
        self.sample_seconds = self.step_seconds = 0.0
        self.is_cheap = True
        # How many values the latest sample has measured.
        self.values = 0
        self._short: deque[_Gap] = deque(maxlen=8)
        self._long: deque[_Gap] = deque(maxlen=2)
        self._sampled_steps: deque[_Gap] = deque(maxlen=3)
        # The step, the time and the processor's time at the end of the latest sample.
        self._last: tuple[int, float, float] | None = None
        self._began_at: float | None = None
        self._steps = self._samples = self._extra_samples = 0

    def pause(self) -> None:
        """The time until the next sample is not training's."""
        self._last = None

    def forget(self) -> None:
        """The training has changed, and so may its costs."""
        self.pause()
        for gaps in (self._short, self._long, self._sampled_steps):
            gaps.clear()

    def add_cost(self, seconds: float) -> None:
        """For a sample that has been timed by itself."""
        self._short.append(_Gap(0, seconds))

    def begin_sample(self) -> None:
        if self._began_at is None:
            self._began_at = time.perf_counter()

    def end_sample(self, step: int) -> bool:
        """Returns whether the costs have been worked out anew."""
        now, began_at, self._began_at = time.perf_counter(), self._began_at, None
        last, self._last = self._last, (step, now, time.process_time())
        self._samples += 1
        if last is None:
            return False
        gap = _Gap(step - last[0], now - last[1], self._last[2] - last[2])
        self._steps += gap.steps
        if 0 < gap.steps <= _SHORT:
            self._short.append(gap)
        if gap.steps < _LONG:
            return False
        self._long.append(gap)
        if began_at is not None:
            self._sampled_steps.append(_Gap(1, now - began_at))
        if is_known := len(self._short) >= 2 and len(self._long) >= 2:
            self._work_out_costs()
        return is_known

    def _work_out_costs(self) -> None:
        # The quicker gap is the less likely to have a validation in it.
        long = min(self._long, key=lambda gap: gap.seconds / gap.steps)
        early = median_low(each.sample_cost(long) for each in self._short)
        cost = min([early, *(each.sample_cost(long) for each in self._sampled_steps)])
        self.sample_seconds = max(cost, 0.0)
        # Less than a tenth of a gap cannot be told from noise. The next gap will be longer.
        self.step_seconds = max(long.seconds - self.sample_seconds, long.seconds / 10) / long.steps
        slowdown = 1.0
        if self.values < _FEW_VALUES:
            slowdown = max(1.0, *(g.seconds / max(g.processor_seconds, 1e-3) for g in self._long))
        least = min(cost, *(each.seconds for each in self._short))
        self.is_cheap = least < CHEAP_SECONDS * slowdown

    def stride(self) -> int:
        """The least of 100, 200, 500, 1,000, 2,000 … that can be afforded."""
        least = 0 if self.is_cheap else self._steps_per_sample(_REGULAR)
        if least > DENSE_EVERY and self._steps < self._samples * least:
            least *= 2  # until the run has made up for its opening
        strides = (DENSE_EVERY * digit * 10**power for power in count() for digit in (1, 2, 5))
        return int(next(each for each in strides if each >= least))

    def grant(self, samples: int) -> int:
        """How many of so many extra samples may be taken. A run starts with an opening's worth."""
        if not self.is_cheap:
            earned = len(OPENING) + int(self._steps / self._steps_per_sample(_EXTRA))
            samples = max(min(samples, earned - self._extra_samples), 0)
            self._extra_samples += samples
        return samples

    def allows_every_step(self, seconds: float) -> bool:
        return seconds < _EVERY_STEP * self.share * self.step_seconds

    def _steps_per_sample(self, part: float) -> float:
        return self.sample_seconds / (part * self.share * self.step_seconds)
