"""Measuring the outputs of the layers in one outermost call of the model's modules."""

import contextlib
import weakref
from collections import deque
from typing import Any

from torch import Tensor, nn

from layerboard.backends.torch import internals
from layerboard.backends.torch.autograd_graph import Edge
from layerboard.backends.torch.batch_mixing import SequenceCall, sequence_call
from layerboard.backends.torch.dataflow import FlowTracer
from layerboard.backends.torch.inner_values import InnerValues
from layerboard.backends.torch.inventory import Entry
from layerboard.backends.torch.meter import Meter
from layerboard.backends.torch.modes import FUSED_IN_INFERENCE, KINDS_WITH_MODES, has_modes
from layerboard.backends.torch.output_gradients import Gradients, OutputGradients
from layerboard.backends.torch.outputs import tensors_in
from layerboard.backends.torch.shards import local_activation
from layerboard.backends.torch.taps import AroundCall, passing_on
from layerboard.model.tags import MOST_ACTIVATIONS
from layerboard.notices import Notices
from layerboard.stats.reading import Reading


class Forward:
    """Each output is measured at once, before an in-place operation can overwrite it."""

    def __init__(
        self,
        meter: Meter | None,
        notices: Notices,
        flow: FlowTracer | None,
        is_root: bool,
        inner: InnerValues | None,
        output_gradients: OutputGradients | None,
    ) -> None:
        self.readings: dict[str, list[Reading]] = {}
        self.gradients: dict[str, list[Gradients]] = {}
        self.flow, self.inner, self._output_gradients = flow, inner, output_gradients
        self.is_root = is_root
        # Whether the model was in training mode, with something to train.
        self.training = True
        # How many outermost calls had begun, and how many backward passes had ended, before it.
        self.order = self.batch = 0
        # The numbers of the backward passes that have reached it.
        self.reached_by: set[int] = set()
        self.replaying = False
        # Until the call ends: its latest outputs, each with its place in autograd's graph, its
        # layer and its version. The loss is traced to them, and the call may return none of them.
        self.latest_outputs: deque[tuple[Edge, Entry, Tensor, int]] = deque(maxlen=8)
        self.inputs: list[Tensor] = []
        self.model_in_train_mode = True
        # Whether each layer for which it matters was in train mode.
        self.modes: dict[str, bool] = {}
        self.sequences: list[SequenceCall] = []
        # The number of its first node in the graph, and the parameters from outside the model.
        self.first_node = 0
        self.foreign: list[Tensor] = []
        self._meter = meter
        self._notices = notices
        # Tensors that a block cannot call new, by the id of their base, with its version then.
        self._seen: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        # Of the latest output: its number of axes, its unit axis, and that axis's length.
        self._layout = (0, 0, 0)

    def around(self, entry: Entry, module: nn.Module, args: Any, kwargs: Any) -> AroundCall:
        """Measure the output of one call of a layer."""
        entry.was_called, inner = True, self.inner
        is_paused = inner is not None and inner.pause()
        try:
            if not entry.whole:
                self.see(args)
            elif entry.kind in KINDS_WITH_MODES:
                self._note_mode(entry, module, args)
            call = (
                inner.around(entry, module, args, kwargs, self.replaying) if inner else passing_on()
            )
            if self.flow is not None:
                return (yield from self._traced(self.flow, entry, module, (args, kwargs), call))
            output = yield from call
            self._try_to_record(entry, output)
            return output
        finally:
            if inner and is_paused:
                inner.resume()

    def see(self, value: object) -> None:
        """A block that only hands these tensors on has no output of its own."""
        for tensor in tensors_in(value):
            self._is_new(tensor)

    def _note_mode(self, entry: Entry, module: nn.Module, args: Any) -> None:
        with self._notices.guard("read a layer's mode"):
            if has_modes(entry, module):
                self.modes[entry.name] = module.training
            if call := sequence_call(entry.name, module, args):
                self.sequences.append(call)

    def _traced(
        self, flow: FlowTracer, entry: Entry, module: nn.Module, inputs: Any, call: AroundCall
    ) -> AroundCall:
        sources, has_children = flow.sources_of(inputs), bool(internals.children_of(module))
        fused = isinstance(module, FUSED_IN_INFERENCE) and not module.training
        with flow.paused() if fused or not has_children else contextlib.nullcontext():
            output = yield from call
        with flow.paused(), self._notices.guard("trace the model's data flow"):
            recorded = self._try_to_record(entry, output)
            if entry.whole:
                inner = flow.sources_of(output) if has_children else frozenset()
                flow.add_call(entry, inner or sources, list(tensors_in(output)))
            elif recorded:
                flow.add_call(entry, flow.sources_of(recorded) or sources, recorded)
        return output

    def _try_to_record(self, entry: Entry, output: object) -> list[Tensor]:
        try:
            if internals.in_transform():
                return []
            if not internals.dispatch_modes():
                return self._record(entry, output)
            # Selective checkpointing would take our operations for the model's, and misplace both.
            with internals.without_dispatch_modes():
                return self._record(entry, output)
        except Exception as error:
            remedy = f"It was the output of {entry.name!r}, which exclude= can leave out."
            self._notices.fail("measure an activation", error, remedy)
            return []

    def _record(self, entry: Entry, output: object) -> list[Tensor]:
        recorded = []
        for tensor in (output,) if type(output) is Tensor else tensors_in(output):
            if tensor.is_floating_point() and (self._is_new(tensor) or entry.whole):
                recorded.append(tensor)
                if (node := tensor.grad_fn) is not None:
                    version = internals.version_of(tensor)
                    self.latest_outputs.append(((node, tensor.output_nr), entry, tensor, version))
                if entry.output_shape is None and not tensor.is_nested:
                    entry.output_shape = (None, *tensor.shape[1:])[: tensor.ndim]
                self._measure(entry, tensor)
        if self._output_gradients and entry.logged:
            self._follow(self._output_gradients, entry, output, recorded)
        return recorded

    def _measure(self, entry: Entry, tensor: Tensor) -> None:
        axis = None if tensor.is_nested else self._unit_axis(entry, tensor.shape)
        if self._meter is None or not entry.logged:
            return
        readings = self.readings.setdefault(entry.name, [])
        if len(readings) < MOST_ACTIVATIONS:
            local = tensor if type(tensor) is Tensor else local_activation(tensor)
            readings.append(reading := self._meter.measure(local, axis))
            reading.replayed = self.replaying

    def _follow(
        self, gradients: OutputGradients, entry: Entry, output: object, tensors: list[Tensor]
    ) -> None:
        followed = self.gradients.setdefault(entry.name, [])
        tensors = tensors[: MOST_ACTIVATIONS - len(followed)]
        if self.replaying:
            followed += [[] for _ in tensors]
        elif tensors:
            followed += gradients.follow(entry, output, tensors)

    def _unit_axis(self, entry: Entry, shape: tuple[int, ...]) -> int | None:
        if (axes := len(shape)) < 2:
            return None
        axis = entry.unit_axis
        if axis is None:
            last_axes, axis, units = self._layout
            if axes != last_axes or shape[axis] != units:
                axis = 1 if axes > 3 else -1
        self._layout = (axes, axis, shape[axis])
        return axis

    def _is_new(self, tensor: Tensor) -> bool:
        """Whether these values are seen for the first time. A view of known ones is not new."""
        base = internals.base_of(tensor)
        base = tensor if base is None else base
        version = 0 if tensor.is_inference() else internals.version_of(tensor)
        known = self._seen.get(id(base))
        if known and known[0]() is base and known[1] == version:
            return False
        self._seen[id(base)] = (weakref.ref(base), version)
        return True
