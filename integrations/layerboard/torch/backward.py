"""The end of each backward pass: the last moment at which gradients are sure to be unclipped."""

from collections.abc import Callable
from typing import Any

import torch
from layerboard.notices import Notices
from layerboard.torch import internals
from layerboard.torch.inventory import Inventory, Weight
from layerboard.torch.shards import is_partial, local_part
from torch import Tensor


class BackwardWatch:
    def __init__(self, inventory: Inventory, notices: Notices, wants_norms: bool) -> None:
        self.finished = 0
        # Each gradient's norm after the latest backward pass, by the id of its parameter.
        self.norms: dict[int, Tensor] = {}
        self.on_end: Callable[[], None] | None = None
        self._inventory = inventory
        self._guard = notices.guard("read the gradients before clipping")
        self._wants_norms = wants_norms
        self._armed = self._awaited = False
        self._hooks: list[Any] = []
        # A parameter that had a gradient when the last backward pass ended, and its version.
        self._witness: tuple[Tensor, int] | None = None

    def arm(self) -> None:
        self.forget()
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
        self._armed, self._hooks = False, []
        self.forget()

    @torch.compiler.disable
    def _on_gradient(self, parameter: Tensor) -> None:
        self.await_end()

    def await_end(self) -> None:
        if self._armed and not self._awaited:
            self._awaited = True
            internals.after_backward(self._end)

    def forget(self) -> None:
        """An update has used up the passes so far."""
        self.norms, self._witness, self._awaited = {}, None, False

    def gradients_were_reset(self) -> bool:
        """Whether the last backward pass's gradients were dropped, rather than added to."""
        if self._witness is None:
            return False
        (parameter, version), self._witness = self._witness, None
        gradient = parameter.grad
        return gradient is None or (gradient._version != version and not _values(gradient).any())

    @torch.compiler.disable
    def _end(self) -> None:
        self._awaited = False
        self.finished += 1
        with self._guard:
            self._inventory.find_weights()
            weights = [each for each in self._inventory.weights if each.tensor.grad is not None]
            for _, tensor, _ in weights[-1:]:
                self._witness = tensor, tensor.grad._version  # type: ignore[union-attr]
            if self._wants_norms:
                self.norms = gradient_norms(weights)
            if self.on_end:
                self.on_end()


@torch.no_grad()
def gradient_norms(weights: list[Weight]) -> dict[int, Tensor]:
    """The norm of this rank's part of each gradient, by the id of its parameter."""
    gradients = {id(each.tensor): each.tensor.grad for each in weights}
    values = {key: _values(each) for key, each in gradients.items() if each is not None}
    if not values or any(is_partial(each) for each in gradients.values()):
        return {}
    return dict(zip(values, internals.norms(list(values.values())), strict=True))


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else local_part(gradient)
