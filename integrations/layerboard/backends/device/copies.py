"""The work on a device that depends on a tensor's shape, which JAX compiles anew for each.

So there is as little of it as can be. Whatever follows meets rows of a few fixed widths.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from layerboard.backends.device.ops import Ops, Packed, Tensor
from layerboard.model.arrays import Array
from layerboard.stats.body import PROBE_SIZE, probe_positions
from layerboard.stats.sampling import Layout, check_unchanged, sample_shape, update_stride

WIDTHS = (1 << 10, 1 << 13, 1 << 16, 1 << 19, 1 << 22)
MOVED = "a weight changed its device during the step, so has no update"


class Kept(NamedTuple):
    """The update sample of a weight."""

    device: Hashable
    layout: Layout
    row: Tensor
    # The stream that made the row, in a library that has several.
    stream: Any = None

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return sample_shape(self.layout[0])


def width_for(size: int) -> int:
    return next(each for each in WIDTHS if each >= size)


def padded_positions(shape: tuple[int, ...]) -> Array:
    """Position -1 pads a probe that is short of values."""
    probed, positions = probe_positions(shape), np.full(PROBE_SIZE, -1)
    positions[: len(probed)] = probed
    return positions


def copy(ops: Ops, tensor: Tensor, axis: int | None) -> tuple[Tensor, Packed]:
    """The row and the units of a tensor that fits a block."""
    copied: tuple[Tensor, Packed] = ops.per_shape(_copy)(tensor, 1, axis)
    return copied


def glance(ops: Ops, tensor: Tensor, axis: int | None) -> tuple[Tensor, Packed]:
    """The probe and the units of a tensor that is too large to copy."""
    seen: tuple[Tensor, Packed] = ops.per_shape(_glance)(tensor, axis)
    return seen


def keep(ops: Ops, weight: Tensor, dtype: str) -> Kept:
    # For a weight that is kept whole, this is the program that measures it.
    row, _ = ops.per_shape(_copy)(weight, update_stride(math.prod(weight.shape)), None)
    return Kept(ops.device_of(weight), (tuple(weight.shape), dtype), row)


def difference(ops: Ops, weight: Tensor, kept: Kept, dtype: str) -> Tensor:
    """A row of how far each kept value has moved."""
    check_unchanged(kept.layout, (tuple(weight.shape), dtype))
    if ops.device_of(weight) != kept.device:
        raise ValueError(MOVED)
    return keep(ops, weight, dtype).row - kept.row


def _copy(ops: Ops, tensor: Tensor, stride: int, axis: int | None) -> tuple[Tensor, Packed]:
    width = width_for(-(-math.prod(tensor.shape) // stride))
    return ops.row(tensor, stride, width), _units(ops, tensor, axis)


def _glance(ops: Ops, tensor: Tensor, axis: int | None) -> tuple[Tensor, Packed]:
    positions = abs(padded_positions(tuple(tensor.shape)))
    return ops.pick(tensor, positions[None]), _units(ops, tensor, axis)


def _units(ops: Ops, tensor: Tensor, axis: int | None) -> Packed:
    return None if axis is None else ops.pack(ops.units(tensor, axis))
