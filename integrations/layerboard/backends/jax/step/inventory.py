"""A model's layers and parameters, named by their paths in its tree."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from layerboard.backends.jax.step.trees import Path, Shapes, shapes_of
from layerboard.model.flow import DataFlow
from layerboard.model.layers import ROOT, Layer, Parameter, ParameterId, activation_named, kind_of
from layerboard.model.setup import Group
from layerboard.session.selection import Selection

_KINDS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "ConvLocal"), "convolution"),
    **dict.fromkeys(("DenseGeneral", "LinearGeneral", "Einsum"), "dense"),
    "Embed": "embedding",
}
# Flax's names for what the other frameworks log as a layer's weights.
_NAMES = {"scale": "gamma", "embedding": "embeddings"}


def kind_of_module(module_class: type, is_block: bool) -> str:
    names = (each.__name__ for each in module_class.__mro__ if each.__module__.startswith("flax."))
    return next(filter(None, map(_KINDS.get, names)), None) or kind_of(module_class, is_block)


def name_of(layer: Path) -> str:
    return ".".join(layer) or ROOT


def id_of(path: Path, shapes: Shapes) -> ParameterId:
    layer, name = path[:-1], path[-1] if path else "kernel"
    if name in ("0", "1"):  # it may be a layer that is written as `(w, b)`
        first, second, third = (len(shapes.get((*layer, each), ())) for each in "012")
        if first > second == 1 and not third:
            name = ("kernel", "bias")[int(name)]
    return name_of(layer), _NAMES.get(name, name)


@dataclass
class Inventory:
    """Without a replay, it knows the layers by their weights alone."""

    selection: Selection
    # Of the modules that were called: the class, and whether it called others.
    modules: dict[Path, tuple[type, bool]] = field(default_factory=dict)
    flow: DataFlow = field(default_factory=DataFlow)
    frozen: set[Path] = field(default_factory=set)
    # For each call of an optimizer, the weights that it is for.
    groups: list[tuple[Group, list[Path]]] = field(default_factory=list)
    # By name, whether each layer that has modes is in train mode.
    modes: dict[str, bool] = field(default_factory=dict)
    # The layers that have a tap or an attention.
    with_inner_values: set[Path] = field(default_factory=set)
    _admitted: dict[Path, bool] = field(default_factory=dict)

    def admits(self, layer: Path) -> bool:
        if layer not in self._admitted:
            around = (self.modules.get(layer[:depth]) for depth in range(1, len(layer) + 1))
            classes = [each[0] for each in around if each]
            self._admitted[layer] = self.selection.admits(name_of(layer), classes)
        return self._admitted[layer]

    def logged(self, tensors: Mapping[Path, Any]) -> dict[Path, ParameterId]:
        shapes = shapes_of(tensors)
        return {path: id_of(path, shapes) for path in tensors if self.admits(path[:-1])}

    def describe(self, weights: Mapping[Path, Any]) -> list[Layer]:
        parameters: dict[Path, list[Parameter]] = defaultdict(list)
        for path, (_, name) in self.logged(weights).items():
            shape, dtype = weights[path].shape, weights[path].dtype.name
            parameters[path[:-1]].append(Parameter(name, shape, dtype, path not in self.frozen))
        called = [x for x in self.modules if name_of(x) in self.flow.shapes and self.admits(x)]
        listed = dict.fromkeys([*called, *parameters, *sorted(self.with_inner_values)])
        return [self._layer(x, parameters[x]) for x in listed]

    def _layer(self, path: Path, parameters: list[Parameter]) -> Layer:
        name = name_of(path)
        if path not in self.modules:
            return Layer(name, "Parameters", parameters=tuple(parameters))
        module_class, is_block = self.modules[path]
        own = self.flow.ends_with.get(name) if parameters else None
        return Layer(
            name,
            module_class.__name__,
            kind_of_module(module_class, is_block),
            activation=None if is_block else activation_named(module_class.__name__) or own,
            followed_by=self.flow.followed_by.get(name),
            output_shape=self.flow.shapes.get(name),
            parameters=tuple(parameters),
        )
