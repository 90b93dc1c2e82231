"""Measuring arrays in host memory, with the C kernel where it is built and can read the array."""

import math
import os
from functools import lru_cache
from typing import Any

import numpy as np

from layerboard.stats import reference
from layerboard.stats.reading import ROW, Array, Reading, finite_count, with_zeros
from layerboard.stats.reference import Decode

# An axis longer than this is a vocabulary, not a set of units worth following one by one.
MOST_UNITS = 16_384
# A scattered array up to this size is faster to copy for the kernel than to walk in NumPy.
_MOST_COPIED = 1 << 20
_KERNEL_FORMATS = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 3}


def _load_kernel() -> Any:
    if os.environ.get("LAYERBOARD_KERNEL") == "numpy":
        return None
    try:
        from layerboard.stats import _kernel
    except ImportError:
        return None
    return _kernel


kernel = _load_kernel()


def kernel_name() -> str:
    return f"C kernel, {kernel.instruction_set()}" if kernel else "NumPy"


def measure(
    array: Array,
    unit_axis: int | None = None,
    dtype: str | None = None,
    decode: Decode | None = None,
) -> Reading:
    """Measure an array, and its units along `unit_axis` if one is given.

    A format that NumPy lacks comes as unsigned integers, with its name in `dtype` and, unless it is
    bfloat16, a function to `decode` it.
    """
    if dtype is None:
        array, dtype = _named(array)
    if unit_axis is not None:
        has_units = array.ndim > 1 and array.size and array.shape[unit_axis] <= MOST_UNITS
        unit_axis = unit_axis % array.ndim if has_units else None
    if not array.flags.c_contiguous:
        array, unit_axis = _in_memory_order(array, unit_axis)

    if kernel and (code := _KERNEL_FORMATS.get(dtype)) is not None:
        units = run = 0
        if unit_axis is not None:
            units, run = array.shape[unit_axis], math.prod(array.shape[unit_axis + 1 :])
        if measured := kernel.measure(array, code, units, run):
            return Reading(dtype, *measured)

    decode = decode or _decoder(dtype)
    row = reference.measure_row(array, decode)
    reading = Reading(dtype, row.tobytes())
    if unit_axis is not None and finite_count(row) == array.size:
        reading.units = reference.measure_units(array, unit_axis, decode).tobytes()
    return reading


def measure_sparse(indices: Array, values: Array, size: int) -> Reading:
    """Measure a tensor of `size` values, given as rows at indices that may repeat."""
    dtype = _named(values)[1]
    rows, position = np.unique(indices, return_inverse=True)
    wide = np.float64 if values.dtype == np.float64 else np.float32
    summed = np.zeros((len(rows), *values.shape[1:]), wide)
    with np.errstate(over="ignore", invalid="ignore"):
        np.add.at(summed, position, values.astype(wide, copy=False))
    reading = with_zeros(measure(summed), size - summed.size)
    reading.dtype = dtype
    return reading


def measure_within(
    array: Array, low: float, high: float, dtype: str | None = None, decode: Decode | None = None
) -> Reading:
    """Measure an array, with a body that was chosen elsewhere."""
    if dtype is None:
        array, dtype = _named(array)
    reading = measure(array, None, dtype, decode)
    row = np.frombuffer(reading.row, ROW).copy()
    row["low"], row["high"] = low, high
    code = _KERNEL_FORMATS.get(dtype)
    if kernel and code is not None and (counts := kernel.count(array, code, low, high)):
        row["buckets"] = np.frombuffer(counts)
    else:
        row["buckets"] = reference.count_buckets(array, low, high, decode or _decoder(dtype))
    reading.row = row.tobytes()
    return reading


def _named(array: Array) -> tuple[Array, str]:
    name = dtype_name(array.dtype)
    return (array.view(np.uint16) if name == "bfloat16" else array), name


@lru_cache(maxsize=64)
def dtype_name(dtype: "np.dtype[Any]") -> str:
    # The narrow types of ml_dtypes (JAX, TensorFlow) do not all have a numeric `kind`.
    if dtype.kind not in "biuf" and not dtype.name.startswith(("bfloat", "float", "int", "uint")):
        raise TypeError(f"cannot measure values of type {dtype.name}: they must be real numbers")
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


def _decoder(dtype: str) -> Decode:
    return _decode_bfloat16 if dtype == "bfloat16" else reference.widen


def _decode_bfloat16(bits: Array) -> Array:
    return reference.widen((bits.astype(np.uint32) << 16).view(np.float32))


def _in_memory_order(array: Array, axis: int | None) -> tuple[Array, int | None]:
    """Undo a transposition, which changes no statistic, so that the array can be read in place."""
    order = sorted(range(array.ndim), key=lambda each: -abs(array.strides[each]))
    array = array.transpose(order)
    if array.size <= _MOST_COPIED:
        array = np.ascontiguousarray(array)
    return array, None if axis is None else order.index(axis)
