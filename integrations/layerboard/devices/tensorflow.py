"""Measuring TensorFlow tensors."""

from typing import Any

import numpy as np
import tensorflow as tf

from layerboard.stats import host
from layerboard.stats.reading import Array, Reading
from layerboard.stats.sampling import update_stride


def to_numpy(tensor: Any) -> Array:
    return np.asarray(tensor)


class Meter:
    def measure(self, tensor: Any, unit_axis: int | None = None) -> Reading:
        if isinstance(tensor, tf.IndexedSlices):
            size = int(np.prod(tensor.dense_shape))
            return host.measure_sparse(to_numpy(tensor.indices), to_numpy(tensor.values), size)
        return host.measure(to_numpy(tensor), unit_axis)

    def keep(self, weight: Any) -> Any:
        array = to_numpy(weight).reshape(-1)
        return array[:: update_stride(array.size)].astype(
            np.float64 if array.itemsize == 8 else np.float32
        )

    def change(self, weight: Any, kept: Any) -> Reading:
        array = to_numpy(weight)
        with np.errstate(invalid="ignore", over="ignore"):
            reading = host.measure(self.keep(array) - kept)
        reading.dtype = array.dtype.name
        reading.sampled_from = array.size if kept.size < array.size else 0
        return reading

    def collect(self) -> None:
        pass
