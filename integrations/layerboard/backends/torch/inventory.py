"""A model's layers and parameters, by name. Nothing is stored on the model, or keeps it alive."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from layerboard.backends.torch import internals
from layerboard.backends.torch.internals import children_of, parameters_of
from layerboard.backends.torch.meter import DTYPE_NAMES
from layerboard.model.layers import (
    ROOT,
    Layer,
    Parameter,
    ParameterId,
    Shape,
    activation_named,
    kind_of,
)
from layerboard.session.selection import Selection

_CODES = frozenset({torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32})
_PARAMETRIZATIONS = "parametrizations"
_CHANNELS_LAST_KINDS = ("dense", "embedding", "normalization", "attention", "recurrent")


@dataclass(eq=False, slots=True)
class Entry:
    """One module. A `whole` one has every output logged; a block, only those that are new."""

    module: "weakref.ref[nn.Module]"
    module_type: type
    name: str
    # Its own class and those of the blocks around it, which `include` and `exclude` may name.
    classes: tuple[type, ...]
    parent: "Entry | None"
    kind: str
    logged: bool
    whole: bool
    # None for a layer that keeps its input's layout.
    unit_axis: int | None
    compiled: bool = False
    was_called: bool = False
    output_shape: Shape | None = None
    followed_by: str | None = None

    @property
    def is_layer(self) -> bool:
        """Unlike a block, or a container such as a `ParameterDict`, which cannot be called."""
        return self.whole and getattr(self.module_type, "forward", None) is not nn.Module.forward


class Placement(Enum):
    """Where a parameter's values are, which decides how it is measured."""

    EXCLUDED = auto()
    WHOLE = auto()
    # A `DTensor`, by all ranks together.
    DISTRIBUTED = auto()
    UNKNOWN_PIECE = auto()
    # In codes, which only the library that made them can read.
    QUANTIZED = auto()


class Weight(NamedTuple):
    name: ParameterId
    tensor: nn.Parameter
    placement: Placement


