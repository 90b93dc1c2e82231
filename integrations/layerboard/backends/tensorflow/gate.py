"""Calling Python from a graph on some steps only. Each call takes a few hundred microseconds."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_HOST = "/CPU:0"
_NOTHING = np.zeros(0)
_WIDTH = 3
# TensorFlow regroups a chain of these, which changes its rounding, unless a link has another use.
_ARITHMETIC = frozenset(
    {"Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "Neg", "Cast", "Identity", "Reshape"}
)


class Gate:
    """Keeps a row for each time that it is passed, and opens when there are enough of them.

    A row has the number of the place in the graph, and two values. The gate also opens if the first
    is too large or is NaN.
    """

    def __init__(self) -> None:
        # Bare resources, as a variable would be mirrored or tracked by any scope around us.
        with tf.init_scope(), tf.device(_HOST):
            self._rows, self._limits = _resource([None]), _resource([2])
            _write(self._rows, _NOTHING)
            self.set_limits(0, 0)

    def set_limits(self, rows: int, value: float) -> None:
        with tf.device(_HOST):
            _write(self._limits, np.array([_WIDTH * rows, value], float))

    def take_rows(self) -> list[list[float]]:
        """Call while no graph is running."""
        with tf.device(_HOST):
            if (rows := np.asarray(_read(self._rows))).size:
                _write(self._rows, _NOTHING)
        listed: list[list[float]] = rows.reshape(-1, _WIDTH).tolist()
        return listed

    def note(self, place: int, value: Any, other: Any) -> Any:
        """Adds a row. Returns whether the gate is open."""
        with tf.device(_HOST):
            value = tf.cast(value, tf.float64)
            rows = tf.concat([_read(self._rows), [place, value, tf.cast(other, tf.float64)]], 0)
            _write(self._rows, rows)
            reached = [tf.cast(tf.size(rows), tf.float64), tf.abs(value)]
            return tf.logical_not(tf.reduce_all(tf.less(reached, _read(self._limits)), 0))

    def call(
        self,
        is_open: Any,
        on_open: Callable[[list[list[float]], Any], tuple[int, float]],
        tensors: Any = (),
        after: Sequence[Any] = (),
        needed: Any = (),
    ) -> Any:
        """If `is_open`, call `on_open(rows, tensors)` for the next limits. Returns when it has.

        What is computed just for `tensors` is computed only then, and their last arithmetic is done
        again. Those that are `needed` are about to be used by others.
        """
        leaves = tf.nest.flatten(tensors, expand_composites=True)
        # Only the form is kept, so that the graph's function does not hold the graph.
        form = tf.nest.map_structure(_spec, tensors)
        is_tensor = list(map(tf.is_tensor, leaves))
        constants = [None if tf.is_tensor(each) else each for each in leaves]

        def in_python(rows: Any, *given: Any) -> Any:
            values = iter(given)
            filled = [next(values) if x else y for x, y in zip(is_tensor, constants, strict=True)]
            packed = tf.nest.pack_sequence_as(form, filled, expand_composites=True)
            count, value = on_open(rows.numpy().reshape(-1, _WIDTH).tolist(), packed)
            # Were the graph to write a constant, it would take the rows for always empty.
            return _NOTHING, np.array([_WIDTH * count, value], float)

        sent = list(filter(tf.is_tensor, leaves))
        operations = _to_copy(sent, tf.nest.flatten(needed, expand_composites=True))

        def opened() -> Any:
            with tf.device(_HOST):
                rows = _read(self._rows)
            given = [rows, *_copied(operations, sent)]
            rows, limits = tf.py_function(in_python, given, [tf.float64] * 2)
            with tf.device(_HOST):
                writes = [_write(self._rows, rows), _write(self._limits, limits)]
                with tf.control_dependencies(writes):
                    return tf.constant(True)

        with tf.control_dependencies(after):
            return tf.cond(is_open, opened, lambda: tf.constant(False))


def _to_copy(tensors: Sequence[Any], needed: Sequence[Any]) -> list[Any]:
    """The arithmetic that ends in these tensors, and what serves only them or that, in order."""
    wanted = {each.op for each in tensors if tf.is_symbolic_tensor(each)}
    kept = {each.op for each in needed if tf.is_symbolic_tensor(each)}
    found: dict[Any, None] = {}
    for op in reversed(tf.compat.v1.get_default_graph().get_operations()):
        if op in wanted and op.inputs and not op.op_def.is_stateful:
            is_call = any(each.type == "func" for each in op.op_def.attr)
            has_other_uses = op in kept or any(
                x not in found for each in op.outputs for x in each.consumers()
            )
            if op.type in _ARITHMETIC or not (is_call or has_other_uses):
                found[op] = None
                wanted.update(each.op for each in op.inputs)
    return list(reversed(found))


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


def _resource(shape: list[int | None]) -> Any:
    name = f"layerboard_{uuid.uuid4().hex}"
    return tf.raw_ops.VarHandleOp(dtype=tf.float64, shape=tf.TensorShape(shape), shared_name=name)


def _read(resource: Any) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=resource, dtype=tf.float64)


def _write(resource: Any, value: Any) -> Any:
    return tf.raw_ops.AssignVariableOp(resource=resource, value=value)
