"""Which of TensorFlow's tensors was computed from which."""

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from layerboard.backends.tensorflow import internals
from layerboard.model.flow import TensorGraph

# These read a tensor's shape, not its values.
_SHAPE_OPERATIONS = frozenset({"Shape", "ShapeN", "Size", "Rank"})


class OperationGraph(TensorGraph):
    """The tensors of the graph that is being traced, or eager ones."""

    def __init__(self) -> None:
        super().__init__()
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def is_tensor(self, value: Any) -> bool:
        if not isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor):
            return False
        graph = _graph_of(_values_of(value))
        return graph is None or not internals.is_scratch(graph)

    def reach(self, tensor: Any) -> Any:
        if not isinstance(tensor, tf.IndexedSlices):
            tensor = _values_of(tensor)
        return tensor if _graph_of(_values_of(tensor)) in (None, self._graph) else None

    def divide(self, gradient: Any, by: Any) -> Any:
        by = tf.cast(by, gradient.dtype)
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(gradient.values / by, gradient.indices, gradient.dense_shape)
        return gradient / by

    def node(self, tensor: Any) -> Hashable:
        return tensor.ref() if tf.is_symbolic_tensor(tensor) else super().node(tensor)

    def parents(self, node: Any) -> Iterable[Hashable]:
        if self.is_opaque(node) or self.operation(node) in _SHAPE_OPERATIONS:
            return ()
        return [each.ref() for each in node.deref().op.inputs]

    def operation(self, node: Any) -> str:
        return str(node.deref().op.type)


class EagerGraph(OperationGraph):
    """Eager tensors keep no record, so this notes their operations while it is `recording`."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[Hashable, tuple[str, list[Hashable]]] = {}

    def recording(self) -> AbstractContextManager[None]:
        return internals.hearing_of_operations(self._note)

    def parents(self, node: Any) -> Iterable[Hashable]:
        return self._made[node][1] if node in self._made else ()

    def operation(self, node: Any) -> str:
        return self._made[node][0]

    def is_opaque(self, node: Any) -> bool:
        return node not in self._made

    def _note(self, operation: str, inputs: Any, outputs: Any) -> None:
        read = () if operation in _SHAPE_OPERATIONS else inputs
        made = str(operation), [self.node(each) for each in read if isinstance(each, tf.Tensor)]
        for each in outputs if isinstance(outputs, list | tuple) else ():
            if isinstance(each, tf.Tensor):
                self._made.setdefault(self.node(each), made)


def _graph_of(tensor: Any) -> Any:
    return tensor.graph if tf.is_symbolic_tensor(tensor) else None


def _values_of(tensor: Any) -> Any:
    """What a ragged or sparse tensor stores."""
    while isinstance(tensor, tf.RaggedTensor | tf.SparseTensor | tf.IndexedSlices):
        tensor = tensor.values
    return tensor
