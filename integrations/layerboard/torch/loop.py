"""Counting the steps of a training loop that we do not control."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from layerboard import children
from layerboard.backends.torch import optimizers
from layerboard.backends.torch.evaluations import Evaluations
from layerboard.backends.torch.optimizers import held_by, overflowed
from layerboard.backends.torch.passes import Activations
from layerboard.backends.torch.sampler import Sampler, StepNumbers
from layerboard.backends.torch.scalars import is_capturing, to_scalar
from layerboard.model import losses
from layerboard.session.backlog import Backlog
from layerboard.session.session import Session
from layerboard.tensors import Scalar
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

# A sample waits this many steps for an optimizer that takes turns with the leader.
_LONGEST_WAIT = 16
# Steps that such an optimizer may take in a row before the leader is taken to have retired.
_LONGEST_PAUSE = 64
# After this many overflowing passes in a row, there may never be an update to sample.
_MOST_BROKEN_PASSES = 8


@dataclass
class _Follower:
    """An optimizer that does not lead."""

    # Whether it first stepped after the loop's first iteration.
    came_late: bool
    last_step: int = 0
    # Since the leader's last step, and at most between two of the leader's steps.
    steps_in_a_row: int = 0
    most_in_a_row: int = 0
    has_joined_sample: bool = False

    @property
    def takes_turns(self) -> bool:
        return self.most_in_a_row > 0

    @property
    def extra_steps(self) -> int:
        """Beyond its usual turn. They are the loop's steps if the leader does not come back."""
        return max(self.steps_in_a_row - self.most_in_a_row, 0)


