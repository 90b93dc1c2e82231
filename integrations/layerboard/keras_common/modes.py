"""Which layers ran in training mode, by the `training` that Keras hands down to them."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from layerboard.keras_common.internals import inherited_training, is_from_keras
from layerboard.keras_common.inventory import Entry, weights_of

_ON_PURPOSE = "on purpose"


class _Call(NamedTuple):
    layer: Any
    # True, False, None, a tensor, or `_ON_PURPOSE` for a False that the user has asked for.
    training: Any


class Modes:
    def __init__(self, is_keras_2: bool) -> None:
        self._is_keras_2 = is_keras_2
        self._calls: list[_Call] = []
        self.in_training: dict[str, None] = {}
        # The layers that the step calls itself, by their `id`, and those given `training=True`.
        self._networks: dict[int, Any] = {}
        self._told_networks: set[int] = set()
        # Each with the `id` of its network.
        self._in_evaluation: dict[str, int] = {}
        # One call with a mode outweighs those without, by which Keras builds a model.
        self._told: set[str] = set()

    def enter(
        self, layer: Any, entry: Entry | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        outer = self._calls[-1] if self._calls else _Call(None, None)
        self._calls.append(outer)  # `leave` follows even if the rest raises
        given, default = _training_of(layer, args, kwargs)
        if given is None:
            given = outer.training if self._is_keras_2 else inherited_training()
        if given is False and outer.training is not False:
            given = _ON_PURPOSE
        training = default if given is None else given
        self._calls[-1] = _Call(layer, training)
        if outer.layer is None:
            self._networks[id(layer)] = layer
            if training is True:
                self._told_networks.add(id(layer))
        if entry and _has_modes(entry):
            if training is True:
                self.in_training[entry.name] = None
            if training is None or training is False:
                self._in_evaluation[entry.name] = id(self._calls[0].layer)
            else:
                self._told.add(entry.name)

    def leave(self) -> None:
        self._calls.pop()

    def in_evaluation(self, updated: set[int]) -> list[str]:
        """Leaves out networks with none of the `updated` variables, such as a teacher."""
        learning = {key for key, each in self._networks.items() if updated & _variables_of(each)}
        return [
            name
            for name, network in self._in_evaluation.items()
            if name not in self._told and network in learning
        ]

    def only_consulted(self, updated: set[int]) -> set[int]:
        """The variables of the networks that are neither updated nor told that they train."""
        others = (x for key, x in self._networks.items() if key not in self._told_networks)
        return {key for ids in map(_variables_of, others) if not updated & ids for key in ids}


def _variables_of(network: Any) -> set[int]:
    return set(map(id, weights_of(network, "weights")))


def _training_of(layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """The argument as it is given, and its default."""
    if (given := kwargs.get("training")) is not None:
        return given, None
    parameters = inspect.signature(getattr(layer, "call", layer)).parameters
    for position, each in enumerate(parameters.values()):
        if each.name == "training":
            is_given = position < len(args) and each.kind is each.POSITIONAL_OR_KEYWORD
            default = None if each.default is each.empty else each.default
            return args[position] if is_given else None, default
    return None, None


def _has_modes(entry: Entry) -> bool:
    """A subclass with a `call` of its own, as for Monte Carlo dropout, may ignore `training`."""
    layer = entry.layer
    if not is_from_keras(getattr(type(layer), "call", None)):
        return False
    if entry.kind == "dropout":
        acts = isinstance(rate := getattr(layer, "rate", 0), float) and rate > 0
    else:
        acts = hasattr(layer, "moving_mean") or "BatchNorm" in type(layer).__name__
        acts = acts and layer.trainable
    return bool(acts and not entry.inside_leaf)
