"""What is followed in every step besides the loss: the rates, the norm, and what is trained."""

import time
import weakref
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from layerboard.backends.torch import clipping
from layerboard.backends.torch.backward import total_norm
from layerboard.backends.torch.inventory import Inventory, Placement
from layerboard.backends.torch.optimizers import held_by
from layerboard.backends.torch.scalars import to_scalar
from layerboard.backends.torch.shards import is_partial, local_part
from layerboard.model.names import numbered
from layerboard.session.own_norm import OwnNorm
from layerboard.session.session import Session
from layerboard.session.unfreezing import Unfreezing
from layerboard.tensors import Scalar

_is_trainable = attrgetter("requires_grad")


class EveryStep:
    def __init__(self, inventory: Inventory, session: Session, is_first: bool) -> None:
        self._inventory, self._notices, self._is_first = inventory, session.notices, is_first
        # By the id of each optimizer that has been met: the names of its groups, and itself.
        self._optimizers: dict[int, tuple[list[str], weakref.ref[Optimizer]]] = {}
        # The latest rates, the leader's first, and the norm in the leader's latest step.
        self.rates: dict[str, Scalar] = {}
        self.norm: Scalar | None = None
        self._clipped_norm = clipping.latest_norm()
        self._follows_norm = is_first and session.wants("gradients")
        self._own_norm, self._unfreezing = OwnNorm(session), Unfreezing(_is_trainable)
        self._has_changed = False
        if self._follows_norm:
            clipping.listen(self)

    def close(self) -> None:
        clipping.stop_listening(self)
        self._unfreezing, self._clipped_norm = Unfreezing(_is_trainable), None

    def after_update(self, optimizer: Optimizer, leads: bool, is_sampled: bool) -> None:
        """Call at the end of the step of each of the model's optimizers."""
        try:
            groups, known = optimizer.param_groups, self._optimizers.get(id(optimizer))
            if known is None or len(known[0]) != len(groups) or known[1]() is not optimizer:
                known = self._meet(optimizer)
            if self._is_first:
                rates = {}
                for name, group in zip(known[0], groups):  # noqa: B905 - checked above
                    rate = group.get("lr")
                    if type(rate) is float or (rate := _as_scalar(rate)) is not None:
                        rates[name] = rate
                if len(self._optimizers) > 1:
                    rates = {**rates, **self.rates, **rates} if leads else {**self.rates, **rates}
                self.rates = rates
            if leads and self._follows_norm:
                self._read_norm(is_sampled)
        except Exception as error:
            self._follows_norm = False
            self._notices.fail("follow the learning rate and the gradient's norm", error)

    def has_training_changed(self) -> bool:
        """Since the last call: layers have been unfrozen, or an optimizer or group is new."""
        has_changed, self._has_changed = self._has_changed, False
        return self._unfreezing.has_happened(self._tensors) or has_changed

    def _tensors(self) -> Iterator[Tensor]:
        return (each.tensor for each in self._inventory.weights)

    def _meet(self, optimizer: Optimizer) -> tuple[list[str], "weakref.ref[Optimizer]"]:
        """It takes the place, and perhaps the names, of any whose parameters it holds."""
        self._has_changed, held, taken = bool(self._optimizers), held_by(optimizer), set()
        for key, (names, reference) in list(self._optimizers.items()):
            if (other := reference()) is None:
                del self._optimizers[key]
            elif other is not optimizer and not held_by(other) <= held:
                taken.update(names)
        self.rates = {name: rate for name, rate in self.rates.items() if name in taken}
        known = numbered(_names_of(optimizer), taken), weakref.ref(optimizer)
        self._optimizers[id(optimizer)] = known
        return known

    def _read_norm(self, is_sampled: bool) -> None:
        self.norm = None
        if (norm := clipping.latest_norm()) is not self._clipped_norm:
            self._clipped_norm, self._own_norm.fits = norm, False
            # Of a sharded model, each rank has the whole norm unless it is marked as partial.
            self.norm = None if norm is None or is_partial(norm) else to_scalar(local_part(norm))
        elif self._own_norm.is_wanted(is_sampled):
            self._compute_norm(is_sampled)

    def _compute_norm(self, is_sampled: bool) -> None:
        began, weights = time.perf_counter(), self._inventory.weights
        if any(each.placement is Placement.DISTRIBUTED for each in weights):
            self._own_norm.fits = False  # it would take a collective
            return
        if gradients := [x for each in weights if (x := each.tensor.grad) is not None]:
            self.norm = to_scalar(total_norm(gradients))
        if is_sampled:
            size = sum(each.tensor.nbytes for each in weights if each.tensor.grad is not None)
            self._own_norm.note_cost(time.perf_counter() - began, size)


def _as_scalar(rate: Any) -> Scalar | None:
    return to_scalar(rate) if isinstance(rate, Tensor) else None if rate is None else float(rate)


def _names_of(optimizer: Optimizer) -> Iterator[str]:
    """A group's own `name`, or else its optimizer's, with its number after the first."""
    kind = type(optimizer).__name__
    for number, group in enumerate(optimizer.param_groups):
        own = group.get("name")
        yield own if own and isinstance(own, str) else f"{kind}_{number}" if number else kind
