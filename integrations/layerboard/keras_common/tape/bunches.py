"""Bringing each update to the `Loop`. Those far from a sample are only noted, and go in bunches."""

import math
import time
from collections.abc import Sequence
from typing import Protocol

from layerboard.keras_common.tape.loop import Loop, Update
from layerboard.session.session import Session
from layerboard.tensors import Pending

# A bunch has at most so many updates, and ends at a number of so many times the recent ones.
MOST_NOTED, _LEAP = 64, 1.5
# A loss on a device cannot be looked at, so there a bunch ends after this long.
_SECONDS_ON_DEVICE = 0.25


class _Graphs(Protocol):
    """They note their updates by themselves."""

    def hand_over(self) -> None: ...

    def plan(self) -> None: ...


class Bunches:
    def __init__(self, loop: Loop, session: Session) -> None:
        self._loop, self._session = loop, session
        self.graphs: _Graphs | None = None
        # How many more updates Python may only note, and those that it has.
        self.quiet = 0
        self._noted: list[Update] = []
        # A loss, a norm and a rate of these sizes end a bunch. They follow the numbers down.
        self.bounds = [math.ulp(1.0)] * 3
        # After one has, each update is counted at once up to this step.
        self._urgent_until = 0
        self.is_on_device = False
        self._most, self._counted_at = MOST_NOTED, time.monotonic()

    def room(self) -> int:
        """How many updates may only be noted. Call it when all so far have been counted."""
        # Workers agree on the schedule step by step, and would end their bunches differently.
        is_agreed = not (self._session.ranks.is_alone or self._session.options.every)
        if is_agreed or self._loop.step < self._urgent_until:
            return 0
        return min(self._loop.steps_until_due(), self._most) - 1

    def hand_over(self) -> None:
        """Count the updates that have only been noted. Call it while no graph is running."""
        if noted := self._noted:
            self._noted = []
            self.count(noted)
            self.plan()
        if self.graphs:
            self.graphs.hand_over()

    def plan(self) -> None:
        if self._session.started and self.graphs:
            self.graphs.plan()
        elif self._session.started:
            self.quiet = self.room()

    def expect_change(self) -> None:
        """Have the next step counted at once, as it may train other variables."""
        self.hand_over()
        self._urgent_until = self._loop.next_step + 1
        self.plan()

    def is_quiet(self) -> bool:
        """Whether the next update need only be noted."""
        if self.quiet <= 0:
            self.hand_over()
        return self.quiet > 0

    def may_be_due(self) -> bool:
        """Whether the next update may be sampled."""
        # The counter is read only with the first update, so that one is always captured.
        return not self.is_quiet() and (not self._session.started or self._loop.may_be_due())

    def after(self, update: Update, replayed: bool = False) -> None:
        """For one that the loop has heard of `before`."""
        self.count([update], begun=1, replayed=replayed)
        self.plan()

    def note(self, update: Update) -> None:
        """For one that it has not. It must come with its rates."""
        self._noted.append(update)
        is_usual = update.site.optimizers.items() <= self._loop.sizes.items()
        self.quiet = self.quiet - 1 if is_usual and not self._leaps(update) else 0

    def count(self, updates: Sequence[Update], begun: int = 0, replayed: bool = False) -> None:
        """Updates that have been made. The loop has heard `before` the first few."""
        for at, update in enumerate(updates):
            if at >= begun:
                self._loop.before(update.site, None, is_latest=at == len(updates) - 1)
            self._loop.after(update, replayed)
        self._loop.report()
        if any(map(self._leaps, updates)):
            self._urgent_until = self._loop.next_step
        for at, numbers in enumerate(zip(*map(_numbers, updates), strict=True)):
            sizes = [abs(x) for x in numbers if type(x) is float and math.isfinite(x)]
            self.bounds[at] = max(
                _LEAP * max(sizes, default=0), self.bounds[at] * 0.99 ** len(updates), math.ulp(1.0)
            )
        began, self._counted_at = self._counted_at, time.monotonic()
        if self.is_on_device or isinstance(updates[-1].loss, Pending):
            per_second = len(updates) / max(self._counted_at - began, 1e-6)
            self._most = min(math.ceil(per_second * _SECONDS_ON_DEVICE), MOST_NOTED)

    def _leaps(self, update: Update) -> bool:
        """A NaN does too."""
        for number, bound in zip(_numbers(update), self.bounds):  # noqa: B905
            if type(number) is float and not abs(number) < bound:
                return True
        return False


def _numbers(update: Update) -> tuple[object, ...]:
    return update.loss, update.norm, next(iter(update.rates.values()), None)
