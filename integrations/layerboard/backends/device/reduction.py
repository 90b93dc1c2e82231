"""The statistics of `stats.reference`, as branch-free arithmetic on the rows of a block.

Each row is a tensor, or a piece of one, so a number per tensor is a column. Nothing here needs
float64: sums are taken of values shifted and scaled into -1..1, and the host scales them back.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from layerboard.backends.device.ops import Ops, Packed, Tensor, is_float64
from layerboard.model.arrays import Array
from layerboard.stats.body import FEWEST_PROBED, are_few, body_of, needs_bulk, outlier_limit
from layerboard.stats.reading import BODY_BUCKETS, BUCKETS, RARE, ROW, quietly


class Given(NamedTuple):
    """The body if it is `fixed`, and otherwise a range that the chosen body must take in."""

    low: float = math.inf
    high: float = -math.inf
    fixed: bool = False


class Frame(NamedTuple):
    """What is known of a tensor before it is summed, as `(value * scale - shift) / radius`."""

    least: Tensor
    most: Tensor
    core_low: Tensor
    core_high: Tensor
    scale: Tensor
    shift: Tensor
    radius: Tensor


class Sums(NamedTuple):
    finite: Tensor
    zeros: Tensor
    inf: Tensor
    total: Tensor
    squares: Tensor
    # Of the non-zero magnitudes.
    logs: Tensor


class Bulk(NamedTuple):
    """The range of the values but for the outliers, and how many values lie in it."""

    low: Tensor
    high: Tensor
    inside: Tensor


class Ruler(NamedTuple):
    """The body, and the bucket of a value in it: `(value * scale + offset) * per_unit + 1`."""

    low: Tensor
    high: Tensor
    scale: Tensor
    offset: Tensor
    per_unit: Tensor


# A result has a frame and a body, then the columns that add up over the pieces of a tensor.
_SHARED_COLUMNS = len(Frame._fields) + 2
RESULT_COLUMNS = _SHARED_COLUMNS + len(Sums._fields) + BUCKETS


def survey(ops: Ops, block: Tensor, positions: Tensor, given: Tensor) -> tuple[Frame, Sums, Ruler]:
    """The next six stages at once, where every row is a whole tensor."""
    frame = find_frame(ops, *find_extremes(ops, block), ops.take(block, abs(positions)), positions)
    sums = find_sums(ops, block, frame)
    bulk = find_bulk(ops, block, find_limit(ops, sums))
    return frame, sums, find_body(ops, frame, sums, bulk, given)


def find_extremes(ops: Ops, block: Tensor) -> tuple[Tensor, Tensor]:
    return ops.least(ops.finite_or(block, math.inf)), ops.most(ops.finite_or(block, -math.inf))


def find_frame(ops: Ops, least: Tensor, most: Tensor, probe: Tensor, positions: Tensor) -> Frame:
    xp = ops.xp
    telling = (positions >= 0) & (abs(probe) < math.inf) & (probe != 0)
    count = ops.total(telling, probe.dtype)
    ordered, trimmed = ops.sort(xp.where(telling, probe, math.inf)), (count + RARE - 1) // RARE
    enough = count >= FEWEST_PROBED
    ranks = xp.where(enough, ops.join([trimmed, count - 1 - trimmed]), 0.0)
    core = xp.where(enough, ops.take(ordered, ranks), 0.0)
    first, last = core[:, :1], core[:, 1:]
    scale = _scale_for(ops, least, most)
    shift = xp.minimum(xp.maximum(first / 2 + last / 2, least), most) * scale
    radius = xp.maximum(most * scale - shift, shift - least * scale)
    return Frame(least, most, first, last, scale, shift, xp.where(radius > 0, radius, 1.0))


def find_sums(ops: Ops, block: Tensor, frame: Frame) -> Sums:
    magnitude = abs(block)
    logs = ops.total(ops.finite_or(ops.xp.log(magnitude), 0.0), block.dtype)
    offsets = ops.finite_or(ops.multiply_add(block, frame.scale, -frame.shift) / frame.radius, 0.0)
    terms = magnitude < math.inf, block == 0, magnitude == math.inf, offsets, offsets * offsets
    counted, zeros, inf, total, squares = (ops.total(each, block.dtype) for each in terms)
    return Sums(counted, zeros, inf, total, squares, logs)


def find_limit(ops: Ops, sums: Sums) -> Tensor:
    """The least magnitude of an outlier. `sums` are the whole tensor's."""
    return outlier_limit(sums.logs, sums.finite - sums.zeros, ops.xp)


