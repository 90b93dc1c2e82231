"""Calling Python from a graph on some steps only. Each call takes a few hundred microseconds."""

import math
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from layerboard.backends.tensorflow import internals
from layerboard.backends.tensorflow.branches import copied, to_copy
from layerboard.backends.tensorflow.replay import READS
from layerboard.backends.tensorflow.scalars import is_host, start_copy
from layerboard.tensors import Pending, Scalar

_HOST = "/CPU:0"
# It is negative, and too small to reach any bound.
_NOTHING = np.array(-1e-30, np.float32)
_LARGEST = float(np.finfo(np.float32).max)


class Plan(NamedTuple):
    """What the graph is to do until Python next has a say."""

    # It hands its rows over once it has so many, or once a value reaches its column's bound.
    rows: int
    bounds: Sequence[float]
    sends_tensors: bool = False


# The number of a place in the graph, and the values that were noted there.
Row = tuple[int, Sequence[Scalar]]


class Noted(NamedTuple):
    """The gate's tensors, just after a row was added."""

    is_within_limits: Any
    queue: Any
    values: Any


class Gate:
    """Keeps a row of `width` values for each time that the graph passes it, `length` at most.

    Each operation costs every step a microsecond, and each resource five, so the plan and the rows
    share one queue. It starts with a line of limits for each row to come. A row takes the first
    line, and is added at the end with its place in front. No place is below a limit of -1.

    The values stay on `device` until they are handed over. Unless that is the host, the queue has
    the places alone: any edge from a device to the host waits for all that is queued there.
    """

    def __init__(self, width: int, length: int, device: str) -> None:
        self._width, self._length, self.is_on_host = width, length, is_host(device)
        self._device = _HOST if self.is_on_host else device
        # Bare resources, as a variable would be mirrored or tracked by any scope around us.
        with tf.init_scope():
            first = Plan(0, [0] * width, sends_tensors=True)
            self._plan = [_Resource(_HOST, each) for each in self._arrays(first)]
            self._on_device = _Resource(self._device, np.zeros(length * width, np.float32))
            self._put_aside = _Resource(self._device, _NOTHING)
        self._queue, self._sends = self._plan

    def set_plan(self, plan: Plan) -> None:
        """This also drops the rows."""
        for resource, value in zip(self._plan, self._arrays(plan), strict=True):
            resource.write(value)

    def rows(self) -> list[Row]:
        """Call while no graph is running. This does not wait for the device."""
        return self._rows(self._queue.read(), self._pending_values)

    def is_in(self, function: Any) -> bool:
        """Whether a concrete function passes it."""
        return any(each is self._queue.handle for each in function.captured_inputs)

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
        operations = to_copy(sent, tf.nest.flatten(needed, expand_composites=True))
        return tf.cond(
            self._sends.read(),
            lambda: tf.py_function(in_python, copied(operations, sent), tf.bool),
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

    def note(self, place: int, row: Sequence[Any], after: Sequence[Any]) -> Noted:
        """Adds a row for `hand_over`, unless one of the operations `after` fails.

        The host must not wait for those of a device, so there only the end of the data counts.
        """
        with tf.device(self._device):
            row = [tf.cast(each, tf.float32) for each in row]
            if not self.is_on_host:
                values = tf.concat([self._on_device.read()[self._width :], row], 0)
                self._on_device.write(values)
        with tf.device(_HOST):
            line = [float(place), *(row if self.is_on_host else ())]
            limits, rest = tf.split(self._queue.read(), [len(line), -1])
            stacked = tf.stack(line)
            queue = tf.concat([rest, stacked], 0)
            with tf.control_dependencies(after if self.is_on_host else _reads_of_batches()):
                self._queue.write(queue)
            is_within = tf.reduce_all(tf.less(tf.abs(stacked), limits), 0)
        return Noted(is_within, queue, queue if self.is_on_host else values)

    def hand_over(
        self, noted: Noted, receive: Callable[[list[Row]], Plan], after: Sequence[Any]
    ) -> None:
        """If it is time, wait for the operations `after`, and call `receive` for the next plan."""

        def in_python(queue: Any, values: Any) -> Any:
            return self._arrays(receive(self._rows(queue, lambda: values.numpy().tolist())))

        def call() -> Any:
            types = [each.dtype for each in self._plan]
            results = tf.py_function(in_python, [noted.queue, values], types)
            with tf.control_dependencies(list(map(_Resource.write, self._plan, results))):
                return tf.constant(True)

        # An input of a branch leaves its device only if the branch is taken.
        with tf.device(self._device), tf.control_dependencies(after):
            values = tf.identity(noted.values)
        with tf.device(_HOST):
            tf.cond(noted.is_within_limits, lambda: tf.constant(False), call)

    def _rows(self, queue: Any, on_device: Callable[[], Sequence[Scalar]]) -> list[Row]:
        lines = queue.numpy().reshape(self._length, -1)
        lines = lines[(lines[:, 0] >= 0) & (lines[:, 0] < math.inf)].tolist()  # not the limits
        if self.is_on_host or not lines:
            return [(int(place), values) for place, *values in lines]
        values, width = on_device()[-len(lines) * self._width :], self._width
        return [(int(x), values[at * width : (at + 1) * width]) for at, (x,) in enumerate(lines)]

    def _pending_values(self) -> list[Scalar]:
        is_ready, fetch = start_copy([self._on_device.read()])
        count = self._length * self._width
        return [Pending(is_ready, partial(_item, fetch, at)) for at in range(count)]

    def _arrays(self, plan: Plan) -> list[Any]:
        bounds = [min(each, _LARGEST) for each in plan.bounds] if self.is_on_host else []
        queue = np.full((self._length, 1 + len(bounds)), -1, np.float32)
        queue[: max(plan.rows - 1, 0)] = [math.inf, *bounds]
        return [queue.ravel(), np.array(plan.sends_tensors)]


def hold_writes_until(tensor: Any) -> list[Any]:
    """Have the later operations that may write to a variable wait for this. Returns them.

    `tf.control_dependencies` would hold every operation, which keeps TensorFlow from merging them.
    """
    later = takewhile(lambda each: each is not tensor.op, reversed(tensor.graph.get_operations()))
    writes = [each for each in later if each.op_def.is_stateful and each.type not in READS]
    for each in writes:
        internals.add_control_input(each, tensor.op)
    return writes


def _reads_of_batches() -> list[Any]:
    """Those on the host, in the graph that is being traced."""
    operations = tf.compat.v1.get_default_graph().get_operations()
    reads = (each for each in operations if each.type.startswith("IteratorGetNext"))
    return [each for each in reads if not each.device or "CPU:" in each.device]


class _Resource:
    def __init__(self, device: str, value: Any) -> None:
        self._device, self.dtype, self._shape = device, tf.as_dtype(value.dtype), value.shape
        with tf.device(device):
            self.handle = tf.raw_ops.VarHandleOp(
                dtype=self.dtype,
                shape=value.shape,
                shared_name=f"layerboard_{uuid.uuid4().hex}",
            )
        self.write(value)

    def read(self) -> Any:
        with tf.device(self._device):
            value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        value.set_shape(self._shape)  # or a branch would add an operation for its condition
        return value

    def write(self, value: Any) -> Any:
        with tf.device(self._device):
            return tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


def _item(fetch: Callable[[], list[Any]], at: int) -> float:
    return float(fetch()[0][at])


def _spec(value: Any) -> Any:
    return tf.type_spec_from_value(value) if isinstance(value, tf.IndexedSlices) else None
