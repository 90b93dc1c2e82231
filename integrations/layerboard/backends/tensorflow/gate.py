"""Calling Python from a graph on some steps only. Each call takes a few hundred microseconds."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from layerboard.backends.tensorflow import internals
from layerboard.backends.tensorflow.scalars import is_host, start_copy
from layerboard.tensors import Pending, Scalar

_HOST = "/CPU:0"
# It is negative, and too small to reach any bound.
_NOTHING = np.array(-1e-30, np.float32)
# TensorFlow regroups a chain of these, which changes its rounding, unless a link has another use.
_ARITHMETIC = frozenset(
    {"Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "Neg", "Cast", "Identity", "Reshape"}
)


class Plan(NamedTuple):
    """What the graph is to do until Python next has a say."""

    # It hands its rows over once it has so many, or once a value reaches its column's bound.
    rows: int
    bounds: Sequence[float]
    sends_tensors: bool = False


# The number of a place in the graph, and the values that were noted there.
Row = tuple[int, Sequence[Scalar]]


class Gate:
    """Keeps a row of `width` values for each time that the graph passes it.

    The values stay on `device` until they are handed over. Unless that is the host, the graph goes
    by their count alone: any edge from a device to the host waits for all that is queued there.
    """

    def __init__(self, width: int, device: str) -> None:
        self._width, self.is_on_host = width, is_host(device)
        self._device = _HOST if self.is_on_host else device
        # Bare resources, as a variable would be mirrored or tracked by any scope around us.
        with tf.init_scope():
            self._places = _Resource(_HOST, np.zeros(0))
            # Those beyond the rows that have a place are stale.
            self._values = _Resource(self._device, np.zeros(0, np.float32))
            self._put_aside = _Resource(self._device, _NOTHING)
            first = Plan(0, [0] * width, sends_tensors=True)
            self._plan = [_Resource(_HOST, each) for each in self._arrays(first)]
        self._limits, self._sends = self._plan

    def set_plan(self, plan: Plan) -> None:
        for resource, value in zip(self._plan, self._arrays(plan), strict=True):
            resource.write(value)

    def take_rows(self) -> list[Row]:
        """Call while no graph is running. This does not wait for the device."""
        if not (places := np.asarray(self._places.read())).size:
            return []
        self._places.write(places[:0])
        if self.is_on_host:
            return self._rows(places, self._values.read().numpy().tolist())
        is_ready, fetch = start_copy([self._values.read()])
        count = len(places) * self._width
        return self._rows(
            places, [Pending(is_ready, partial(_item, fetch, x)) for x in range(count)]
        )

    def send(self, receive: Callable[[Any], None], tensors: Any, needed: Any) -> Any:
        """Call `receive(tensors)` if the plan says so. Returns when it has.

        What is computed just for `tensors` is computed only then, and their last arithmetic is done
        again. Those that are `needed` are about to be used by others.
        """
        leaves = tf.nest.flatten(tensors, expand_composites=True)
        # Only the form is kept, so that the graph's function does not hold the graph.
        form = tf.nest.map_structure(_spec, tensors)
        is_tensor = list(map(tf.is_tensor, leaves))
        constants = [None if tf.is_tensor(each) else each for each in leaves]

        def in_python(*given: Any) -> bool:
            values = iter(given)
            filled = [next(values) if x else y for x, y in zip(is_tensor, constants, strict=True)]
            receive(tf.nest.pack_sequence_as(form, filled, expand_composites=True))
            return True

        sent = list(filter(tf.is_tensor, leaves))
        operations = _to_copy(sent, tf.nest.flatten(needed, expand_composites=True))
        return tf.cond(
            self._sends.read(),
            lambda: tf.py_function(in_python, _copied(operations, sent), tf.bool),
            lambda: tf.constant(False),
        )

    def put_aside(self, value: Any) -> None:
        """The way out of a branch, for a number that is not negative."""
        self._put_aside.write(tf.cast(value, tf.float32))

    def take_back(self) -> Any:
        """What has been `put_aside` since the last call, or else a negative number."""
        value = self._put_aside.read()
        self._put_aside.write(_NOTHING)
        return value

    def note(self, place: int, row: Sequence[Any]) -> tuple[Any, Any]:
        """Adds a row. Returns whether it is time to `hand_over`, and the values for that."""
        with tf.device(_HOST):
            places = self._places.read()
            kept = tf.size(places) * self._width
            places = tf.concat([places, [place]], 0)
            self._places.write(places)
        with tf.device(self._device):
            row = tf.stack([tf.cast(each, tf.float32) for each in row])
            values = tf.concat([self._values.read()[:kept], row], 0)
            self._values.write(values)
        with tf.device(_HOST):
            reached = tf.cast([tf.size(places)], tf.float64)
            if self.is_on_host:
                reached = tf.concat([reached, tf.cast(tf.abs(row), tf.float64)], 0)
            return tf.logical_not(tf.reduce_all(tf.less(reached, self._limits.read()), 0)), values

    def hand_over(
        self, noted: tuple[Any, Any], receive: Callable[[list[Row]], Plan], after: Sequence[Any]
    ) -> None:
        """If it is time, wait for the operations `after`, and call `receive` for the next plan."""

        def in_python(places: Any, values: Any) -> Any:
            plan = receive(self._rows(places.numpy(), values.numpy().tolist()))
            # Were the graph to write a constant, it would take the places for always empty.
            return np.zeros(0), *self._arrays(plan)

        def call() -> Any:
            resources, given = (self._places, *self._plan), [self._places.read(), values]
            results = tf.py_function(in_python, given, [each.dtype for each in resources])
            with tf.control_dependencies(list(map(_Resource.write, resources, results))):
                return tf.constant(True)

        is_time, values = noted
        # An input of a branch leaves its device only if the branch is taken.
        with tf.device(self._device), tf.control_dependencies(after):
            values = tf.identity(values)
        with tf.device(_HOST):
            tf.cond(is_time, call, lambda: tf.constant(False))

    def _rows(self, places: Any, values: Sequence[Scalar]) -> list[Row]:
        width = self._width
        return [(int(x), values[at * width : (at + 1) * width]) for at, x in enumerate(places)]

    def _arrays(self, plan: Plan) -> list[Any]:
        limits = [plan.rows, *(plan.bounds if self.is_on_host else ())]
        return [np.array(limits, float), np.array(plan.sends_tensors)]


def hold_writes_until(tensor: Any) -> list[Any]:
    """Have the later operations that may write to a variable wait for this. Returns them.

    `tf.control_dependencies` would hold every operation, which keeps TensorFlow from merging them.
    """
    made = takewhile(lambda each: each is not tensor.op, reversed(tensor.graph.get_operations()))
    writes = [x for x in made if x.op_def.is_stateful and x.type != "ReadVariableOp"]
    for each in writes:
        internals.add_control_input(each, tensor.op)
    return writes


class _Resource:
    """A scalar, or a vector of any length."""

    def __init__(self, device: str, value: Any) -> None:
        self._device, self.dtype = device, tf.as_dtype(value.dtype)
        with tf.device(device):
            self._handle = tf.raw_ops.VarHandleOp(
                dtype=self.dtype,
                shape=tf.TensorShape([None] * value.ndim),
                shared_name=f"layerboard_{uuid.uuid4().hex}",
            )
        self.write(value)

    def read(self) -> Any:
        with tf.device(self._device):
            return tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=self.dtype)

    def write(self, value: Any) -> Any:
        with tf.device(self._device):
            return tf.raw_ops.AssignVariableOp(resource=self._handle, value=value)


def _item(fetch: Callable[[], list[Any]], at: int) -> float:
    return float(fetch()[0][at])


def _to_copy(tensors: Sequence[Any], needed: Sequence[Any]) -> list[Any]:
    """The arithmetic that ends in these tensors, and what serves only them or that, in order."""
    wanted = {each.op for each in tensors if tf.is_symbolic_tensor(each)}
    kept = {each.op for each in needed if tf.is_symbolic_tensor(each)}
    found: list[Any] = []
    # Those of them that nothing else needs.
    ours: set[Any] = set()
    for op in reversed(tf.compat.v1.get_default_graph().get_operations()):
        if op in wanted and op.inputs and not op.op_def.is_stateful:
            is_call = any(each.type == "func" for each in op.op_def.attr)
            has_other_uses = op in kept or any(
                x not in ours for each in op.outputs for x in each.consumers()
            )
            if op.type in _ARITHMETIC or not (is_call or has_other_uses):
                found.append(op)
                ours.update(() if has_other_uses else [op])
                wanted.update(each.op for each in op.inputs)
    return found[::-1]


def _copied(operations: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """The tensors, from copies of these operations. TensorFlow drops the unused originals."""
    graph = tf.compat.v1.get_default_graph()
    copies: dict[Any, Any] = {}
    for op in operations:
        inputs = [copies.get(each.ref(), each) for each in op.inputs]
        types = [each.dtype for each in op.outputs]
        attributes = {name: each for name, each in op.node_def.attr.items() if name[0] != "_"}
        with tf.device(op.device):
            outputs = graph.create_op(op.type, inputs, types, attrs=attributes).outputs
        copies.update(zip((each.ref() for each in op.outputs), outputs, strict=True))
    return [copies.get(each.ref(), each) for each in tensors]


def _spec(value: Any) -> Any:
    return tf.type_spec_from_value(value) if isinstance(value, tf.IndexedSlices) else None
