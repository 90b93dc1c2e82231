"""Describing a tensor of any shape and strides as tiles, and sharing those out among programs.

A tensor is a stack of planes, whose columns are its innermost axis in memory. A program keeps to
one block of a plane's rows or columns, that of its units, and walks along the other axis.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from layerboard.backends.torch.ops import offsets_of
from layerboard.model.arrays import Array
from layerboard.stats.body import PROBE_SIZE, probe_positions
from layerboard.stats.reading import ROW

TILE_ROWS, TILE_COLUMNS = 16, 128
# A program has at least so many tiles, as far as there are any.
FEWEST_TILES = 8
# Of one tensor. Its units alone may take so many, at `TILE_ROWS` each.
MOST_PROGRAMS = 1024
# Of one launch.
MOST_JOBS = 256
# Beyond the rows and the columns, once neighbours in memory have been joined.
MOST_AXES = 8
# If all of a tensor's lengths and strides are multiples of this, it is read in vectors.
VECTOR = 8
# The numbers that each program leaves for the later kernels.
NOTES = 16
ROW_WIDTH = ROW.itemsize // 8


class Place(NamedTuple):
    """What depends on the other jobs of a launch."""

    # In bytes, from the first job's.
    address: int
    first_program: int
    result: int
    unit_notes: int


class Tiling(NamedTuple):
    size: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    # How many columns the last row lacks.
    short: int
    planes: int
    axes: int
    units: int
    keeps_rows: int
    # The tiles of one walk across a plane.
    across: int
    # The tiles fall into segments, one for each block of units. Each of a segment's `splits`
    # programs has a `share` of its tiles.
    segment: int
    splits: int
    share: int
    programs: int
    probed: int


# A job is a row of int64s: its place, the three float64s of `Given`, its tiling, the offsets of the
# probe, and the lengths and the strides of the planes' axes.
GIVEN = len(Place._fields)
TILING = GIVEN + 3
PROBE = TILING + len(Tiling._fields)
LENGTHS = PROBE + PROBE_SIZE
STRIDES = LENGTHS + MOST_AXES
WIDTH = STRIDES + MOST_AXES


class Layout(NamedTuple):
    tiling: Tiling
    # A job's row from `TILING` on.
    numbers: Array
    has_vectors: bool


class _Axis(NamedTuple):
    length: int
    stride: int
    has_units: bool = False


@lru_cache(maxsize=4096)
def layout_of(shape: tuple[int, ...], strides: tuple[int, ...], axis: int | None) -> Layout | None:
    """None for a tensor with too many axes. It must not be empty, and `axis` has its units."""
    axes, short = _joined(shape, strides, axis), 0
    if axis is None and len(axes) == 1:
        ((length, stride, _),) = axes
        axes = [
            _Axis(TILE_COLUMNS, stride),
            _Axis(-(-length // TILE_COLUMNS), TILE_COLUMNS * stride),
        ]
        short = -length % TILE_COLUMNS
    columns, *others = axes
    rows, *stacked = sorted(others, key=lambda each: not each.has_units) or [_Axis(1, 0)]
    if len(stacked) > MOST_AXES:
        return None
    planes = math.prod(each.length for each in stacked)
    down, right = -(-rows.length // TILE_ROWS), -(-columns.length // TILE_COLUMNS)
    blocks, across = (down, right) if rows.has_units else (right, down)
    tiles, segments = blocks * planes * across, 1 if axis is None else blocks
    segment = tiles // segments
    share = -(-segment // max(min(tiles // FEWEST_TILES, MOST_PROGRAMS) // segments, 1))
    splits = -(-segment // share)
    probe = offsets_of(probe_positions(shape), shape, strides)
    tiling = Tiling(
        *(math.prod(shape), rows.length, columns.length, rows.stride, columns.stride, short),
        *(planes, len(stacked), 0 if axis is None else shape[axis], rows.has_units, across),
        *(segment, splits, share, splits * segments, len(probe)),
    )
    row = np.zeros(WIDTH, np.int64)
    lengths, steps = [each.length for each in stacked], [each.stride for each in stacked]
    for start, values in ((TILING, tiling), (PROBE, probe), (LENGTHS, lengths), (STRIDES, steps)):
        row[start : start + len(values)] = values
    is_even = not any(each % VECTOR for each in (columns.length, short, rows.stride, *steps))
    return Layout(tiling, row[TILING:], is_even and columns.stride == 1)


def _joined(shape: tuple[int, ...], strides: tuple[int, ...], axis: int | None) -> list[_Axis]:
    """The axes from the innermost outwards, with those that continue one another as one."""
    every = (_Axis(*each, at == axis) for at, each in enumerate(zip(shape, strides, strict=True)))
    telling = [each for each in every if each.length > 1 or each.has_units] or [_Axis(1, 1)]
    axes: list[_Axis] = []
    for each in sorted(telling, key=lambda each: (each.length == 1, each.stride or math.inf)):
        last = axes[-1] if axes else None
        if (
            last
            and last.length * last.stride == each.stride
            and not last.has_units | each.has_units
        ):
            axes[-1] = _Axis(last.length * each.length, last.stride)
        else:
            axes.append(each)
    return axes