def find_bulk(ops: Ops, block: Tensor, limit: Tensor) -> Bulk:
    """Only a tensor with zeros uses its bulk, so they may pad it."""
    inside = abs(block) < limit
    values = ops.xp.where(inside, block, 0.0)
    return Bulk(ops.least(values), ops.most(values), ops.total(inside, block.dtype))


def find_body(ops: Ops, frame: Frame, sums: Sums, bulk: Bulk, given: Tensor) -> Ruler:
    """`given` has the columns of `Given`."""
    xp = ops.xp
    mean, std = (each / frame.scale for each in _scaled_moments(xp, frame, sums))
    core, nonzero_share = (frame.core_low, frame.core_high), 1 - sums.zeros / sums.finite
    known = frame.least, frame.most, mean, std
    has_bulk = needs_bulk(*known, sums.finite, sums.zeros, xp)
    has_bulk &= are_few(sums.finite - bulk.inside, sums.finite - sums.zeros)
    ends = bulk.low, xp.where(has_bulk, bulk.high, bulk.low)
    low, high = body_of(*known, core, ends, nonzero_share, xp)
    first, last, fixed = given[:, :1], given[:, 1:2], given[:, 2:] > 0
    low, high = xp.minimum(low, first), xp.maximum(high, last)
    return _ruler(ops, xp.where(fixed, first, low), xp.where(fixed, last, high))


def common_body(ops: Ops, bodies: Sequence[Ruler]) -> Ruler:
    """One body for a tensor's shards. One with no finite value has the body inf..-inf."""
    lows, highs, *_ = zip(*bodies, strict=True)
    return _ruler(ops, reduce(ops.xp.minimum, lows), reduce(ops.xp.maximum, highs))


def find_result(ops: Ops, block: Tensor, frame: Frame, sums: Sums, body: Ruler) -> Packed:
    position = ops.multiply_add(block, body.scale, body.offset)
    position = ops.xp.clip(ops.multiply_add(position, body.per_unit, 1.0), 0.0, BUCKETS - 1.0)
    buckets = ops.tally(ops.xp.where(abs(block) < math.inf, position, float(BUCKETS)), BUCKETS)
    return ops.pack([ops.join([*frame, body.low, body.high, *sums, buckets])])


@quietly
def to_rows(results: Array, starts: Array, sizes: Array) -> Array:
    """On the host: a `ROW` for each tensor, whose results begin at its entry in `starts`."""
    *shared, low, high = results[starts, :_SHARED_COLUMNS].T
    added = np.add.reduceat(results[:, _SHARED_COLUMNS:], starts)
    frame, sums = Frame(*shared), Sums(*added[:, :-BUCKETS].T)
    mean, std = (each / frame.scale for each in _scaled_moments(np, frame, sums))
    mean = mean.clip(frame.least, frame.most)

    rows, filled = np.empty(len(starts), ROW), sums.finite > 0
    rows["count"], rows["zeros"], rows["inf"] = sizes, sums.zeros, sums.inf
    rows["nan"] = sizes - sums.finite - sums.inf  # the device cannot tell a NaN from padding
    rows["norm"] = np.where(filled, np.sqrt(sums.finite) * np.hypot(mean, std), 0)
    rows["buckets"] = added[:, -BUCKETS:]
    of_finite = {"min": frame.least, "max": frame.most, "mean": mean, "std": std}
    for field, values in (of_finite | {"low": low, "high": high}).items():
        rows[field] = np.where(filled, values, np.nan)
    return rows


def _scaled_moments(xp: Tensor, frame: Frame, sums: Sums) -> tuple[Tensor, Tensor]:
    offset = sums.total / sums.finite
    variance = sums.squares / sums.finite - offset * offset
    std = xp.sqrt(xp.where(variance > 0, variance, 0.0))
    return frame.shift + offset * frame.radius, std * frame.radius


def _ruler(ops: Ops, low: Tensor, high: Tensor) -> Ruler:
    scale = _scale_for(ops, low, high)
    width = ops.multiply_add(high, scale, offset := -low * scale)
    return Ruler(low, high, scale, offset, ops.xp.where(width > 0, BODY_BUCKETS / width, 1.0))


def _scale_for(ops: Ops, low: Tensor, high: Tensor) -> Tensor:
    """A power of two that keeps differences in this range, and their reciprocals, normal floats."""
    xp, far = ops.xp, 2.0**600 if is_float64(low.dtype) else 2.0**64
    magnitude, one = xp.maximum(-low, high), xp.ones_like(low)
    return xp.where(magnitude > far, one / far, xp.where(magnitude < 1 / far, one * far, one))
