"""Measuring TensorFlow's eager tensors and variables, and the arrays that a session returns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from layerboard.backends.device.meter import BaseMeter
from layerboard.backends.device.ops import Tensor
from layerboard.backends.tensorflow.ops import TensorFlowOps, widen
from layerboard.backends.tensorflow.scalars import to_scalar as to_scalar
from layerboard.model.arrays import Array
from layerboard.stats import host
from layerboard.stats.reading import Reading


def to_numpy(tensor: Tensor) -> Array:
    if isinstance(tensor, tf.SparseTensor):
        tensor = tf.sparse.to_dense(tf.sparse.reorder(tensor))
    elif isinstance(tensor, tf.IndexedSlices):
        tensor = tf.convert_to_tensor(tensor)
    return _as_array(_plain(tensor))


def sliceable(tensor: Tensor) -> Any:
    """A dense tensor on the host as an array, which is far cheaper to slice."""
    return _as_array(tensor) if "CPU:" in tensor.backing_device else tensor


def total_norm(gradients: Sequence[Tensor]) -> Tensor:
    """Unlike `tf.linalg.global_norm`, it sums a table's rows first."""
    halves = []
    for each in gradients:
        is_sparse = isinstance(each, tf.IndexedSlices)
        dense = (
            _summed_rows(each.indices, each.values, tf.size(each.indices)) if is_sparse else each
        )
        halves.append(tf.cast(tf.nn.l2_loss(widen(dense)), tf.float32))
    return tf.sqrt(2 * tf.add_n(halves))


class Meter(BaseMeter):
    """Most tensors are small, so each method first tries the way with the fewest questions."""

    _ops = TensorFlowOps()

    def measure(self, tensor: Tensor, unit_axis: int | None = None) -> Reading:
        if (array := self._in_place(tensor)) is not None:
            return host.measure(array, unit_axis)
        if isinstance(tensor, tf.RaggedTensor):
            return super().measure(tensor.flat_values)
        if not isinstance(tensor, tf.IndexedSlices | tf.SparseTensor):
            return super().measure(_plain(tensor), unit_axis)
        if tensor.dense_shape is None:
            raise ValueError("cannot count the zeros of IndexedSlices that have no dense_shape")
        shape, values = np.asarray(tensor.dense_shape).tolist(), tensor.values
        if isinstance(tensor, tf.IndexedSlices):
            if self._is_on_host(values):
                return host.measure_sparse(
                    to_numpy(tensor.indices), to_numpy(values), math.prod(shape)
                )
            with tf.device(values.device):
                if rows := values.shape[0]:
                    values = _summed_rows(tensor.indices, values, min(rows, shape[0]))
        return self._measure_stored(values, math.prod(shape), self._dtype_of(tensor.values))

    def keep(self, weight: Tensor) -> Any:
        array = self._in_place(weight)
        return super().keep(_plain(weight)) if array is None else host.keep(array)

    def change(self, weight: Tensor, kept: Any) -> Reading:
        array = self._in_place(weight)
        if array is not None and type(kept) is tuple:
            return host.change(array, kept)
        return super().change(_plain(weight), kept)

    def _in_place(self, tensor: Tensor) -> Array | None:
        """An eager tensor in host memory, or a session's result, as an array."""
        if type(tensor) is np.ndarray:
            return tensor
        is_on_host = not self._on_device and "CPU:" in getattr(tensor, "backing_device", "")
        return _as_array(tensor) if is_on_host else None

    def _is_on_host(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, tf.Tensor):
            return True
        return not self._on_device and "CPU:" in tensor.backing_device

    def _dtype_of(self, tensor: Tensor) -> str:
        return host.dtype_name(np.dtype(getattr(tensor.dtype, "as_numpy_dtype", tensor.dtype)))

    def _host_view(self, tensor: Tensor) -> tuple[Array, str, None]:
        array = _as_array(tensor)
        return array, host.dtype_name(array.dtype), None


def _plain(tensor: Tensor) -> Tensor:
    if tf.is_symbolic_tensor(tensor):
        raise TypeError(
            f"the graph tensor {tensor.name} has no values yet; pass what a session or a "
            "tf.function returns for it"
        )
    return tensor.value() if isinstance(tensor, tf.Variable) else tensor


def _as_array(tensor: Tensor) -> Array:
    try:
        return np.asarray(tensor)
    except ValueError:  # `numpy()` copies, but alone can read a scalar of a format that NumPy lacks
        return np.asarray(tensor.numpy())


def _summed_rows(indices: Tensor, rows: Tensor, count: Any) -> Tensor:
    """The rows summed per index, and rows of zeros to make up `count`.

    `tf.unique` would wait for the device, to learn how many indices are distinct.
    """
    indices = tf.cast(indices, tf.int64)  # TensorFlow keeps int32s on the host
    ordered = tf.sort(indices)
    steps = tf.cast(tf.concat([[False], ordered[1:] != ordered[:-1]], 0), tf.int64)
    slots = tf.gather(tf.cumsum(steps), tf.searchsorted(ordered, indices, out_type=tf.int64))
    return tf.math.unsorted_segment_sum(widen(rows), slots, count)