class Inventory:
    """The layers of one model, under the name `ROOT`, or of several networks, each under its own.

    Modules of the `omitted` classes are passed over, as if they were plain functions.
    """

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        selection: Selection,
        omitted: tuple[type, ...] = (),
    ) -> None:
        self.entries: dict[int, Entry] = {}
        # Held strongly, so that the final weights can be written when the model dies.
        self.weights: list[Weight] = []
        self.has_scripted_blocks = False
        # The names of the layers that have logged attention, experts or a tap.
        self.with_inner_values: set[str] = set()
        self._selection, self._omitted = selection, omitted
        self._structure: list[object] = []
        self._networks: dict[str, weakref.ref[nn.Module]] = {}
        self.set_networks(networks)

    def networks(self) -> dict[str, nn.Module]:
        """Those that have not been freed."""
        found = {name: each() for name, each in self._networks.items()}
        return {name: each for name, each in found.items() if each is not None}

    def set_networks(self, networks: Mapping[str, nn.Module]) -> None:
        self._networks = {name: weakref.ref(each) for name, each in networks.items()}
        self._structure = []
        self.find_layers()
        self.find_weights()

    def outermost_alive(self) -> dict[str, nn.Module]:
        """The networks, or in place of a container that was freed, what is left of its contents."""
        return {
            entry.name: module
            for entry in self.entries.values()
            if (module := entry.module()) is not None
            and (entry.parent is None or entry.parent.module() is None)
        }

    def find_layers(self) -> None:
        """Look again, since layers may be added, replaced or compiled at any time."""
        networks = self.networks()
        if len(networks) < len(self._networks):
            return
        if not self._structure or self._structure != self._current_structure():
            known, self.entries = self.entries, {}
            for name, module in networks.items():
                self._visit(module, name, None, known)
            self._structure = self._current_structure()

    def find_weights(self) -> None:
        """Look again, since sharding and lazy layers replace parameters. A tied one counts once."""
        if len(self.networks()) < len(self._networks):
            return
        found: dict[int, Weight] = {}
        for entry in self.entries.values():
            module = entry.module()
            if module is None or not (parameters_of(module) or children_of(module)):
                continue
            for name, tensor in _own_parameters(module):
                first = found.get(id(tensor))
                if first is None or (entry.logged and first.placement is Placement.EXCLUDED):
                    found[id(tensor)] = Weight(
                        (entry.name, name), tensor, _placement_of(entry, module, tensor)
                    )
        self.weights = list(found.values())

    def is_lazy(self) -> bool:
        modules = (entry.module() for entry in self.entries.values())
        return any(
            isinstance(each, nn.modules.lazy.LazyModuleMixin) and each.has_uninitialized_params()
            for each in modules
        )

    def layers(self, trainable: set[int]) -> list[Layer]:
        """The logged layers that have something to show."""
        owned: dict[str, list[Parameter]] = {name: [] for name in self.with_inner_values}
        for (layer, name), tensor, _ in self.weights:
            dtype = DTYPE_NAMES[tensor.dtype]
            parameter = Parameter(name, tuple(tensor.shape), dtype, id(tensor) in trainable)
            owned.setdefault(layer, []).append(parameter)
        return [
            Layer(
                name=entry.name,
                type=entry.module_type.__name__,
                kind=entry.kind,
                activation=activation_of(entry),
                followed_by=entry.followed_by,
                output_shape=entry.output_shape,
                parameters=tuple(owned.get(entry.name, ())),
            )
            for entry in self.entries.values()
            if entry.logged
            and (entry.is_layer or entry.name in owned or entry.output_shape is not None)
        ]

    def _current_structure(self) -> list[object]:
        """Enough to notice a change, at a fraction of the cost of a visit."""
        structure: list[object] = []
        for entry in self.entries.values():
            module = entry.module()
            structure.append(type(module))
            if module is not None:
                structure.append(len(vars(module)))  # compiling in place adds an attribute
                if children := children_of(module):
                    structure.extend(map(id, children.values()))
        return structure

    def _visit(
        self, module: nn.Module, name: str, parent: Entry | None, known: dict[int, Entry]
    ) -> None:
        if id(module) in self.entries or isinstance(module, self._omitted):
            return
        children = [
            (key, internals.unwrap(child))
            for key, child in children_of(module).items()
            if child is not None and key != _PARAMETRIZATIONS
        ]
        entry = self._entry(module, name, parent, bool(children))
        if (old := known.get(id(module))) and old.module() is module:
            entry.output_shape, entry.followed_by = old.output_shape, old.followed_by
            entry.was_called = old.was_called
        self.entries[id(module)] = entry
        self.has_scripted_blocks |= bool(children) and internals.is_scripted(module)
        for key, child in children:
            self._visit(child, key if name == ROOT else f"{name}.{key}", entry, known)

    def _entry(
        self, module: nn.Module, name: str, parent: Entry | None, has_children: bool
    ) -> Entry:
        module_type: type = type(module)
        kind = kind_of(module_type, has_children)
        if kind == "convolution" and not hasattr(module, "kernel_size"):
            kind = "dense"  # GPT-2's Conv1D
        if has_children and name == ROOT and not isinstance(module, nn.MultiheadAttention):
            kind = "block"  # whatever a name such as CharLSTM suggests
        classes = parent.classes if parent else ()
        if name != ROOT or not has_children:
            classes = (*classes, module_type)
        return Entry(
            module=weakref.ref(module),
            module_type=module_type,
            name=name,
            classes=classes,
            parent=parent,
            kind=kind,
            logged=self._selection.admits(name, classes),
            whole=kind != "block",
            unit_axis=_unit_axis(module, kind),
            compiled=internals.is_compiled(module),
        )


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for name, tensor in parameters_of(module).items():
        if tensor is not None and (
            type(tensor) is nn.Parameter or not nn.parameter.is_lazy(tensor)
        ):
            yield name, tensor
    # The stored originals: reading a parametrized `.weight` would advance spectral norm's state.
    if _PARAMETRIZATIONS in children_of(module):
        for name, tensor in module.get_submodule(_PARAMETRIZATIONS).named_parameters():
            yield name.replace(".", "_"), tensor


def _placement_of(owner: Entry, module: nn.Module, tensor: nn.Parameter) -> Placement:
    if not owner.logged:
        return Placement.EXCLUDED
    if _is_quantized(module, tensor):
        return Placement.QUANTIZED
    if type(tensor) is not nn.Parameter and hasattr(tensor, "placements"):
        return Placement.DISTRIBUTED
    return Placement.UNKNOWN_PIECE if internals.is_flat_shard(tensor) else Placement.WHOLE


def _is_quantized(module: nn.Module, tensor: Tensor) -> bool:
    if type(tensor) is not nn.Parameter:
        # bitsandbytes may pack its codes into floats. torchao and quanto wrap theirs.
        if getattr(tensor, "quant_state", None) is not None:
            return True
        parts = internals.parts_of(tensor)
        if any(each.element_size() == 1 or _is_quantized(module, each) for each in parts):
            return True
    if tensor.is_floating_point() and tensor.element_size() == 1:
        # Without a scale beside it, a float8 is the weight itself.
        beside = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        return any("scale" in name for name, _ in beside)
    return tensor.is_quantized or (tensor.dtype in _CODES and tensor.ndim > 1)


def _unit_axis(module: nn.Module, kind: str) -> int | None:
    # torch's convolutions, and its batch and instance norms, share no public base class.
    if isinstance(size := vars(module).get("kernel_size"), tuple) and "transposed" in vars(module):
        return -1 - len(size)
    if isinstance(module, nn.GroupNorm) or "track_running_stats" in vars(module):
        return 1
    return -1 if kind in _CHANNELS_LAST_KINDS else None


def activation_of(entry: Entry) -> str | None:
    if entry.kind != "activation":
        return None
    names = (activation_named(base.__name__) for base in entry.module_type.__mro__)
    return next(filter(None, names), None)
