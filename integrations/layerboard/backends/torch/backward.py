"""The end of each backward pass: the last moment at which gradients are sure to be unclipped."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from layerboard.backends.torch import internals
from layerboard.backends.torch.internals import version_of
from layerboard.backends.torch.inventory import Inventory, Weight
from layerboard.backends.torch.scalars import is_capturing
from layerboard.backends.torch.shards import is_partial, local_part
from layerboard.notices import Notices

# On a CPU, torch keeps one running sum per vector lane, which stops growing on a long tensor.
_PIECE = 2**18


class BackwardWatch:
    def __init__(self, inventory: Inventory, notices: Notices, wants_norms: bool) -> None:
        self.wants_norms = wants_norms
        self.finished = 0
        # The numbers of the passes since `arm` that have left the gradients alone.
        self.without_effect: set[int] = set()
        # Whether the inventory's weights have been looked up since the last update.
        self.has_found_weights = False
        self.on_end: Callable[[], None] | None = None
        self._inventory = inventory
        self._guard = notices.guard("read the gradients before clipping")
        self._armed = False
        # Set from the start of a pass to its end. It is dead if the pass has raised.
        self._running: weakref.ref[object] | None = None
        self._hooks: list[Any] = []
        # By the id of each parameter, as the latest backward pass left them.
        self._norms: dict[int, Tensor] = {}
        self._gradient_ids: dict[int, int] = {}
        # The state of the gradients before the current pass, unless it is known to change them.
        self._before: list[tuple[int, int]] | None = None
        # A parameter that had a gradient when the last pass ended, and that gradient's version.
        self._last_gradient: tuple[Tensor, int] | None = None

    def arm(self) -> None:
        self._last_gradient, self._running, self.has_found_weights = None, None, False
        self.without_effect.clear()
        if self._armed:
            return
        self._armed = True
        # Compiled code hides the model's outputs from us, but still reaches its parameters.
        trainable = [each.tensor for each in self._inventory.weights if each.tensor.requires_grad]
        self._hooks = [
            tensor.register_post_accumulate_grad_hook(self._on_gradient)
            for tensor in (*trainable[:1], *trainable[-1:])
            if tensor.is_leaf
        ]

    def disarm(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._norms, self._gradient_ids, self._last_gradient = [], {}, {}, None
        self._armed = self.has_found_weights = False

    def await_end(self, is_accumulating: bool = False) -> None:
        """From inside a backward pass, which under `autograd.grad` leaves the gradients alone."""
        if is_capturing():
            return
        if self._armed and not (self._running and self._running()):
            self._norms = {}
            self._before = None if is_accumulating else self._state()
            self._running = weakref.ref(internals.after_backward(self._end))
        elif is_accumulating:
            self._before = None

    def norms_of(self, weights: list[Weight]) -> dict[int, Tensor] | None:
        """The norms from the end of the backward pass, if these gradients all came from it."""
        gradients = {id(each.tensor): each.tensor.grad for each in weights}
        present = {key: id(gradient) for key, gradient in gradients.items() if gradient is not None}
        if present.items() <= self._gradient_ids.items() and present.keys() <= self._norms.keys():
            return {key: self._norms[key] for key in present}
        return None

    def gradients_were_reset(self) -> bool:
        """Whether the last backward pass's gradients were dropped, rather than added to."""
        if self._running and not self._running():
            gradients = (each.tensor.grad for each in self._inventory.weights)
            return all(map(is_zero, gradients))
        if self._last_gradient is None:
            return False
        (parameter, version), self._last_gradient = self._last_gradient, None
        gradient = parameter.grad
        return gradient is None or (version_of(gradient) != version and is_zero(gradient))

    @internals.never_compiled
    def _on_gradient(self, parameter: Tensor) -> None:
        self.await_end(is_accumulating=True)

    def _state(self) -> list[tuple[int, int]]:
        gradients = (each.tensor.grad for each in self._inventory.weights)
        return [(id(each), version_of(each)) for each in gradients if each is not None]

    @internals.never_compiled
    def _end(self) -> None:
        self._running = None
        self.finished += 1
        with self._guard:
            self._inventory.find_weights()
            self.has_found_weights = True
            if self._before is not None and self._before == self._state():
                self.without_effect.add(self.finished - 1)
                return
            weights = [each for each in self._inventory.weights if each.tensor.grad is not None]
            for _, tensor, _ in weights[-1:]:
                self._last_gradient = tensor, version_of(tensor.grad)  # type: ignore[arg-type]
            if self.wants_norms:
                self._norms = gradient_norms(weights)
                self._gradient_ids = {id(each.tensor): id(each.tensor.grad) for each in weights}
            if self.on_end:
                self.on_end()


@torch.no_grad()
def gradient_norms(weights: list[Weight]) -> dict[int, Tensor]:
    """The norm of this rank's part of each gradient, by the id of its parameter."""
    values = {}
    for _, tensor, _ in weights:
        gradient = tensor.grad
        if type(gradient) is Tensor and not gradient.is_sparse:
            values[id(tensor)] = gradient
        elif is_partial(gradient):
            return {}
        elif gradient is not None:
            values[id(tensor)] = _values(gradient)
    return _norms(values)


def total_norm(gradients: Iterable[Tensor]) -> Tensor:
    """Of gradients that are not sharded."""
    values = (x if type(x) is Tensor and not x.is_sparse else _values(x) for x in gradients)
    norms = list(_norms(dict(enumerate(values))).values())
    total: Tensor = torch.linalg.vector_norm(torch.stack([x.to(norms[0].device) for x in norms]))
    return total


def _norms(values: dict[int, Tensor]) -> dict[int, Tensor]:
    long = {key: each for key, each in values.items() if each.numel() > _PIECE and each.is_cpu}
    values |= {key: _norms_of_pieces(each) for key, each in long.items()}
    return dict(zip(values, internals.norms(list(values.values())), strict=True)) if values else {}


def is_zero(gradient: Tensor | None) -> bool:
    return gradient is None or not _values(gradient).any()


def _norms_of_pieces(tensor: Tensor) -> Tensor:
    rows = max(1, _PIECE * len(tensor) // tensor.numel())
    return torch.stack(internals.norms(list(tensor.split(rows))))


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else local_part(gradient)
