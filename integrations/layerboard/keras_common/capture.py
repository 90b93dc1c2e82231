"""Capturing the activations, gradients and data flow of one batch, on one replica."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from layerboard.keras_common import taps
from layerboard.keras_common.inner_values import InnerValues
from layerboard.keras_common.inventory import Entry, holds_numbers
from layerboard.keras_common.optimizers import micro_batches_of, unwrapped
from layerboard.keras_common.output_gradients import OutputGradients
from layerboard.keras_common.outputs import Output, Padded
from layerboard.keras_common.probe import Probe, Receiver, probe_for
from layerboard.keras_common.surroundings import Seen, Surroundings, dense_tensor
from layerboard.keras_common.watched import WatchedModel
from layerboard.model import flow
from layerboard.model.layers import ParameterId
from layerboard.model.tags import MOST_ACTIVATIONS

_UNITS_LAST = frozenset({"dense", "embedding", "recurrent", "attention"})
_UNREACHABLE = (
    "it is computed inside a loop, branch or function that is traced on its own, as by `scan`, "
    "`cond`, `vmap` or `tf.function`"
)
_NOT_NUMBERS = "it holds no tensor of real numbers, by itself or in a list, tuple or dictionary"


class Captured(NamedTuple):
    """Tensors or their readings. A gradient may be None."""

    # With their gradients, and the values from inside the layers. Each has one per replica.
    activations: dict[Output, list[Any]]
    gradients: dict[ParameterId, Any]
    seen: Seen | None = None


@dataclass
class _Frame:
    """A call of a layer that has not returned yet."""

    entry: Entry
    reads: list[Hashable]
    # What a block was given or got from its sublayers. Only its other outputs are logged.
    old: set[Hashable]
    in_training: bool
    # Of a recurrent layer's sequence. Some releases of Keras leave it off the output.
    mask: Any = None


def _unchanged(tensor: Any, unit_axis: int | None = None) -> Any:
    return tensor


class Capture(taps.Listener):
    """Listens to the taps, and fills `captured` with what `keep` makes of each tensor."""

    def __init__(
        self,
        watched: WatchedModel,
        graph: flow.TensorGraph,
        keep: Callable[[Any, int | None], Any] = _unchanged,
        runs_optimizer: bool = True,
        on_update: Callable[[], None] = lambda: None,
    ) -> None:
        self.captured = Captured({}, {})
        # The gradients as the optimizer got them, with any loss scale.
        self.raw_gradients: dict[ParameterId, Any] = {}
        self._watched, self._graph, self._keep = watched, graph, keep
        self.runs_optimizer, self._on_update = runs_optimizer, on_update
        self._layer_guard = watched.notices.guard("capture a layer's output or the loss")
        self._surroundings = Surroundings(watched, graph, self._layer_guard)
        self.probe = probe = probe_for(watched, graph)
        self._output_gradients = OutputGradients(watched, graph, probe)
        self._order = itertools.count()
        self._frames: list[_Frame] = []
        self._visits: list[flow.Visit] = []
        self._inputs: dict[Hashable, str] = {}
        self._outputs_of: Counter[str] = Counter()
        self._in_training: set[str] = set()
        self._looked_for: set[int] = set()
        self._rematerialized: set[int] = set()
        self._channels_first = False
        # Not a method, as a cycle would keep the step's tensors until the next collection.
        is_repeating = partial(_is_repeating, probe, self._rematerialized, self._frames)
        self._inner = InnerValues(watched, graph, probe, keep, is_repeating)

    @contextlib.contextmanager
    def tapping(self) -> Iterator[None]:
        watched = self._watched
        with taps.tapping(self.listeners, watched.library, watched.optimizers.all), self.inside():
            yield
        self.finish()

    @contextlib.contextmanager
    def inside(self, backward: bool = True) -> Iterator[None]:
        """Watch the functions that layers call, and the backward pass."""
        follows = backward and self._watched.wants_output_gradients
        with (
            self._inner.watching(),
            self.probe.following() if follows else contextlib.nullcontext(),
        ):
            yield

    @property
    def listeners(self) -> tuple[taps.Listener, ...]:
        return self, self._surroundings, self._inner

    def finish(self) -> None:
        self._output_gradients.clear()
        self._inner.report()
        self.captured.activations.update(
            (key._replace(order=next(self._order)), each) for key, each in self._inner.found.items()
        )
        self.captured = self.captured._replace(seen=self._surroundings.finish())

    def flow(self) -> flow.DataFlow:
        observed = flow.observed(self._visits, self._inputs, self._graph)
        return replace(observed, in_training=self._in_training)

    def enter_layer(self, layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        with self._layer_guard:
            if frame := self._frame_for(layer, args, kwargs):
                self._frames.append(frame)
                return True
        return False

    def leave_layer(self, outputs: Any) -> None:
        frame = self._frames.pop()
        with self._layer_guard:
            if outputs is not None:
                self._note_call(frame, outputs)

    def before_update(self, optimizer: Any, update: Callable[[], taps.Update]) -> None:
        with self._watched.notices.guard("capture the gradients"):
            self._on_update()
            if self._watched.wants("gradients") or self._watched.wants_output_gradients:
                self._note_gradients(optimizer, *update())

    def _frame_for(
        self, layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> _Frame | None:
        if self._frames and self._frames[-1].entry.layer is layer:
            return None  # an override that calls the base class's method again
        entry = self._entry_of(layer)
        if entry is None:
            return None
        self._watched.called.setdefault(entry.name)
        in_training = kwargs.get("training") is not False and (
            not self._frames or self._frames[-1].in_training
        )
        if in_training:
            self._in_training.add(entry.name)
        if entry.inside_leaf or (self._is_recomputed(entry) and not self.probe.is_repeating):
            return None
        if self._watched.internals.recomputes(layer):
            self._rematerialized.add(id(layer))
        reads = self._nodes((args, kwargs))
        if entry.parent is None:
            self._name_inputs(args[:1])
        frame = _Frame(entry, reads, set(reads), in_training)
        is_in_order = not getattr(layer, "go_backwards", False)
        if args and getattr(layer, "return_sequences", False) and is_in_order:
            frame.mask = kwargs.get("mask")
            if frame.mask is None:
                frame.mask = self._watched.internals.mask_of(args[0])
        return frame

    def _entry_of(self, layer: Any) -> Entry | None:
        inventory = self._watched.inventory
        if id(layer) not in inventory.entries and id(layer) not in self._looked_for:
            self._looked_for.add(id(layer))
            inventory.scan()  # it may have been made just now, by the `build` of its parent
        return inventory.entries.get(id(layer))

    def _is_recomputed(self, entry: Entry) -> bool:
        """The backward pass reruns a block's `call` directly, so its sublayers have no frame."""
        block = None if self._frames else entry.parent
        while block and id(block.layer) not in self._rematerialized:
            block = block.parent
        return block is not None

    def _name_inputs(self, inputs: Any) -> None:
        named = inputs[0] if inputs and isinstance(inputs[0], Mapping) else {flow.INPUT: inputs}
        for name, value in named.items():
            for number, node in enumerate(self._nodes(value)):
                self._inputs.setdefault(node, f"{name}_{number}" if number else str(name))

    def _nodes(self, values: Any) -> list[Hashable]:
        reached = map(self._graph.reach, self._tensors(values))
        return [self._graph.node(each) for each in reached if each is not None]

    def _tensors(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Mapping | list | tuple):
            for each in value.values() if isinstance(value, Mapping) else value:
                yield from self._tensors(each)
        elif self._graph.is_tensor(value):
            yield value

    def _note_call(self, frame: _Frame, outputs: Any) -> None:
        watched = self._watched
        entry = watched.inventory.entries[id(frame.entry.layer)]
        if data_format := getattr(entry.layer, "data_format", None):
            self._channels_first = data_format == "channels_first"
        whole = entry.is_leaf or (entry.parent is not None and entry.kind == "attention")
        tensors, nodes = [], []
        masks: dict[int, Any] = {}
        returned: dict[int, Any] = {}
        for output in self._tensors(outputs):
            if (tensor := self._graph.reach(output)) is None:
                watched.called[entry.name] = _UNREACHABLE
                continue
            node = self._graph.node(tensor)
            if self._frames:
                self._frames[-1].old.add(node)
            if whole or node not in frame.old:
                tensors.append(tensor)
                nodes.append(node)
                returned[id(tensor)] = output
                mask = watched.internals.mask_of(output)
                masks[id(tensor)] = frame.mask if mask is None and not masks else mask
        if tensors and not self.probe.is_repeating:
            reads = frame.reads if entry.is_leaf else nodes
            self._visits.append(flow.Visit(entry.name, reads, nodes, _shape_of(tensors[0])))
        numeric = [each for each in tensors if holds_numbers(each)]
        if whole and entry.weights and not numeric:
            watched.called[entry.name] = watched.called.get(entry.name) or _NOT_NUMBERS
        for tensor in numeric if entry.logged else ():
            receive = None
            if self._outputs_of[entry.name] < MOST_ACTIVATIONS and not self.probe.is_repeating:
                receive = self._note_output(entry, tensor, masks[id(tensor)])
            if watched.wants_output_gradients:
                self.probe.follow(entry.name, returned[id(tensor)], receive)

    def _note_output(self, entry: Entry, tensor: Any, mask: Any) -> Receiver | None:
        """Returns what takes its gradient, if that is wanted."""
        rank = len(_shape_of(tensor) or ())
        first = self._channels_first and entry.kind not in _UNITS_LAST
        axis = None if rank < 2 else 1 if first else rank - 1
        output = Output(next(self._order), entry.name, self._outputs_of[entry.name], unit_axis=axis)
        self._outputs_of[entry.name] += 1
        mask = dense_tensor(self._graph, mask) if axis == rank - 1 else None
        if self._watched.wants("activations"):
            whole = tensor if mask is None else Padded(tensor, mask)
            self.captured.activations[output] = [self._keep(whole, axis)]
        if self._watched.wants_output_gradients:
            return self._output_gradients.receiver(entry, output, mask)
        return None

    def _note_gradients(self, optimizer: Any, gradients: Any, variables: Any, state: Any) -> None:
        watched = self._watched
        if variables is None:
            variables = watched.internals.variables_of(unwrapped(optimizer))
        if any(id(each) not in watched.inventory.weights for each in variables):
            watched.inventory.scan()
        if variables and not (watched.is_keras_2 or optimizer.built):
            # It would do this itself, but too late for us to read its scale and accumulators.
            with watched.library.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
        with contextlib.ExitStack() as stack:
            if state is not None:
                mapping = list(zip(optimizer.variables, state, strict=True))
                stack.enter_context(watched.library.StatelessScope(mapping))
            if watched.wants_output_gradients:
                for key, gradient in self._output_gradients.take(optimizer, variables):
                    self.captured.activations[key] = [self._keep(gradient, None)]
            wanted = gradients if watched.wants("gradients") else ()
            for gradient, variable in zip(wanted, variables, strict=False):
                weight = watched.inventory.weights.get(id(variable))
                if weight is None or weight.id in self.captured.gradients:
                    continue
                if gradient is None:
                    self.captured.gradients[weight.id] = None
                elif (reached := self._graph.reach(gradient)) is not None:
                    applied = self._as_applied(optimizer, reached, variable)
                    if applied is not None:
                        self.raw_gradients[weight.id] = reached
                        self.captured.gradients[weight.id] = self._keep(applied, None)

    def _as_applied(self, optimizer: Any, gradient: Any, variable: Any) -> Any:
        """A gradient without the loss scale, and averaged with those accumulated before it."""
        if self._watched.optimizers.gets_scaled_gradients(optimizer):
            gradient = self._graph.divide(gradient, optimizer.scale_loss(1.0))
        if (micro_batches := micro_batches_of(optimizer)) == 1:
            return gradient
        earlier = self._watched.internals.accumulator(unwrapped(optimizer), variable)
        if earlier is None:
            return None
        total = self._watched.library.ops.add(gradient, earlier.value)
        return self._graph.reach(self._graph.divide(total, micro_batches))


def _is_repeating(probe: Probe, rematerialized: set[int], frames: list[_Frame]) -> bool:
    """Whether the code that is running may be a backward pass's rerun of a `call`."""
    return probe.is_repeating or bool(rematerialized and not frames)


def _shape_of(tensor: Any) -> tuple[int | None, ...] | None:
    """With the size of the batch left open, as Keras shows it."""
    if getattr(tensor.shape, "rank", 0) is None:
        return None
    sizes = tuple(tensor.shape)
    return (None, *sizes[1:]) if sizes else ()
