"""A model's layers and parameters, and their names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from layerboard.keras_common import modules
from layerboard.keras_common.internals import Internals, is_from_keras
from layerboard.model.flow import DataFlow
from layerboard.model.layers import (
    ROOT,
    Layer,
    Parameter,
    ParameterId,
    activation_named,
    kind_of,
)
from layerboard.session.selection import Selection

_LEARNED_BY_NORMALIZATION = frozenset({"gamma", "beta", "scale", "kernel", "weight", "bias"})
_NUMBERS = ("float", "bfloat", "int", "uint", "bool")
_WRAPPERS = frozenset({"Wrapper", "RNN"})


class Weight(NamedTuple):
    id: ParameterId
    variable: Any
    trainable: bool
    logged: bool

    @property
    def is_quantized(self) -> bool:
        return "int" in dtype_name(self.variable.dtype) and not self.trainable


@dataclass(eq=False)
class Entry:
    """A layer, and where it stands in the model."""

    layer: Any
    name: str
    parent: "Entry | None"
    logged: bool
    has_sublayers: bool
    # It is a sublayer of a leaf, as a cell is of its LSTM.
    inside_leaf: bool
    weights: list[Weight] = field(default_factory=list)

    @cached_property
    def kind(self) -> str:
        return kind_of(self.layer.__class__, self.has_sublayers)

    @cached_property
    def is_leaf(self) -> bool:
        """Whether its output is logged, and not those of its sublayers."""
        of_keras = [base for base in type(self.layer).__mro__ if is_from_keras(base)]
        return not self.has_sublayers or any(
            base.__name__ in _WRAPPERS or kind_of(base, True) != "block" for base in of_keras
        )


class Inventory:
    def __init__(
        self, model: Any, library: Any, selection: Selection, internals: Internals
    ) -> None:
        self._model, self._library = model, library
        self._selection, self._internals = selection, internals
        # By the `id` of the layer, and of the variable.
        self.entries: dict[int, Entry] = {}
        self.weights: dict[int, Weight] = {}
        # Running statistics.
        self.buffers: dict[ParameterId, Any] = {}
        # The names of the layers that have had a tap, an attention or experts.
        self.with_inner_values: set[str] = set()
        self.scan()

    @property
    def layers(self) -> list[Any]:
        return [entry.layer for entry in self.entries.values()]

    def scan(self) -> None:
        """List the layers and weights anew: they appear as a model is built."""
        self.entries, self.weights, self.buffers = {}, {}, {}
        self._names = {ROOT}
        self._trainable = set(map(id, weights_of(self._model, "trainable_weights")))
        # Keras 2 counts the variables of metrics among a model's weights.
        models = modules.layers_under(self._model)
        metrics = (x for each in models if not modules.is_plain_module(each) for x in each.metrics)
        self._not_parameters = {id(each) for one in metrics for each in one.variables}
        self._add(self._model, ROOT, None, ())

    def structure(self) -> list[object]:
        shapes = [tuple(each.variable.shape) for each in self.weights.values()]
        return [*shapes, *((each.kind, activation_of(each)) for each in self.entries.values())]

    def describe(self, flow: DataFlow) -> list[Layer]:
        shown = flow.shapes.keys() | self.with_inner_values
        return [
            Layer(
                name=entry.name,
                type=type(entry.layer).__name__,
                kind=entry.kind,
                activation=activation_of(entry) or _seen_at_the_end_of(entry, flow),
                followed_by=flow.followed_by.get(entry.name),
                output_shape=flow.shapes.get(entry.name),
                parameters=tuple(map(_describe, entry.weights)),
            )
            for entry in self.entries.values()
            if entry.logged
            and (entry.weights or entry.name in shown or (entry.is_leaf and not entry.inside_leaf))
        ]

    def _add(self, layer: Any, name: str, parent: Entry | None, classes: Sequence[type]) -> None:
        sublayers = self._sublayers(layer)
        activation = getattr(layer, "activation", None)
        # `Dense(activation=LeakyReLU())` is still one layer, but a block may have one by that name.
        single = is_from_keras(type(layer)) and all(each is activation for _, each in sublayers)
        self.entries[id(layer)] = entry = Entry(
            layer,
            name,
            parent,
            logged=self._selection.admits(name, classes),
            has_sublayers=bool(sublayers) and not single,
            inside_leaf=parent is not None and (parent.inside_leaf or parent.is_leaf),
        )
        for own, each in sublayers:
            if id(each) not in self.entries:
                path = _unused(f"{name}.{own}" if parent else own, self._names)
                self._add(each, path, entry, (*classes, type(each)))
        self._add_weights(entry)

    def _sublayers(self, layer: Any) -> list[tuple[str, Any]]:
        if modules.is_plain_module(layer):
            return modules.layers_in(layer)
        return [
            (each.name, each)
            for each in self._internals.sublayers(layer)
            if not isinstance(each, self._library.layers.InputLayer | self._library.metrics.Metric)
        ]

    def _add_weights(self, entry: Entry) -> None:
        """The sublayers have been given theirs, so what is left is the layer's own."""
        names: set[str] = set()
        in_torch = self._names_in_torch(entry.layer)
        is_plain = modules.is_plain_module(entry.layer)
        own = modules.variables_in(entry.layer) if is_plain else ()
        attributes = {id(each): name for name, each in own}
        for variable in weights_of(entry.layer, "weights"):
            key = id(variable)
            if key in self.weights or key in self._not_parameters:
                continue
            if is_plain and key not in attributes:  # it refers back to a module around it
                continue
            name = attributes.get(key) or variable.name.rpartition("/")[2].partition(":")[0]
            if in_torch:
                name = in_torch.get(id(variable.value), name)
            if key not in self._trainable and _is_state(entry.layer, variable, name):
                self._not_parameters.add(key)
                if entry.logged and "float" in dtype_name(variable.dtype):
                    self.buffers[entry.name, _unused(name, names)] = variable
                continue
            identity = (entry.name, _unused(name, names))
            self.weights[key] = Weight(identity, variable, key in self._trainable, entry.logged)
            entry.weights.append(self.weights[key])

    def _names_in_torch(self, layer: Any) -> dict[int, str]:
        """Keras only numbers the parameters of a torch module, and does so across the process."""
        wrapper: Any = getattr(self._library.layers, "TorchModuleWrapper", ())
        if not isinstance(layer, wrapper):
            return {}
        return {id(each): name for name, each in layer.module.named_parameters()}


def dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def holds_numbers(tensor: Any) -> bool:
    return dtype_name(tensor.dtype).startswith(_NUMBERS)


def weights_of(layer: Any, which: str) -> list[Any]:
    if modules.is_plain_module(layer):
        found = []
        for each in modules.layers_under(layer):
            if modules.is_plain_module(each):
                own = (variable for _, variable in modules.variables_in(each))
                found += [x for x in own if which == "weights" or x.trainable]
            else:
                found += weights_of(each, which)
        return found
    try:
        # Keras 2 lists a vocabulary, which is no variable, among the weights.
        return [each for each in getattr(layer, which) if hasattr(each, "assign")]
    except ValueError:  # how Keras 2 says that a model is not built yet
        return []


def _is_state(layer: Any, variable: Any, name: str) -> bool:
    """Whether an untrained variable is a counter or running statistic, not a frozen parameter."""
    if "float" not in dtype_name(variable.dtype):
        return name not in ("kernel", "embeddings")  # which are quantized
    return kind_of(layer.__class__) == "normalization" and name not in _LEARNED_BY_NORMALIZATION


def _unused(name: str, taken: set[str]) -> str:
    unique, number = name, 0
    while unique in taken:
        number += 1
        unique = f"{name}_{number}"
    taken.add(unique)
    return unique


def _describe(weight: Weight) -> Parameter:
    variable = weight.variable
    shape = tuple(variable.shape)
    return Parameter(weight.id[1], shape, dtype_name(variable.dtype), weight.trainable)


def _seen_at_the_end_of(entry: Entry, flow: DataFlow) -> str | None:
    """A plain module declares no activation."""
    is_plain = modules.is_plain_module(entry.layer) and not entry.has_sublayers
    return flow.ends_with.get(entry.name) if is_plain else None


def activation_of(entry: Entry) -> str | None:
    """The function that ends a layer."""
    if entry.has_sublayers:
        return None
    function = getattr(entry.layer, "activation", entry.layer)
    name = activation_named(getattr(function, "__name__", type(function).__name__))
    if name == "relu" and getattr(function, "negative_slope", None):
        return "leaky_relu"
    if name == "relu" and getattr(function, "max_value", None) == 6:
        return "relu6"
    return None if entry.inside_leaf else name
