"""Changing the default schedule as a run goes on: bursts, follow-ups, openings and thinning.

Rank 0 decides. Where a sample needs the other ranks, it posts its changes at every fifth step, and
they take effect five steps later. By then the others find them without waiting.
"""

import json
from collections import Counter
from collections.abc import Sequence

from layerboard.diagnosis import jumps
from layerboard.notices import Notices, say
from layerboard.session.budget import Budget
from layerboard.session.options import DEFAULT_BUDGET, Options
from layerboard.session.ranks import Ranks
from layerboard.session.schedule import DENSE_EVERY, OPENING, Schedule

# The last sample shows whether the loss has recovered. Those first in this order are kept longest.
_BURST = (0, 64, 2, 16, 1, 4)
# Bursts for a rate, and for the other signals: so many, and one more for each so many steps.
_FIRST_BURSTS, _STEPS_PER_BURST = 5, 2_000
# By then a number has come back from a device, so a burst has the same steps there as on a CPU.
_DELAY = 3
# Three samples then span 50 steps, so that what passes in a few is still not reported.
_FOLLOW_UP_AFTER, _MOST_FOLLOW_UPS = 25, 24
# For so many steps of an opening, it is usual for a rate to leap or an optimizer to join.
_SETTLING, _MOST_OPENINGS = 16, 12
_POST_EVERY = 5


class Planner:
    def __init__(
        self, options: Options, start: int, origin: int, ranks: Ranks, notices: Notices
    ) -> None:
        self.schedule = Schedule(options.every, start, origin)
        self.budget = Budget(options.budget or DEFAULT_BUDGET)
        # Steps that are sampled because something was suspected.
        self.suspected: set[int] = set()
        # The latest step that has been asked about. Its answer stands.
        self.reached = start - 1
        self._options, self._ranks, self._start = options, ranks, start
        self._guard = notices.guard("agree on the schedule with the other ranks")
        self._is_limited = options.budget is not None and not options.trace_nan
        # Whether changes can be made, and whether they are posted. Settled by the first sample.
        self._may_change = self._posts = self._is_settled = False
        self._round: int | None = None
        # Until they are posted: steps to add, each as (the earliest start, its offsets); a stride.
        self._additions: list[tuple[int, Sequence[int]]] = []
        self._stride = DENSE_EVERY
        self._bursts: Counter[bool] = Counter()
        self._follow_ups = self._openings = 0
        self._opened_at, self._burst_ends_at = start, -1
        # The first step that thinning leaves out, until the user has been told.
        self._left_out: int | None = None
        self._has_told = False

    def reach(self, step: int) -> None:
        """Call before each new step, on every rank."""
        if self._posts and step // _POST_EVERY != self._round:
            last, self._round = self._round, step // _POST_EVERY
            self._posts = self._may_change = False  # for good, if what follows fails
            with self._guard:
                if self._ranks.is_first:
                    self._post(self._round)
                elif last is not None and (changes := self._ranks.read(last)):
                    self._apply(*json.loads(changes))
                self._posts, self._may_change = True, self._ranks.is_first
        self.reached = step

    def reopen(self, step: int) -> None:
        """Sample densely again from `step` on. Every rank must call this."""
        is_new = step > self._opened_at + _SETTLING and self._openings < _MOST_OPENINGS
        if is_new and not self._options.every:
            self._opened_at, self._openings = step, self._openings + 1
            self.budget.forget()
            for offset in OPENING:
                self.schedule.add(step + offset)

    def burst(self, signal: str, step: int) -> None:
        """A signal has jumped at `step`."""
        # Warm restarts are jumps in the rate, and must not use up the bursts of the loss.
        is_rate = signal == jumps.RATE
        has_room = self._bursts[is_rate] < _FIRST_BURSTS + (step - self._start) // _STEPS_PER_BURST
        is_warm_up = is_rate and step <= self._opened_at + _SETTLING
        if self._may_change and has_room and step > self._burst_ends_at and not is_warm_up:
            self._bursts[is_rate] += 1
            self._burst_ends_at = step + max(_BURST)
            self._add(step + (1 if is_rate else _DELAY), _BURST)

    def follow_up(self, step: int) -> None:
        """Sample again soon after `step`, unless that is due anyway."""
        soon = max(step + _FOLLOW_UP_AFTER, self.reached + 1)
        is_far = self.schedule.next_due(step + 1) > soon + _FOLLOW_UP_AFTER // 2
        if self._may_change and is_far and self._follow_ups < _MOST_FOLLOW_UPS:
            self._follow_ups += 1
            self._add(soon, [0])

    def end_step(self, step: int, was_sampled: bool) -> None:
        if not self._is_settled:
            self._settle()
        if was_sampled and self._may_change and self.budget.end_sample(step) and self._is_limited:
            self._stride = self.budget.stride()
            if not self._posts:
                self._apply([], self._stride, max(step, self.reached) + 1)
        if self._left_out is not None and step >= self._left_out:
            self._tell()

    def _settle(self) -> None:
        """Not sooner, as a model may be sharded after it is watched."""
        ranks, self._is_settled = self._ranks, True
        if not self._options.every:
            # What `on_finding` raises must stop all ranks, which takes a step that they all sample.
            is_free = ranks.is_alone or (not self._options.on_finding and ranks.can_sample_alone())
            self._posts = not is_free and ranks.can_post()
            self._may_change = ranks.is_first and (is_free or self._posts)

    def _add(self, start: int, offsets: Sequence[int]) -> None:
        offsets = offsets[: self.budget.grant(len(offsets))] if self._is_limited else offsets
        self._additions.append((start, offsets))
        if not self._posts:
            self._apply(self._take_additions(self.reached + 1), self.schedule.stride, 0)

    def _take_additions(self, earliest: int) -> list[int]:
        additions, self._additions = self._additions, []
        return [max(start, earliest) + each for start, offsets in additions for each in offsets]

    def _post(self, number: int) -> None:
        earliest = (number + 1) * _POST_EVERY
        changes = self._take_additions(earliest), self._stride, earliest
        self._ranks.post(number, json.dumps(changes))
        self._apply(*changes)

    def _apply(self, steps: Sequence[int], stride: int, from_step: int) -> None:
        schedule = self.schedule
        for step in steps:
            if schedule.next_due(step) != step:
                schedule.add(step)
                self.suspected.add(step)
        if stride != schedule.stride:
            schedule.thin(stride, from_step)
            if self._ranks.is_first and not self._has_told:
                usual = schedule.next_usual(from_step)
                later = schedule.next_usual(usual + 1)
                self._left_out = next((each for each in (usual, later) if each % stride), None)

    def _tell(self) -> None:
        budget, self._left_out, self._has_told = self.budget, None, True
        say(
            f"a sample takes {budget.sample_seconds:.2g} s, as long as "
            f"{budget.sample_seconds / budget.step_seconds:,.1f} steps. To stay within "
            f"{100 * budget.share:g}% of the training time, only every "
            f"{self.schedule.stride:,}th step is sampled for now.",
            "To change that, pass another budget=, or every=.",
        )
