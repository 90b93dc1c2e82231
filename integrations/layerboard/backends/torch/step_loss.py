"""The loss of every step: the sum of what `backward()` was called on for the gradients it applies.

A few parameters serve as probes. A pass counts if it changes the gradient of one of them, and that
gradient is not cleared before the update. This leaves out other models' passes, the generator's
pass through a discriminator, and passes that overflowed.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from layerboard.backends.torch import backward_calls, internals
from layerboard.backends.torch.backward import is_zero
from layerboard.backends.torch.inventory import Inventory
from layerboard.backends.torch.loss_terms import Term
from layerboard.backends.torch.nan_origin import find_origin
from layerboard.backends.torch.optimizers import held_by
from layerboard.backends.torch.scalars import to_scalar
from layerboard.notices import Notices
from layerboard.tensors import Scalar

_PROBES, _MOST_PROBES = 3, 12
# After this many passes in a row of other models, it stops listening until the model is used again.
_FIRST_PATIENCE = 16
# A step with more passes than this has no loss, so that a loop which never steps keeps no more.
_MOST_PASSES = 4096
_WHAT = "follow the training loss"

# Finds the loss functions behind a pass that is about to run, given its roots and their gradients.
FindTerms = Callable[[Sequence[Any], Sequence[Any]], Sequence[Term]]


# A pass's loss, which is None unless it started from single numbers; the loss functions behind it;
# and whether it was a closure's. A plain tuple, as every step makes one.
_Pass = tuple[float | Tensor | None, Sequence[Term], bool]


@dataclass(eq=False, slots=True)
class _Probe:
    parameter: Tensor
    # The identity and version of its gradient, when last seen.
    state: tuple[int, int] | None = None
    # Those that have added to the gradient since the last update.
    passes: list[_Pass] = field(default_factory=list)
    # Whether the gradient still holds what the last update applied.
    is_stale: bool = False


class StepLoss:
    def __init__(self, inventory: Inventory, notices: Notices, is_wanted: bool) -> None:
        self.find_terms: FindTerms | None = None
        # Whether the optimizer's step has begun, so that any pass is a closure's.
        self.is_in_step = False
        self.passes_seen = 0
        # For the first of a row of losses that are not finite, if they are on the host.
        self.nan_origin: tuple[str, str] | None = None
        self._loss: float | Tensor | None = None
        self._was_finite = True
        # Once stale gradients have been seen, every step is checked, as a loop may clear them just
        # at the steps that are sampled.
        self._checks_every_step = self._was_stale = False
        self._inventory, self._notices, self._is_wanted = inventory, notices, is_wanted
        # In a sampled step, every parameter is one. Then as few as have seen all of its passes.
        self._probes: list[_Probe] = []
        self._optimizer: Callable[[], Optimizer | None] | None = None
        self._terms: Sequence[Term] = ()
        self._is_listening = self._is_complete = self._probes_all = False
        self._thread, self._foreign_passes, self._patience = 0, 0, _FIRST_PATIENCE
        self.listen()

    def listen(self) -> None:
        """To the passes of this thread."""
        self._thread, self._foreign_passes = threading.get_ident(), 0
        if self._is_wanted and not self._is_listening:
            self._is_listening = True
            backward_calls.listen(self)

    def close(self) -> None:
        self._is_wanted, self.find_terms = False, None
        self._stop_listening()

    def drop_probes(self) -> None:
        """They may be of a network that has been freed."""
        self._probes, self._optimizer = [], None

    def arm(self, find_terms: FindTerms | None) -> None:
        """The coming step is sampled. `find_terms` is called before its first pass."""
        self.find_terms = find_terms
        # A loop may have gained a pass that reaches other parameters.
        if self._optimizer and not any(each.passes for each in self._probes):
            self._probes = list(map(_Probe, self._parameters(self._optimizer())))
            self._probes_all = True
        for probe in self._probes:
            if not probe.passes:
                probe.state, probe.is_stale = _state_of(probe.parameter), True

    # The next three run in every step, where each call of a function costs about a microsecond.

    def before_backward(self, roots: Sequence[Any], gradients: Sequence[Any]) -> bool:
        if self._is_complete or threading.get_ident() != self._thread:
            return False
        try:
            if not self._probes:
                self._probes = list(map(_Probe, self._parameters(None)))
            is_first = True
            for probe in self._probes:
                if probe.parameter.grad is None and not probe.passes:
                    probe.state, probe.is_stale = None, False
                else:
                    self._drop_if_cleared(probe)
                    is_first = is_first and not probe.passes
            self._terms = self.find_terms(roots, gradients) if self.find_terms and is_first else ()
            self._loss = loss = _loss_of(roots, gradients)
            is_finite = type(loss) is not float or math.isfinite(loss)
            if self._was_finite and not is_finite:
                self.nan_origin = find_origin(roots, self._inventory)
            self._was_finite = is_finite
        except Exception as error:
            self._fail(error)
            return False
        return not self._is_complete

    def after_backward(self, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
        try:
            this = None
            for probe in self._probes:
                state = _state_of(probe.parameter)
                if state is not None and state != probe.state and len(probe.passes) < _MOST_PASSES:
                    this = this or (self._loss, self._terms, self.is_in_step)
                    probe.passes.append(this)
                probe.state = state
            self._terms = ()
            if this:
                self.passes_seen, self._foreign_passes = self.passes_seen + 1, 0
            else:
                self._foreign_passes += 1
                if self._foreign_passes >= self._patience:
                    self._stop_listening()
        except Exception as error:
            self._fail(error)

    def end_step(self, optimizer: Optimizer | None, scale: Tensor | None) -> Scalar | None:
        """The loss of the update just made, without a loss scaler's `scale`."""
        self.is_in_step = self._is_complete = False
        if self._checks_every_step:
            self._was_stale |= self.find_terms is None and bool(self._is_stale(optimizer))
        elif len(self._probes) == 1 and self._optimizer and self._optimizer() is optimizer:
            passes = self._probes[0].passes
            if len(passes) == 1 and scale is None and type(loss := passes[0][0]) is float:
                passes.clear()
                return loss
        try:
            return self._end_any_step(optimizer, scale) if self._is_wanted else None
        except Exception as error:
            self._fail(error)
            return None

    def terms(self, optimizer: Optimizer | None) -> Sequence[Term]:
        """Those of the step's first pass."""
        passes = (each for probe in self._reached(optimizer) for each in probe.passes)
        return next((terms for _, terms, _ in passes if terms), ())

    def has_stale_gradients(self, optimizer: Optimizer | None) -> bool | None:
        """In this sampled step, or in one since the last."""
        is_stale, self._was_stale = self._was_stale or self._is_stale(optimizer), False
        self._checks_every_step = bool(is_stale)
        return is_stale

    def _is_stale(self, optimizer: Optimizer | None) -> bool | None:
        reached = self._reached(optimizer)
        if not (reached and self._has_probed(optimizer)):
            return None
        # The loop may have put other gradients in their place.
        kept = [e for e in reached if e.state and e.state[0] == id(e.parameter.grad)]
        return 2 * sum(each.is_stale for each in kept) > len(reached)

    def _end_any_step(self, optimizer: Optimizer | None, scale: Tensor | None) -> Scalar | None:
        losses: dict[int, float | Tensor | None] = {}
        needed = []
        for probe in self._reached(optimizer):
            known = len(losses)
            for each in probe.passes:
                losses[id(each)] = each[0]
            if len(losses) > known:
                needed.append(probe)
        if self._probes_all or not self._has_probed(optimizer):
            self._probes, self._probes_all = needed or self._new_probes(optimizer), False
            self._optimizer = weakref.ref(optimizer) if optimizer else lambda: None
        elif not losses and self._foreign_passes:
            self._probes = (self._probes + self._new_probes(optimizer))[-_MOST_PROBES:]
        for probe in self._probes:
            probe.passes = []
            if self._checks_every_step:
                probe.state, probe.is_stale = _state_of(probe.parameter), True
        self._patience *= 1 if self._is_listening else 4  # it was not idle after all
        self.listen()
        return _total(list(losses.values()), scale)

    def _drop_if_cleared(self, probe: _Probe) -> None:
        state = _state_of(probe.parameter)
        if state is not None and state == probe.state:
            # Zeroing it through `.data` leaves its version as it was.
            is_checked = probe.is_stale and (self._checks_every_step or self.find_terms is not None)
            probe.is_stale = is_checked and not is_zero(probe.parameter.grad)
        elif probe.passes and probe.passes[-1][2]:
            self._is_complete = True  # as with LBFGS, whose first call gives the loss
        elif probe.passes and _is_only_rescaled(probe, state):
            probe.state = state
        else:
            probe.state, probe.passes, probe.is_stale = state, [], False

    def _has_probed(self, optimizer: Optimizer | None) -> bool:
        return self._optimizer is not None and self._optimizer() is optimizer

    def _reached(self, optimizer: Optimizer | None) -> list[_Probe]:
        reached = [each for each in self._probes if each.passes]
        if optimizer is None or self._has_probed(optimizer):
            return reached
        held = held_by(optimizer)
        return [each for each in reached if id(each.parameter) in held]

    def _parameters(self, optimizer: Optimizer | None) -> list[Tensor]:
        networks = self._inventory.networks().values()
        groups = [each["params"] for each in optimizer.param_groups] if optimizer else []
        groups = groups or [each.parameters() for each in networks]
        return [each for group in groups for each in group if not is_lazy(each)]

    def _new_probes(self, optimizer: Optimizer | None) -> list[_Probe]:
        """The first, the last and some between, of those that this step has used."""
        every = self._parameters(optimizer)
        used = [e for e in every if e.grad is not None] or [e for e in every if e.requires_grad]
        places = {at * (len(used) - 1) // (_PROBES - 1) for at in range(_PROBES if used else 0)}
        return [_Probe(used[at]) for at in places]

    def _stop_listening(self) -> None:
        self._is_listening = False
        self.drop_probes()
        backward_calls.stop_listening(self)

    def _fail(self, error: Exception) -> None:
        self.close()
        self._notices.fail(_WHAT, error, "Pass it to log() to have it charted.")


def _state_of(parameter: Tensor) -> tuple[int, int] | None:
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), internals.version_of(gradient))


