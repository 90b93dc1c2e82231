"""What a sample costs, and how many the run can afford."""

import time
from collections import deque
from itertools import count
from statistics import median_low

from layerboard.session.schedule import DENSE_EVERY, OPENING

# A run with cheaper samples is never thinned, so that its steps do not depend on the clock.
CHEAP_SECONDS = 0.03
# The budget's shares: for the regular samples, for extra ones, and for a cost in every step.
_REGULAR, _EXTRA, _EVERY_STEP = 0.65, 0.15, 0.2
_SHORT, _LONG = 4, 16


class Budget:
    """Works the cost out from the times at which samples end.

    A sample ends by waiting for the device, so the time between two is that of their steps and of
    one sample, however far the host runs ahead. The opening has short gaps and long ones, which
    separates the two. A gap with a compilation in it is an outlier, and is passed over.
    """

    def __init__(self, share: float) -> None:
        self.share = share
        # Both are 0 until they are known.
        self.sample_seconds = self.step_seconds = 0.0
        self.is_cheap = True
        # Gaps, each with its steps and its seconds.
        self._short: deque[tuple[int, float]] = deque(maxlen=8)
        self._long: deque[tuple[int, float]] = deque(maxlen=2)
        self._last: tuple[int, float] | None = None
        self._steps = self._extra_samples = 0

    def pause(self) -> None:
        """The time until the next sample is not training's."""
        self._last = None

    def forget(self) -> None:
        """The training has changed, and so may its costs."""
        self.pause()
        self._short.clear()
        self._long.clear()

    def add_cost(self, seconds: float) -> None:
        """For a sample that has been timed by itself."""
        self._short.append((0, seconds))

    def end_sample(self, step: int) -> bool:
        """Returns whether the costs have been worked out anew."""
        last, self._last = self._last, (step, time.perf_counter())
        steps, seconds = (step - last[0], self._last[1] - last[1]) if last else (0, 0.0)
        self._steps += steps
        if 0 < steps <= _SHORT:
            self._short.append((steps, seconds))
        elif steps >= _LONG:
            self._long.append((steps, seconds))
        if steps < _LONG or len(self._short) < 2 or len(self._long) < 2:
            return False
        # The quicker gap is the less likely to have a validation in it.
        steps, seconds = min(self._long, key=lambda gap: gap[1] / gap[0])
        costs = [(own * steps - seconds * few) / (steps - few) for few, own in self._short]
        # A busy machine can make any gap longer, but none shorter.
        self.is_cheap = min(median_low(costs), *(own for _, own in self._short)) < CHEAP_SECONDS
        self.sample_seconds = max(median_low(costs), 0.0)
        # Less than a tenth of a gap cannot be told from noise. The next gap will be longer.
        self.step_seconds = max(seconds - self.sample_seconds, seconds / 10) / steps
        return True

    def stride(self) -> int:
        """The least of 100, 200, 500, 1,000, 2,000 … that can be afforded."""
        least = 0 if self.is_cheap else self._steps_per_sample(_REGULAR)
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
