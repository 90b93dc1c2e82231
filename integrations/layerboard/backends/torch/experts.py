"""Finding mixtures of experts, and counting the tokens that each expert is given."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layerboard.backends.torch.internals import children_of, parameters_of, unwrap
from layerboard.backends.torch.inventory import Entry, Inventory
from layerboard.backends.torch.outputs import is_plain, tensors_in

# Functions whose last result is the places that they have chosen along an axis. The later ones
# also serve a balancing loss or a stable softmax, so count only without the earlier.
CHOICES = ("topk", "multinomial", "argmax", "max")
_ROUTER = re.compile(r"rout(er|ing)|gating|(^|_)gate(_?(weights?|linear|layer|net\w*))?$")


@dataclass(eq=False)
class Mixture:
    # The layer whose call holds both the routing and the experts' work.
    layer: Entry
    size: int
    # Whether its names say that it has experts. If not, only a router's choice among them does.
    is_named: bool
    # For a list, each expert's place in it, by the id of its module.
    places: dict[int, int]
    # The layer that holds the parameters of all the experts, if they are stacked.
    stack: Entry | None = None


def find_mixtures(inventory: Inventory) -> dict[Entry, Mixture]:
    found = [each for entry in inventory.entries.values() for each in _mixtures_at(entry)]
    # Of several in one layer, such as one stack for each projection, the first named one stands.
    found.sort(key=lambda each: not each.is_named)
    return {each.layer: each for each in reversed(found) if each.layer.logged}


def _mixtures_at(entry: Entry) -> Iterator[Mixture]:
    module, parent = entry.module(), entry.parent
    if module is None:
        return
    names = [entry.name.rpartition(".")[2], entry.module_type.__name__]
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        members = [unwrap(each) for each in children_of(module).values() if each is not None]
        names += [type(each).__name__ for each in members[:1]]
        places = {id(each): at for at, each in enumerate(members)}
        size, stack = len(members), None
    else:
        own = {name: each for name, each in parameters_of(module).items() if each is not None}
        stacked = {
            name: e for name, e in own.items() if not nn.parameter.is_lazy(e) and e.ndim == 3
        }
        is_list = isinstance(module, nn.ParameterList)
        if not (is_list or stacked) or entry.kind in ("convolution", "attention"):
            return
        names += stacked
        size, stack, places = len(own if is_list else next(iter(stacked.values()))), entry, {}
    layer = entry if stack and (parent is None or _has_router(entry)) else parent
    # A layer such as a `ModuleDict` may hold the list, and is never called.
    while (
        layer and layer.parent and getattr(layer.module_type, "forward", None) is nn.Module.forward
    ):
        layer = layer.parent
    is_named = any("expert" in each.lower() for each in names) and "shared" not in names[0]
    if layer and size > 1 and (is_named or _has_router(layer)):
        yield Mixture(layer, size, is_named, places, stack)


def _has_router(entry: Entry) -> bool:
    module = entry.module()
    return module is not None and any(
        map(_ROUTER.search, map(str.lower, (*children_of(module), *parameters_of(module))))
    )


class Routing:
    """One call of a mixture. What the experts are handed counts for more than what was chosen."""

    def __init__(self, mixture: Mixture) -> None:
        self.mixture = mixture
        self._rows = [0] * mixture.size
        self._has_begun = False
        # An expert's number for each token, or several.
        self._handed: Tensor | None = None
        self._choices: dict[str, Tensor] = {}

    def note_choice(self, function: str, given: Any, result: Any) -> None:
        """The first argument and the result of one of `CHOICES`."""
        places = result[-1] if isinstance(result, tuple) else result
        if (self._has_begun and not self.mixture.is_named) or not _holds_whole_numbers(places):
            return
        is_among_experts = given.is_floating_point() and given.shape[-1:] == (self.mixture.size,)
        if is_among_experts and places.shape[: given.ndim - 1] == given.shape[:-1]:
            self._choices.setdefault(function, places)

    def note_call(self, entry: Entry, module: nn.Module, args: Any, kwargs: Any) -> None:
        mixture = self.mixture
        place, is_stack = mixture.places.get(id(module)), entry is mixture.stack
        if place is None and not (is_stack and entry is not mixture.layer):
            return
        given = list(tensors_in((args, kwargs)))
        tokens = next((each for each in given if each.is_floating_point() and each.ndim), None)
        if tokens is None or tokens.is_nested:
            return
        if place is not None:
            self._has_begun = True
            # The units of an image come second, and each example is then one token.
            self._rows[place] += len(tokens) if tokens.ndim > 3 else tokens.shape[:-1].numel()
            return
        for each in filter(_holds_whole_numbers, given):
            is_mask = each.ndim > 1 and each.shape[-1] == mixture.size
            if each.shape[:1] == tokens.shape[:1] and not is_mask and self._handed is None:
                self._handed = each

    def tokens(self) -> list[int] | Tensor | None:
        found = (self._handed, *map(self._choices.get, CHOICES))
        chosen = next((each for each in found if each is not None), None)
        if chosen is None and not self.mixture.is_named:
            return None
        # With no router, a batch that goes to one expert was sent there by the caller, as by task.
        is_by_task = sum(map(bool, self._rows)) == 1 and not _has_router(self.mixture.layer)
        if chosen is None and is_by_task:
            return None
        # If all experts get as many rows, they work on every token or on padding.
        if len(set(self._rows)) > 1 or (chosen is None and any(self._rows)):
            return self._rows
        if chosen is None:
            return None
        # `bincount` would wait for the device. A number out of range marks a dropped token.
        size, chosen = self.mixture.size, chosen.reshape(-1).long()
        places = chosen.where((chosen >= 0) & (chosen < size), size)
        return chosen.new_zeros(size + 1).scatter_add_(0, places, torch.ones_like(places))[:size]


def _holds_whole_numbers(value: Any) -> bool:
    return type(value) is Tensor and is_plain(value) and value.dtype in (torch.int64, torch.int32)