def _is_only_rescaled(probe: _Probe, state: tuple[int, int] | None) -> bool:
    """As by clipping between micro-batches. On a device, looking would mean a wait."""
    gradient = probe.parameter.grad
    is_same_tensor = state and probe.state and state[0] == probe.state[0]
    if not is_same_tensor or gradient is None:
        return False
    return gradient.is_cpu and not is_zero(gradient)


def _loss_of(roots: Sequence[Any], gradients: Sequence[Any]) -> float | Tensor | None:
    """Each root is weighted by its gradient, as in `critic.mean().backward(minus_one)`."""
    total: Any = None
    for at, root in enumerate(roots):
        gradient = gradients[at]
        if type(root) is not Tensor or type(gradient) is not Tensor or root.numel() != 1:
            return None
        if root.is_cpu:
            loss: Any = root.item() * gradient.item()
            if type(loss) is not float:
                return None
        elif root.is_meta or root.is_complex():
            return None
        else:
            loss = root.detach().float() * gradient.detach()
        total = loss if total is None else total + loss
    return total  # type: ignore[no-any-return]


def _total(losses: list[Any], scale: Tensor | None) -> Scalar | None:
    if not 0 < len(losses) < _MOST_PASSES or any(each is None for each in losses):
        return None
    total = sum(losses[1:], losses[0])
    if scale is not None:
        total = total / (scale.item() if scale.is_cpu else scale)
    return to_scalar(total) if isinstance(total, Tensor) else total
