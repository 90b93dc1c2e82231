"""Bringing single numbers back from a device without waiting for it.

TensorFlow cannot say whether a tensor is ready, and any read waits for all that the device has
queued. So another thread reads, as one does for Keras's own callbacks.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from layerboard.backends.device.meter import host_stands_for_device
from layerboard.tensors import Pending, Scalar

# Its thread starts with the first read.
_reader = ThreadPoolExecutor(1, "layerboard-reader")
_stands_for_device = host_stands_for_device()


def is_host(device: str) -> bool:
    return "CPU:" in device and not _stands_for_device


def to_scalar(tensor: Any) -> Scalar | None:
    """An eager tensor's or a variable's one number, without waiting for its device."""
    if isinstance(tensor, tf.Variable):
        tensor = tf.convert_to_tensor(tensor)
    if not hasattr(tensor, "backing_device") or tensor.shape.rank or not _is_real(tensor.dtype):
        return None
    return number_in(tensor)


def number_in(tensor: Any) -> Scalar:
    """As `to_scalar`, for a tensor that is known to be one number."""
    if is_host(tensor.backing_device):
        return float(tensor)
    is_ready, fetch = start_copy([tensor])
    return Pending(is_ready, lambda: float(fetch()[0]))


def start_copy(tensors: Sequence[Any]) -> tuple[Callable[[], bool], Callable[[], list[Any]]]:
    """Gives a test of whether the tensors have arrived, and a call for their values."""

    def read() -> list[Any]:
        return [each.numpy().tolist() for each in tensors]

    try:
        future = _reader.submit(read)
    except RuntimeError:  # the process is exiting
        return lambda: True, read
    return future.done, future.result


def _is_real(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_integer)
