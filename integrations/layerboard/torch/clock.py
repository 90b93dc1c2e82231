"""Counting the steps of a training loop that we do not control."""

import weakref

import torch
from layerboard.torch import optimizers
from layerboard.torch.capture import Capture
from layerboard.torch.observer import Activations
from layerboard.torch.optimizers import held_by, overflowed
from torch import Tensor
from torch.optim import Optimizer

# Steps that another optimizer may take before the leading one is taken to have retired.
_LONGEST_PAUSE = 64


class Clock:
    """One optimizer leads: its updates are the steps. Others add to the step that it began.

    Until an optimizer has stepped, the loop may turn out to have none, so the weights and gradients
    are also read after each pass, for `tick` to use.
    """

    def __init__(self, capture: Capture, start: int, leader: Optimizer | None) -> None:
        self.start = start
        self._capture = capture
        self._count = start
        # Fused optimizers' overflow flags, left on the device until the exact step is needed.
        self._overflows: list[Tensor] = []
        self._leader = weakref.ref(leader) if leader else None
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._pause = 0
        self._armed = self._sampling = False
        if leader is not None and leader in capture.optimizers:
            self._met.add(leader)
        else:
            capture.observer.on_forward = self._after_forward
            capture.backward.on_end = self._after_backward
        capture.observer.on_discard = self._after_skip
        optimizers.listen(self)
        self.prepare()

    @property
    def step(self) -> int:
        """The number of updates made so far."""
        if self._overflows:
            self._count -= int(torch.stack(self._overflows).count_nonzero())
            self._overflows = []
        return self._count

    def prepare(self) -> None:
        """Watch the coming passes if a sample needs them."""
        capture = self._capture
        if self._sampling or capture.is_shared(self._count):
            self._count = self.step
        self._sampling = capture.is_due(self._count) and capture.is_due(self.step)
        if self._sampling or capture.is_open:
            capture.arm()
            self._armed = True
        elif self._armed:
            capture.disarm()
            self._armed = False

    def reconsider(self) -> None:
        """A logged loss may have called for a sample."""
        if not self._sampling:
            self.prepare()

    def tick(self) -> None:
        """End a step of a loop that updates the weights by hand."""
        if self._leader is not None:
            raise RuntimeError(
                "step() is for loops with no optimizer. This one has an optimizer, whose steps "
                "are counted already: remove the call."
            )
        capture = self._capture
        if self._sampling:
            if not capture.is_open:
                capture.open(self._count)
                capture.before_update(None)
            capture.take_activations()
            capture.after_update(None)
            capture.commit()
        self._advance()

    def settle(self) -> None:
        """Commit a sample that is waiting only in case there is another optimizer."""
        if self._leader is not None and not self._capture.awaits(unknown_optimizers=False):
            self._commit_if_stepped()

    def stop(self) -> None:
        optimizers.stop_listening(self)
        self._commit_if_stepped()
        self._capture.abandon()
        self._capture.disarm()

    def _commit_if_stepped(self) -> None:
        if self._capture.has_stepped:
            self._capture.commit()

    def _advance(self) -> None:
        ended = self._count
        self._count += 1
        self.prepare()
        self._capture.deliver(ended)

    def _after_forward(self) -> None:
        if not self._capture.is_open:
            self._capture.open(self._count)

    def _after_backward(self) -> None:
        if not self._capture.is_sharded():
            self._capture.open(self._count)
            self._capture.before_update(None)

    def _after_skip(self, activations: Activations) -> None:
        if self._sampling:
            self._capture.commit_if_broken(self._count, activations)

    def _leads(self, optimizer: Optimizer) -> bool:
        return self._leader is not None and self._leader() is optimizer

    def _wants(self, optimizer: Optimizer) -> bool:
        if not self._leads(optimizer):
            if optimizer not in self._capture.optimizers:
                return False
            self._consider_leader(optimizer)
        return self._armed

    def _consider_leader(self, optimizer: Optimizer) -> None:
        leader = self._leader and self._leader()
        self._pause += 1
        is_newcomer = optimizer not in self._met and self._count > self.start + 1
        replaces = leader and is_newcomer and not held_by(leader).isdisjoint(held_by(optimizer))
        self._met.add(optimizer)
        if leader is None or replaces or self._pause > _LONGEST_PAUSE:
            self._leader = weakref.ref(optimizer)
            self._capture.observer.on_forward = self._capture.backward.on_end = None

    def _before_update(self, optimizer: Optimizer) -> None:
        capture = self._capture
        if self._leads(optimizer):
            self._commit_if_stepped()
            capture.abandon()
            if self._sampling and overflowed(optimizer):
                self._after_skip(capture.observer.take())
            elif self._sampling:
                capture.open(self._count)
        capture.take_activations()
        if not (capture.is_open and overflowed(optimizer)):
            capture.before_update(optimizer)

    def _after_update(self, optimizer: Optimizer) -> None:
        capture, leads = self._capture, self._leads(optimizer)
        if self._armed and optimizer in capture.optimizers:
            capture.observer.take()  # the further calls of a closure
            capture.after_update(optimizer)
            in_first_step = self._count <= self.start + (not leads)
            if capture.has_stepped and not capture.awaits(unknown_optimizers=in_first_step):
                capture.commit()
                if not leads:
                    self.prepare()
        if leads:
            self._pause = 0
            if (overflow := getattr(optimizer, "found_inf", None)) is not None:
                self._overflows.append(overflow.reshape(()).clone())
            self._advance()
