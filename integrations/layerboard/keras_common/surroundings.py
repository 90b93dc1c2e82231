"""Capturing what lies around the layers in one batch: its losses, modes and optimizers."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from layerboard.keras_common import internals, taps
from layerboard.keras_common.inventory import Entry, activation_of, holds_numbers
from layerboard.keras_common.loss_functions import LossFunction, loss_function
from layerboard.keras_common.modes import Modes
from layerboard.keras_common.optimizers import unwrapped
from layerboard.keras_common.watched import StepFacts, WatchedModel
from layerboard.model.flow import TensorGraph
from layerboard.model.layers import activation_named
from layerboard.notices import Guard

_PASSING = ("dropout", "reshape")


class Seen(NamedTuple):
    """Tensors, under keys that say all else about them, so that a compiled step can return it."""

    # The targets and the predictions; then the value, a mask and sample weights, or None.
    losses: dict[LossFunction, tuple[Any, ...]]
    # By layer: the output of a softmax over the first axis.
    softmaxes: dict[str, Any]


class Surroundings(taps.Listener):
    """Listens to the taps, beside a `Capture`."""

    def __init__(self, watched: WatchedModel, graph: TensorGraph, guard: Guard) -> None:
        self._watched, self._graph, self._guard = watched, graph, guard
        self._reach = partial(dense_tensor, graph)
        self._seen = Seen({}, {})
        self._modes = Modes(watched.is_keras_2)
        self._calls: list[tuple[Entry | None, Any]] = []
        # For a layer's output: the layer that computed it, and the function that ends it.
        self._origins: dict[Hashable, tuple[str, str | None]] = {}
        self._updated: dict[int, Sequence[Any]] = {}
        self._losses_before_update: int | None = None
        self._has_met_layer, self._first_size = False, 0

    def finish(self) -> Seen:
        watched = self._watched
        with self._guard:
            updated = {id(each) for variables in self._updated.values() for each in variables}
            watched.step_facts = StepFacts(
                list(self._modes.in_training),
                self._modes.in_evaluation(updated),
                self._modes.only_consulted(updated),
                self._updated,
                self._first_size,
            )
        # A loss that comes after the last update serves as a metric.
        losses = list(self._seen.losses.items())[: self._losses_before_update]
        return self._seen._replace(losses=dict(losses))

    def enter_layer(self, layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        entry = self._watched.inventory.entries.get(id(layer))
        self._calls.append((entry, args[0] if args else None))
        with self._guard:
            self._modes.enter(layer, entry, args, kwargs)
        return True

    def leave_layer(self, outputs: Any) -> None:
        entry, given = self._calls.pop()
        with self._guard:
            self._modes.leave()
            if entry and entry.is_leaf and (tensor := self._reach(outputs)) is not None:
                self._note_output(entry, self._reach(given), tensor)

    def after_loss(
        self, loss: Any, arguments: Callable[[], taps.LossArguments], value: Any
    ) -> None:
        if not self._watched.wants("data"):
            return
        with self._guard:
            given = arguments()
            targets, predictions = self._reach(given.y_true), self._reach(given.y_pred)
            if targets is None or predictions is None:
                return
            function = loss_function(self._watched, loss, given.y_pred, len(self._seen.losses))
            layer, activation = self._origins.get(self._graph.node(predictions), ("", None))
            self._seen.losses[function._replace(layer=layer, activation=activation)] = (
                targets,
                predictions,
                None if function.function else self._reach(value),
                self._reach(self._watched.internals.mask_of(given.y_pred)),
                self._reach(given.sample_weight),
            )

    def before_update(self, optimizer: Any, update: Callable[[], taps.Update]) -> None:
        self._losses_before_update = len(self._seen.losses)
        with self._guard:
            variables = update().variables
            if variables is None:
                variables = self._watched.internals.variables_of(unwrapped(optimizer))
            self._updated[id(optimizer)] = [*self._updated.get(id(optimizer), ()), *variables]

    def _note_output(self, entry: Entry, given: Any, tensor: Any) -> None:
        activation = _last_function(entry)
        if entry.kind in _PASSING or (entry.kind == "activation" and activation == "linear"):
            origin = None if given is None else self._origins.get(self._graph.node(given))
        else:
            origin = None if entry.inside_leaf else (entry.name, activation)
            if not (self._has_met_layer or entry.inside_leaf):
                self._has_met_layer = True
                if given is not None and entry.kind in ("dense", "convolution", "recurrent"):
                    self._first_size = size_of_example(given)
        if origin:
            self._origins[self._graph.node(tensor)] = origin
        is_softmax = activation == "softmax" and entry.kind == "activation" and _rank(tensor)
        if is_softmax and getattr(entry.layer, "axis", -1) in (0, -_rank(tensor)):
            self._seen.softmaxes[entry.name] = tensor


def dense_tensor(graph: TensorGraph, value: Any) -> Any:
    """None unless it is one dense tensor of numbers that the step can return."""
    is_dense = not (hasattr(value, "row_splits") or hasattr(value, "dense_shape"))
    if graph.is_tensor(value) and is_dense and holds_numbers(value):
        return graph.reach(value)
    return None


def size_of_example(tensor: Any) -> int:
    """0 if it is not known."""
    size = 1 if _rank(tensor) else 0
    for each in tuple(tensor.shape)[1:] if size else ():
        size *= each or 0
    return size


def _rank(tensor: Any) -> int:
    return 0 if getattr(tensor.shape, "rank", 0) is None else len(tensor.shape)


def _last_function(entry: Entry) -> str | None:
    """Of Keras's own layers only: another may do anything after its `activation`."""
    layer = entry.layer
    if type(layer).__name__ == "TimeDistributed":
        layer = layer.layer
    if not internals.is_from_keras(getattr(type(layer), "call", None)):
        return None
    name = getattr(getattr(layer, "activation", None), "__name__", "")
    if name == "linear" or (entry.kind == "normalization" and entry.weights):
        return "linear"
    if getattr(layer, "max_value", None) not in (None, 6):
        return None
    return activation_of(entry) or activation_named(name)