class Loop:
    """One optimizer leads: its updates are the steps. Others add to the sample that it began.

    Until an optimizer has stepped, the loop may turn out to have none, so the weights and gradients
    are also read after each pass, for `manual_step` to use.
    """

    def __init__(
        self, session: Session, sampler: Sampler, start: int, leader: Optimizer | None
    ) -> None:
        self.start = start
        self._session, self._sampler = session, sampler
        # The updates made so far, and `_unsure` steps that a fused optimizer may have skipped.
        self._count, self._unsure = start, 0
        # What waits for such a step's flag to arrive from the device.
        self._backlog = Backlog(session.notices)
        # Once a step is in a CUDA graph: the names that have been logged since its latest replay.
        self._is_graphed = False
        self._names_of_replay: set[str] | None = None
        self._leader = (
            weakref.ref(leader) if leader and sampler.optimizers.trains_model(leader) else None
        )
        # By identity, as an optimizer need not be hashable.
        self._followers: Any = WeakIdKeyDictionary()
        self._has_leader_joined = False
        # The one that stepped last, unless the leader has stepped since.
        self._latest_follower: _Follower | None = None
        # What the user logged while it was unknown whether that one counts the steps, each with the
        # number of extra steps that it had taken.
        self._held_back: list[tuple[int, Mapping[str, Scalar]]] = []
        # By name, the step of the latest training loss that the user logged.
        self._loss_steps: dict[str, int] = {}
        # The activations of passes that overflowed and were thrown away, since the last update.
        self._broken_passes: list[Activations] = []
        # With no optimizer: whether `manual_step` has been called, and a sum of some weights.
        self._is_manual, self._checksum, self._was_perturbed = False, 0.0, False
        # The sums of the weights at the first backward pass, and whether any pass has overflowed.
        self._first_sums: list[float] | None = None
        self._armed = self._sampling = self._has_overflowed = False
        if self._leader is None:
            sampler.observer.on_forward = self._after_forward
        sampler.backward.on_end = self._after_backward
        sampler.observer.on_discard = self._after_skip
        step_loss = sampler.step_loss
        sampler.evaluations = Evaluations(session.notices, lambda: step_loss.passes_seen)
        optimizers.listen(self)
        self._prepare()

    def updates_made(self) -> int:
        """After a fused optimizer's steps, this waits for the device."""
        self._backlog.poll(wait=not is_capturing())
        return self._count

    def latest_step(self) -> int:
        return max(self.updates_made() - 1, self.start)

    def log(self, values: Mapping[str, Scalar]) -> None:
        """Log the user's values at the update just made."""
        if (follower := self._latest_follower) and follower.extra_steps:
            self._held_back.append((follower.extra_steps, values))
            children.before_result(self.flush)
            return
        if self._is_graphed and not self._is_manual and not is_capturing():
            self._count_replay(values)
        if self._unsure:
            self._backlog.add({}, lambda _: self._log_at_latest(values))
        else:
            self._log_at_latest(values)

    def note_step(self, step: int) -> None:
        """The user has logged at this step. Nothing else may show a graph's replays."""
        if self._is_graphed and not self._is_manual:
            self._count = max(self._count, step + 1)

    def check_schedule(self) -> None:
        """A logged loss, or the user, may have called for a sample."""
        if not self._sampling and not is_capturing():
            self._prepare()

    def manual_step(self) -> None:
        """End a step of a loop that updates the weights by hand."""
        if is_capturing():
            self.after_capture()
            return
        if self._leader is not None and not self._is_graphed:
            raise RuntimeError(
                "step() is for loops with no optimizer. This one has an optimizer, whose steps "
                "are counted already: remove the call."
            )
        sampler = self._sampler
        if self._is_graphed:
            self._sample_replay()
        elif self._sampling:
            if sampler.open_step is None:
                sampler.open(self._count)
            if self._was_perturbed:
                sampler.forget_weights()
            sampler.take_passes()
            sampler.after_update(None)
            sampler.commit()
        self._is_manual, self._was_perturbed, self._broken_passes = True, False, []
        self._advance(sampler.take_numbers(None))
        if self._sampling:  # now, as the loop may move the weights before any pass
            sampler.open(self._count)

    def flush(self) -> None:
        """Store what is waiting only in case there is another optimizer."""
        self.updates_made()
        if self._held_back:
            self._log_held_back(steps_count=self._leader_seems_gone())
            self._session.flush()
        if self._sampler.has_stepped and not self._awaits_follower():
            self._sampler.commit()

    def write_final_weights(self, with_other_ranks: bool) -> None:
        self._end_sample()
        self._sampler.write_final_weights(
            self.updates_made(), with_other_ranks, self._idle_passes()
        )

    def stop(self, with_other_ranks: bool) -> None:
        """Store what is left, and the final weights."""
        if self._latest_follower and self._leader_seems_gone():
            self._count_missed_steps(self._latest_follower)
        self._report_broken_passes()
        self._log_held_back(steps_count=False)
        try:
            self.write_final_weights(with_other_ranks)
        finally:
            optimizers.stop_listening(self)
            self._sampler.close()

    def listens_to(self, optimizer: Optimizer) -> bool:
        return self._sampler.optimizers.trains_model(optimizer)

    def before_step(self, optimizer: Optimizer) -> bool:
        if not (leads := self._leads(optimizer)):
            self._note_other_step(optimizer)
        self._sampler.step_loss.is_in_step = leads or self._leads(optimizer)
        return self._armed

    def read_weights(self, optimizer: Optimizer) -> None:
        if self._leads(optimizer):
            if self._sampling or not self._awaits_follower():
                self._end_sample()
            if self._sampling and overflowed(optimizer):
                self._after_skip(self._sampler.observer.take())
            elif self._sampling:
                self._broken_passes = []
                self._sampler.open(self._count)

    def read_gradients(self, optimizer: Optimizer) -> None:
        if self._joins(optimizer):
            self._sampler.take_passes(optimizer)
            self._sampler.before_update(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        sampler, leads = self._sampler, self._leads(optimizer)
        sampler.every_step.after_update(optimizer, leads, self._sampling)
        if self._armed and (leads or optimizer in self._followers):
            sampler.observer.take()  # passes that no sample wants, such as a closure's later ones
            if self._joins(optimizer):
                if leads:
                    self._has_leader_joined = True
                else:
                    self._followers[optimizer].has_joined_sample = True
                sampler.after_update(optimizer)
                # In the first step, parameters that nothing has updated may yet have an optimizer.
                may_have_another = sampler.open_step == self.start and sampler.has_unstepped()
                if not (may_have_another or self._awaits_follower()):
                    self._end_sample()
            if not leads:
                self._prepare()
        if leads:
            if self._latest_follower:
                self._end_followers_turn()
            if self._is_graphed:  # this one was no replay
                self._names_of_replay = set()
            self._advance(sampler.take_numbers(optimizer), getattr(optimizer, "found_inf", None))

    def after_capture(self) -> None:
        self._is_graphed, self._names_of_replay = True, None
        self._sampler.note_capture(
            "Call watcher.step() after each replay, to count it and to sample weights and updates."
        )

    def _count_replay(self, values: Mapping[str, Scalar]) -> None:
        """Without `manual_step`, a name that is logged again is the only sign of one."""
        if self._names_of_replay is None or not self._names_of_replay.isdisjoint(values):
            self._count, self._names_of_replay = self._count + 1, set()
        self._names_of_replay.update(values)

    def _sample_replay(self) -> None:
        """Only if the weights were read before it."""
        if self._sampler.open_step == self._count:
            self._sampler.after_update(None)
        self._end_sample()

    def _log_at_latest(self, values: Mapping[str, Scalar]) -> None:
        made = self._count - self._unsure
        step = max(made - 1, self.start)
        if self._sampler.loss_scale.was_seen:
            names = list(filter(losses.is_step_loss, values))
            is_repeat = any(self._loss_steps.get(each) == step for each in names)
            self._loss_steps.update(dict.fromkeys(names, step))
            if is_repeat:  # the update was skipped, so this batch met the next step's weights
                step = made
        self._session.log(step, values)

    def _idle_passes(self) -> int:
        """The backward passes of a run in which nothing has changed any weight."""
        sampler = self._sampler
        if self._count > self.start or self._has_overflowed:
            return 0
        # Another network may learn through this one. It does not if its optimizer has had no
        # gradient, or holds a copy of this one.
        shapes = [each.tensor.shape for each in sampler.inventory.weights]
        for other in filter(optimizers.has_had_gradients, optimizers.recent()):
            if [each.shape for group in other.param_groups for each in group["params"]] != shapes:
                return 0
        is_unchanged = bool(self._first_sums) and self._first_sums == sampler.sums_of_weights()
        return sampler.step_loss.passes_seen * is_unchanged

    def _advance(self, numbers: StepNumbers, overflow: torch.Tensor | None = None) -> None:
        ended = self._count
        self._count += 1
        if overflow is None and not self._unsure:
            numbers.log(self._session, ended)
        else:
            self._unsure += 1
            flag = 0.0 if overflow is None else to_scalar(overflow) or 0.0
            self._backlog.add({"skipped": flag}, partial(self._settle_step, numbers))
        if self._sampler.every_step.has_training_changed():
            self._session.training_changed(self.updates_made())
        self._prepare()
        self._session.end_step(ended)

    def _settle_step(self, numbers: StepNumbers, flags: Mapping[str, float]) -> None:
        step, self._unsure = self._count - self._unsure, self._unsure - 1
        if flags.get("skipped"):
            self._count -= 1
        else:
            numbers.log(self._session, step)

    def _prepare(self) -> None:
        """Watch the coming passes if a sample needs them."""
        sampler = self._sampler
        # Skipped steps can only make the count too high, so it is exact in time for a sample.
        maybe_due = self._sampling or self._session.is_due(self._count)
        self._sampling = maybe_due and self._session.is_due(self.updates_made())
        if self._sampling or sampler.open_step is not None:
            sampler.arm()
            self._armed = True
        elif self._armed:
            sampler.disarm()
            self._armed = False

    def _end_sample(self) -> None:
        if self._sampler.has_stepped:
            self._sampler.commit()
        self._sampler.abandon()
        self._has_leader_joined = False
        for follower in self._followers.values():
            follower.has_joined_sample = False

    def _leads(self, optimizer: Optimizer) -> bool:
        return self._leader is not None and self._leader() is optimizer

    def _joins(self, optimizer: Optimizer) -> bool:
        if self._sampler.open_step is None or overflowed(optimizer):
            return False
        if self._leads(optimizer):
            return not self._has_leader_joined
        return not self._followers[optimizer].has_joined_sample

    def _awaits_follower(self) -> bool:
        return any(
            not each.has_joined_sample and self._count - each.last_step < _LONGEST_WAIT
            for each in self._followers.values()
        )

    def _note_other_step(self, optimizer: Optimizer) -> None:
        """Note a step by an optimizer that does not lead, and let it take over if it should."""
        follower = self._followers.setdefault(optimizer, _Follower(self._count > self.start + 1))
        if self._takes_over(optimizer, follower):
            self._leader = weakref.ref(optimizer)
            self._has_leader_joined = self._followers.pop(optimizer).has_joined_sample
            self._sampler.observer.on_forward = self._sampler.backward.on_end = None
            self._count_missed_steps(follower)
            if follower.steps_in_a_row:
                self._prepare()
        else:
            follower.last_step, self._latest_follower = self._count, follower
            follower.steps_in_a_row += 1

    def _takes_over(self, optimizer: Optimizer, follower: _Follower) -> bool:
        leader = self._leader() if self._leader else None
        if leader is None or follower.steps_in_a_row >= _LONGEST_PAUSE:
            return True
        if follower.takes_turns:
            return False
        replaces_leader = not held_by(leader).isdisjoint(held_by(optimizer))
        return sum([replaces_leader, follower.came_late, follower.steps_in_a_row > 0]) >= 2

    def _count_missed_steps(self, follower: _Follower) -> None:
        """The leader has retired, so the steps that `follower` has taken since were the loop's."""
        self._log_held_back(steps_count=True)
        self._count += follower.extra_steps
        self._latest_follower = None

    def _leader_seems_gone(self) -> bool:
        return self._latest_follower is not None and self._latest_follower.extra_steps > 1

    def _end_followers_turn(self) -> None:
        self._log_held_back(steps_count=False)
        self._latest_follower = None
        for each in self._followers.values():
            each.most_in_a_row, each.steps_in_a_row = (
                max(each.most_in_a_row, each.steps_in_a_row),
                0,
            )

    def _log_held_back(self, steps_count: bool) -> None:
        held_back, self._held_back = self._held_back, []
        for steps, values in held_back:
            self._session.log(self.latest_step() + steps * steps_count, values)

    def _after_forward(self) -> None:
        """Until `manual_step` is called, it is unknown when a step's weights are in place."""
        sampler = self._sampler
        if self._is_manual and sampler.open_step is not None:
            return
        before, self._checksum = self._checksum, sampler.checksum()
        has_moved = sampler.open_step is not None and before != self._checksum
        # Without gradients, that is a search around the real weights, as in evolution strategies.
        self._was_perturbed = (self._was_perturbed or has_moved) and not torch.is_grad_enabled()
        if sampler.open_step is None or (has_moved and not self._was_perturbed):
            sampler.open(self._count)

    def _after_backward(self) -> None:
        if self._first_sums is None and self._count == self.start:
            self._first_sums = self._sampler.sums_of_weights()
        if self._leader is None and self._sampler.ranks.can_sample_alone():
            if self._sampler.open_step is None:
                self._sampler.open(self._count)
            # A second pass before any update: an optimizer would have the gradients read again.
            accumulates = not self._is_manual and self._sampler.backward.finished > 1
            if accumulates and self._sampler.optimizers.exists:
                self._sampler.forget_gradients()
            else:
                self._sampler.before_update(None)

    def _after_skip(self, activations: Activations) -> None:
        """One bad batch that the loop skips is no fault, and must not take the step's place."""
        if self._sampling and self._sampler.is_broken(activations):
            self._broken_passes.append(activations)
            self._has_overflowed = True
            if len(self._broken_passes) >= _MOST_BROKEN_PASSES:
                self._report_broken_passes()

    def _report_broken_passes(self) -> None:
        broken, self._broken_passes = self._broken_passes, []
        if len(broken) > 1:
            self._sampler.commit_skipped(self._count, broken[0])
