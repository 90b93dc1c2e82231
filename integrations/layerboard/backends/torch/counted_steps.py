"""Sampling the steps of a trainer that counts them itself, and says when batches begin and end."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from layerboard.backends.torch import optimizers
from layerboard.backends.torch.sampler import Sampler, StepNumbers
from layerboard.backends.torch.scalars import to_scalar
from layerboard.model.layers import ROOT
from layerboard.session.session import Session

# After so many steps without it, the leading optimizer is taken to have retired.
_LONGEST_PAUSE = 64


class CountedSteps:
    """One stretch of training, which starts the session at `first_step` and lasts until `end`.

    Args:
        session: The session to log to.
        model: The module whose layers are logged.
        first_step: The trainer's number for the first update to come.
        rank: This process's rank.
        scaler: The trainer's loss scaler, if it has one.
        hparams: The trainer's, which help to find the run that a resume continues.
        omitted: Classes of modules that get no rows.
    """

    def __init__(
        self,
        session: Session,
        model: nn.Module,
        first_step: int,
        rank: int,
        scaler: GradScaler | None = None,
        hparams: Mapping[str, Any] | None = None,
        omitted: tuple[type, ...] = (),
    ) -> None:
        self.sampler = Sampler({ROOT: model}, session, rank, scaler, omitted)
        self._session = session
        self._scaler = scaler if scaler and scaler.is_enabled() else None
        # The loss scale of the sampled step, which the scaler lowers if it skips the update.
        self._scale: float | None = None
        self._step, self._has_updated, self._has_ended = first_step, False, False
        # The step that is being sampled, which may span several batches.
        self._sampled: int | None = None
        # The first optimizer to update the model, whose loss is the step's, and its latest step.
        self._leader: Callable[[], Optimizer | None] = lambda: None
        self._last_led = first_step
        self._numbers: StepNumbers | None = None
        session.start(first_step, self.sampler.ranks, self.sampler.identity(hparams))
        optimizers.listen(self)

    @property
    def is_sampling(self) -> bool:
        return self._sampled is not None

    def begin_batch(self, step: int) -> None:
        """The batches of an accumulated step share its number."""
        self._step, self._has_updated, self._session.step = step, False, step
        if self.sampler.every_step.has_training_changed():
            self._session.training_changed(step)
        is_due = self._session.is_due(step)
        # The sampled step made no update. Either the loss scaler skipped it, or the model
        # accumulates by hand, and then the weights stay the same until an update comes.
        if self._sampled not in (None, step) and (is_due or self._scaler):
            self._commit()
        if is_due and self._sampled is None:
            self._sampled, self._scale = step, self._scaler.get_scale() if self._scaler else None
            self.sampler.arm()

    def end_batch(self, loss: Any = None) -> None:
        """`loss` is the trainer's. It is looked at if no backward pass has shown it."""
        if self.is_sampling and self.sampler.has_stepped:
            self._commit()
        numbers, self._numbers = self._numbers, None
        if numbers:
            numbers.log(self._session, self._step)
        is_unseen = isinstance(loss, Tensor) and (numbers is None or numbers.loss is None)
        if is_unseen and self._session.ranks.is_first and (seen := to_scalar(loss)) is not None:
            self._session.check_loss(self._step, seen)
        if self._has_updated:
            self._session.end_step(self._step)

    def end(self, next_step: int = 0, interrupted: bool = False) -> None:
        """Write the final weights, and finish. `next_step` is the trainer's count, if known."""
        if self._has_ended:
            return
        self._has_ended = True
        optimizers.stop_listening(self)
        if self.is_sampling and (self.sampler.has_stepped or not interrupted):
            self._commit()
        # An exception can come between an update and the trainer's count of it.
        step = max(next_step, self._step + self._has_updated)
        self.sampler.abandon()
        self.sampler.disarm()
        self.sampler.write_final_weights(step, with_other_ranks=not interrupted)
        self.sampler.close()
        self._session.finish("The trainer ran no training batch.", interrupted)

    def listens_to(self, optimizer: Optimizer) -> bool:
        self.sampler.optimizers.trains_model(optimizer)
        return True  # one that updates copies of the weights still ends a step

    def before_step(self, optimizer: Optimizer) -> bool:
        has_leader = self._leader() is not None and self._step - self._last_led < _LONGEST_PAUSE
        if not has_leader and self.sampler.optimizers.trains_model(optimizer):
            self._leader, self._last_led = weakref.ref(optimizer), self._step
        self.sampler.step_loss.is_in_step = optimizer is self._leader()
        return self._is_sampled(optimizer)

    def read_weights(self, optimizer: Optimizer) -> None:
        self._open()

    def read_gradients(self, optimizer: Optimizer) -> None:
        self.sampler.take_passes(optimizer)
        self.sampler.before_update(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self._has_updated = True
        if self._is_sampled(optimizer):
            self.sampler.after_update(optimizer)
        leads = optimizer is self._leader()
        if leads or optimizer in self.sampler.optimizers:
            self.sampler.every_step.after_update(optimizer, leads, self.is_sampling)
        if leads:
            numbers, self._last_led = self.sampler.take_numbers(optimizer), self._step
            if self._numbers is None or self._numbers.loss is None:
                self._numbers = numbers

    def after_capture(self) -> None:
        self.sampler.note_capture()

    def _is_sampled(self, optimizer: Optimizer) -> bool:
        is_ours = self.is_sampling and self.sampler.optimizers.trains_model(optimizer)
        return is_ours and not optimizers.overflowed(optimizer)

    def _open(self) -> None:
        if self.sampler.open_step is None and self._sampled is not None:
            self.sampler.open(self._sampled)

    def _commit(self) -> None:
        if self.sampler.open_step is None:
            self._open()
            self.sampler.take_passes()
        is_skipped = self._scale is not None and not self.sampler.has_stepped
        self.sampler.commit(is_skipped, self._scale)
        self.sampler.disarm()
        self._sampled = None
