"""Loading the C kernel, and telling it about a shape. `LAYERBOARD_KERNEL=numpy` goes without it."""

import math
import os
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from layerboard.model.arrays import Array
from layerboard.notices import say
from layerboard.stats.body import PROBE_SIZE, probe_positions
from layerboard.stats.reading import Body, Reading
from layerboard.stats.sampling import HostSample, sample_shape, update_stride
from layerboard.stats.units import followed_axis

_FORMATS = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 3}

# A contiguous array in native byte order, or the address of such values.
Source = Array | int


_IS_UNWANTED = os.environ.get("LAYERBOARD_KERNEL") == "numpy"


def _load_kernel() -> Any:
    if _IS_UNWANTED:
        return None
    try:
        from layerboard.stats import _kernel
    except ImportError:
        return None
    return _kernel


kernel = _load_kernel()
_IS_MISSING = kernel is None and not _IS_UNWANTED


@cache
def _say_it_is_missing() -> None:
    say(
        "this install has no C kernel, so NumPy computes the statistics, which is slower. Install "
        "a C compiler and reinstall layerboard, or set LAYERBOARD_KERNEL=numpy to hide this."
    )


@lru_cache(maxsize=4096)
def plan_for(shape: tuple[int, ...], dtype: str, unit_axis: int | None) -> "Plan | None":
    """The plan for such arrays, if the kernel can read them."""
    if _IS_MISSING:
        _say_it_is_missing()
    readable = kernel and dtype in _FORMATS and math.prod(shape)
    return Plan(tuple(shape), dtype, unit_axis) if readable else None


class Plan:
    """All that depends on the shape alone, worked out once, since most tensors are small.

    The kernel trusts that a source has this shape and dtype. It declines unaligned values, and
    float64s so large or small that their squares need scaling, and then a method returns None.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str, unit_axis: int | None) -> None:
        self._shape, self._dtype, self._size = shape, dtype, math.prod(shape)
        self._layout, self._stride = (shape, dtype), update_stride(self._size)
        axis = followed_axis(shape, unit_axis)
        units = (0, 0) if axis is None else (shape[axis], math.prod(shape[axis + 1 :]))
        self._whole = self._pack(shape, *units)

    def measure(self, source: Source, body: Body | None = None) -> Reading | None:
        if measured := kernel.measure(source, self._whole, body):
            row, units = measured
            return Reading(self._dtype, row, units)
        return None

    def keep(self, source: Source) -> HostSample:
        return self._layout, kernel.keep(source, self._whole)

    def change(self, source: Source, kept: HostSample) -> Reading | None:
        """Also None for the sample of a weight of another shape or dtype."""
        layout, values = kept
        if layout != self._layout or not (row := kernel.change(source, self._sample, values)):
            return None
        reading = Reading(self._dtype, row)
        if self._stride > 1:
            reading.sampled_from = self._size
        return reading

    @cached_property
    def _sample(self) -> bytes:
        return self._pack(sample_shape(self._shape), 0, 0)

    def _pack(self, probed_shape: tuple[int, ...], units: int, run: int) -> bytes:
        """The `Plan` of _row.h."""
        positions = probe_positions(probed_shape)
        head = [_FORMATS[self._dtype], self._size, self._stride, units, run, len(positions)]
        packed = np.concatenate([head, positions], dtype=np.int64).tobytes()
        return packed + bytes(8 * (PROBE_SIZE - len(positions)))
