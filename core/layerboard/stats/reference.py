"""Statistics in plain NumPy: the definition that the fast paths are held to.

It takes any real dtype and any strides, and works in chunks that fit a cache.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from layerboard.stats.body import body_of, core_of, probe_positions
from layerboard.stats.reading import BUCKETS, Array, blank_row, bucket_of, finite_count

CHUNK = 1 << 15
# Outside this range of magnitudes, sums of squares could overflow or vanish in float64.
SAFE_MAGNITUDES = (1e-120, 1e120)
_NARROWEST_BODY = 1e-300

# Turns stored values into float64s, for formats that NumPy knows only as bits.
Decode = Callable[[Array], Array]


def widen(values: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):  # signalling NaNs, long doubles
        return values.astype(np.float64)


def measure_row(array: Array, decode: Decode = widen) -> Array:
    row = blank_row(array.size)
    least, most = _survey(array, decode, row)
    if not (count := float(finite_count(row))):
        return row

    # Work on values divided by a power of two, which is exact, and shifted to the middle of the
    # data, so that the sum of squares does not cancel.
    unit = _unit_for(max(-least, most))
    core = core_of(decode(array.flat[probe_positions(array.size)]) / unit)
    shift = min(max((core[0] + core[1]) / 2, least / unit), most / unit)
    total = squares = 0.0
    for values in _finite_chunks(array, decode, unit):
        values -= shift
        total += float(values.sum())
        squares += float(np.einsum("i,i", values, values))
    mean = min(max(shift + total / count, least / unit), most / unit)
    std = math.sqrt(max(squares / count - (total / count) ** 2, 0.0))
    low, high = body_of(least / unit, most / unit, mean, std, core)
    if high - low < _NARROWEST_BODY:
        low, high = least / unit, most / unit

    row["min"], row["max"], row["mean"], row["std"] = least, most, mean * unit, std * unit
    row["norm"] = math.sqrt(count) * math.hypot(mean, std) * unit
    row["low"], row["high"] = np.clip([low * unit, high * unit], least, most)
    row["buckets"] = count_buckets(array, low, high, decode, unit)
    return row


def count_buckets(
    array: Array, low: float, high: float, decode: Decode = widen, unit: float = 1.0
) -> Array:
    counts = np.zeros(BUCKETS)
    for values in _finite_chunks(array, decode, unit):
        with np.errstate(over="ignore"):
            counts += np.bincount(bucket_of(values, low, high), minlength=BUCKETS)
    return counts


def measure_units(array: Array, axis: int, decode: Decode = widen) -> Array:
    """The largest value and the mean of each unit along `axis`."""
    peak, mean = np.full(array.shape[axis], -np.inf), np.zeros(array.shape[axis])
    inputs = array.size // array.shape[axis]
    for block in _blocks(np.moveaxis(array, axis, -1)):
        values = decode(block).reshape(-1, len(peak))
        np.maximum(peak, values.max(axis=0), out=peak)
        mean += (values / inputs).sum(axis=0)
    return np.stack([peak, mean])


def _survey(array: Array, decode: Decode, row: Array) -> tuple[float, float]:
    """Count the special values into `row`, and return the finite extremes."""
    least, most = math.inf, -math.inf
    zeros = nan = inf = 0
    for values in _chunks(array, decode):
        zeros += int(np.count_nonzero(values == 0))
        low, high = values.min(), values.max()
        if not (math.isfinite(low) and math.isfinite(high)):
            nan += int(np.count_nonzero(np.isnan(values)))
            inf += int(np.count_nonzero(np.isinf(values)))
            values = values[np.isfinite(values)]
            low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
        least, most = min(least, float(low)), max(most, float(high))
    row["zeros"], row["nan"], row["inf"] = zeros, nan, inf
    return least, most


def _unit_for(magnitude: float) -> float:
    if magnitude == 0 or SAFE_MAGNITUDES[0] < magnitude < SAFE_MAGNITUDES[1]:
        return 1.0
    return math.ldexp(1.0, math.frexp(magnitude)[1] - 1)


def _chunks(array: Array, decode: Decode) -> Iterator[Array]:
    """Fresh float64 copies of consecutive pieces of the array."""
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    for block in _blocks(array):
        flat = block.reshape(-1)
        for start in range(0, flat.size, CHUNK):
            yield decode(flat[start : start + CHUNK])


def _finite_chunks(array: Array, decode: Decode, unit: float) -> Iterator[Array]:
    for values in _chunks(array, decode):
        if not (finite := np.isfinite(values)).all():
            values = values[finite]
        yield values if unit == 1 else values / unit


def _blocks(array: Array) -> Iterator[Array]:
    """Views of about `CHUNK` values that cover the array and keep its last axis whole."""
    if array.ndim <= 1 or array.size <= CHUNK:
        yield array
    elif rows := CHUNK // (array.size // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for part in array:
            yield from _blocks(part)
