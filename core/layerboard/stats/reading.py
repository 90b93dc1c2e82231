"""What measuring one tensor yields, and how the readings of its parts combine."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from layerboard.model.arrays import Array
from layerboard.model.tables import DTYPES, STATISTICS, STORED_ROW

# The lowest and highest edge of the even buckets.
Body = tuple[float, float]

BUCKETS = 32
BODY_BUCKETS = BUCKETS - 2
# Fewer than one value in this many may be left outside the body.
RARE = 32

# The buckets cover the finite values. The first spans min..low, the last high..max, and the others
# divide low..high evenly.
ROW = np.dtype(
    [*((name, "f8") for name in (*STATISTICS, "low", "high")), ("buckets", "f8", BUCKETS)]
)
# How far along the body each edge lies. The outer two stand in for the extremes.
_EDGE_SHARES = np.arange(-1, BUCKETS) / BODY_BUCKETS

_P = ParamSpec("_P")
_R = TypeVar("_R")


def quietly(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Overflow and NaN are ordinary here, whatever the user has told `np.seterr`."""

    @wraps(function)
    def quiet(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return quiet


class Reading:
    """The statistics of one tensor.

    `row` holds a `ROW`. `units` holds float64s: each unit's largest value, then each unit's mean.
    Both are bytes, so that a thousand readings become one array with a single join. A reading made
    on a device is empty until its meter has collected it.
    """

    __slots__ = ("dtype", "replayed", "row", "sampled_from", "units")

    def __init__(self, dtype: str, row: bytes = b"", units: bytes | None = None) -> None:
        self.dtype = dtype
        self.row = row
        self.units = units
        self.replayed = False
        # The size of the whole tensor, if only a sample of it was measured.
        self.sampled_from = 0

    def __getitem__(self, field: str) -> Any:
        return np.frombuffer(self.row, ROW)[0][field]


def blank_row(count: float = 0) -> Array:
    """The row of a tensor with no finite value."""
    row = np.zeros((), ROW)
    row["count"] = count
    for field in ("min", "max", "mean", "std", "low", "high"):
        row[field] = np.nan
    return row


def stack(readings: Sequence[Reading]) -> Array:
    return np.frombuffer(b"".join([reading.row for reading in readings]), ROW)


def stored_rows(readings: Sequence[Reading], measured: Array) -> Array:
    """The table rows of `readings`, which `measured` holds stacked."""
    rows = np.empty(len(readings), STORED_ROW)
    for name in STATISTICS:
        rows[name] = measured[name]
    # NumPy takes bytes several times faster than a list.
    rows["dtype"] = bytearray([_dtype_code(reading.dtype) for reading in readings])
    rows["replayed"] = bytearray([reading.replayed for reading in readings])
    rows["sampled"] = False
    for at, reading in enumerate(readings):
        if reading.sampled_from:
            rows["sampled"][at] = True
            rows["norm"][at] *= math.sqrt(reading.sampled_from / rows["count"][at])
    return rows


@lru_cache(maxsize=64)
def _dtype_code(name: str) -> int:
    name = "float8" if name.startswith("float8") else name
    return DTYPES.index(name) if name in DTYPES else 0


def finite_count(rows: Array) -> Any:
    return rows["count"] - rows["nan"] - rows["inf"]


def scale_for(low: float, high: float) -> float:
    """A power of two that makes numbers in this range safe to square or divide by, exactly."""
    magnitude = max(-low, high)
    return 2.0**-600 if magnitude >= 1e120 else 2.0**600 if 0 < magnitude <= 1e-120 else 1.0


@quietly
def edges(rows: Array) -> Array:
    """The `BUCKETS + 1` edges of each row."""
    low, high = rows["low"][..., None], rows["high"][..., None]
    # In halves, or a wide range would overflow.
    bounds: Array = (high / 2 - low / 2) * _EDGE_SHARES
    bounds += low / 2
    bounds *= 2
    np.minimum(np.maximum(bounds, low, out=bounds), high, out=bounds)
    for at, field in ((0, "min"), (1, "low"), (-2, "high"), (-1, "max")):
        bounds[..., at] = rows[field]
    return bounds


def bucket_of(values: Array, low: float, high: float) -> Array:
    """The bucket of each finite float64, overwriting it. The kernel does the same arithmetic."""
    if (scale := scale_for(low, high)) != 1:
        values *= scale
        low, high = low * scale, high * scale
    values -= low
    values *= BODY_BUCKETS / (high - low) if high > low else 1.0
    values += 1.0
    return values.clip(0.0, BUCKETS - 1.0, out=values).astype(np.intp)


def merge(parts: Sequence[Reading]) -> Reading:
    """The reading of a tensor whose parts (micro-batches, replicas, shards) were measured apart.

    Every statistic is exact. So are the buckets if the parts have one body; otherwise a part's
    bucket is shared among the new ones that it overlaps.
    """
    return parts[0] if len(parts) == 1 else _merge_several(parts)


@quietly
def _merge_several(parts: Sequence[Reading]) -> Reading:
    rows = stack(parts)
    whole = blank_row()
    for field in ("count", "zeros", "nan", "inf"):
        whole[field] = rows[field].sum()
    if len(filled := rows[finite_count(rows) > 0]):
        _merge_moments(filled, whole)
        _merge_buckets(filled, whole)
    merged = Reading(parts[0].dtype, whole.tobytes(), _merge_units(parts, rows["count"]))
    merged.replayed = any(part.replayed for part in parts)
    if any(part.sampled_from for part in parts):
        merged.sampled_from = int(sum(part.sampled_from or part["count"] for part in parts))
    return merged


def with_zeros(reading: Reading, zeros: int) -> Reading:
    """The reading of a sparse tensor, given that of its stored values."""
    if not zeros:
        return reading
    row = np.zeros((), ROW)
    row["count"] = row["zeros"] = row["buckets"][1] = zeros
    return merge([reading, Reading(reading.dtype, row.tobytes())])


def without_infinities(reading: Reading) -> Reading:
    """The reading of a tensor in which an infinity marks a place that holds no value."""
    row = np.frombuffer(reading.row, ROW).copy()
    row["count"] -= row["inf"]
    row["inf"] = 0
    return Reading(reading.dtype, row.tobytes() if row["count"][0] else b"")


@quietly
def divided(row: bytes, divisor: float) -> bytes:
    """The row of a tensor's values over a positive number."""
    rows = np.frombuffer(row, ROW).copy()
    for field in ("min", "max", "mean", "std", "norm", "low", "high"):
        rows[field] /= divisor
    return rows.tobytes()


def _merge_moments(rows: Array, whole: Array) -> None:
    share = finite_count(rows) / finite_count(whole)
    whole["min"], whole["max"] = rows["min"].min(), rows["max"].max()
    whole["mean"] = np.clip(share @ rows["mean"], whole["min"], whole["max"])
    half_spread = np.hypot(rows["std"] / 2, rows["mean"] / 2 - whole["mean"] / 2)
    whole["std"] = 2 * np.hypot.reduce(np.sqrt(share) * half_spread)
    whole["norm"] = np.hypot.reduce(rows["norm"])


def _merge_buckets(rows: Array, whole: Array) -> None:
    low, high, finite = rows["low"], rows["high"], finite_count(rows)
    # A rare constant part is an outlier, and must not stretch the body of the others.
    spread = high > low
    shaping = spread | (finite * RARE >= finite.sum()) | ~spread.any()
    whole["low"], whole["high"] = low[shaping].min(), high[shaping].max()
    aligned = (low == whole["low"]) & (high == whole["high"])
    whole["buckets"] = rows["buckets"][aligned].sum(axis=0)
    if not aligned.all():
        whole["buckets"] += _shared_out(rows[~aligned], edges(whole))


def _shared_out(rows: Array, new_edges: Array) -> Array:
    """Whole counts for new buckets, taking the values to be spread evenly within each old one."""
    old_edges, counts, each = edges(rows), rows["buckets"].copy(), np.arange(len(rows))[:, None]
    inner = old_edges[:, None, 1:-1]
    # Zeros are often a spike, and their place is known, so they are not spread out.
    at_zero = each, (inner <= 0).sum(axis=2)
    zeros = np.minimum(rows["zeros"][:, None], counts[at_zero])
    counts[at_zero] -= zeros

    holder = (inner < new_edges[:, None]).sum(axis=2)
    left, right = old_edges[each, holder] / 2, old_edges[each, holder + 1] / 2
    passed = np.fmin(np.fmax((new_edges / 2 - left) / (right - left), 0), 1)
    below = (counts.cumsum(axis=1)[each, holder] - (1 - passed) * counts[each, holder]).sum(axis=0)
    below[0], below[-1] = 0, counts.sum()
    shared: Array = np.diff(np.maximum.accumulate(below.round()))
    shared[(new_edges[1:-1] <= 0).sum()] += zeros.sum()
    return shared


def _merge_units(parts: Sequence[Reading], counts: Array) -> bytes | None:
    described = [part.units for part in parts if part.units]
    if len(described) < len(parts) or len(set(map(len, described))) > 1:
        return None
    units = np.frombuffer(b"".join(described)).reshape(len(parts), 2, -1)
    return np.stack([units[:, 0].max(axis=0), counts / counts.sum() @ units[:, 1]]).tobytes()
