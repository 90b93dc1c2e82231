"""Reducing many tensors on their device, in few launches and with one transfer.

A tensor is only copied when it is measured. Copies of like size wait until they fill a block, and
are reduced together. Blocks come in a few fixed widths, so what is compiled for them serves every
shape. A tensor too large for a block is reduced at once, a piece at a time.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from layerboard.devices import reduction
from layerboard.devices.ops import Ops, Tensor, is_float64
from layerboard.devices.reduction import RESULT_COLUMNS, Sums
from layerboard.stats.body import PROBE_SIZE, probe_positions
from layerboard.stats.reading import Body, Reading, blank_row, finite_count

# The last width is also the size of a block. A float32 counts exactly up to 2**24.
WIDTHS = (1 << 10, 1 << 13, 1 << 16, 1 << 19, 1 << 22)
MOST_ROWS = 128


@dataclass
class _Job:
    reading: Reading
    shape: tuple[int, ...]
    body: Body
    # Where its results and its units stand among the numbers that its device will send.
    results: slice | None = None
    units: slice | None = None


class Batches:
    """The work under way on one device."""

    def __init__(self, ops: Ops, device: Hashable) -> None:
        self._ops, self._device = ops, device
        self._jobs: list[_Job] = []
        self._waiting: dict[tuple[int, Any], list[tuple[_Job, Tensor]]] = defaultdict(list)
        self._outgoing: list[Tensor] = []
        self._outgoing_size = 0

    def measure(self, tensor: Tensor, dtype: str, axis: int | None, body: Body | None) -> Reading:
        job = _Job(Reading(dtype), tuple(tensor.shape), body or (math.nan, math.nan))
        if not (size := math.prod(job.shape)):
            return Reading(dtype, blank_row().tobytes())
        with self._ops.on(self._device):
            if axis is not None:
                job.units = self._send(self._ops.units(tensor, axis))
            if size > WIDTHS[-1]:
                self._reduce_in_pieces(job, tensor)
            else:
                width = next(each for each in WIDTHS if each >= size)
                row = self._ops.row(tensor, width)
                self._waiting[width, row.dtype].append((job, row))
                if len(self._waiting[width, row.dtype]) == _height(width):
                    self._reduce_block(width, row.dtype)
        return job.reading

    def collect(self) -> None:
        with self._ops.on(self._device):
            for width, dtype in list(self._waiting):
                self._reduce_block(width, dtype)
            if not self._jobs:
                return
            numbers = self._ops.download(self._outgoing).astype(np.float64)
        results = [numbers[job.results].reshape(-1, RESULT_COLUMNS) for job in self._jobs]
        starts = np.array([0, *accumulate(map(len, results[:-1]))])
        sizes = np.array([math.prod(job.shape) for job in self._jobs])
        rows = reduction.to_rows(np.concatenate(results), starts, sizes)
        for job, row, whole in zip(self._jobs, rows, finite_count(rows) == sizes, strict=True):
            job.reading.row = row.tobytes()
            if job.units and whole and np.isfinite(numbers[job.units]).all():
                job.reading.units = numbers[job.units].tobytes()

    def _reduce_block(self, width: int, dtype: Any) -> None:
        batch = self._waiting.pop((width, dtype))
        spare = _height(width) - len(batch) if self._ops.compiles else 0
        jobs, rows = zip(*batch, *batch[:1] * spare, strict=True)
        block = self._ops.stack(rows, width)
        reduce_whole = self._ops.compile(reduction.reduce_whole)
        first = self._send([reduce_whole(block, *self._upload(jobs, dtype))]).start
        for place, (job, _) in enumerate(batch):
            start = first + place * RESULT_COLUMNS
            job.results = slice(start, start + RESULT_COLUMNS)
            self._jobs.append(job)

    def _reduce_in_pieces(self, job: _Job, tensor: Tensor) -> None:
        ops, xp, stage = self._ops, self._ops.xp, self._ops.compile
        pieces = ops.pieces(tensor, WIDTHS[-1])
        lows, highs = zip(*(stage(reduction.find_extremes)(each()) for each in pieces), strict=True)
        least, most = reduce(xp.minimum, lows), reduce(xp.maximum, highs)
        positions, given = self._upload([job], least.dtype)
        frame = stage(reduction.find_frame)(
            least, most, ops.pick(tensor, abs(positions)), positions
        )
        sums = [stage(reduction.find_sums)(each(), frame) for each in pieces]
        whole = Sums(*(sum(column[1:], column[0]) for column in zip(*sums, strict=True)))
        body = stage(reduction.find_body)(frame, whole, given)
        job.results = self._send(
            [
                stage(reduction.find_result)(piece(), frame, its_sums, *body)
                for piece, its_sums in zip(pieces, sums, strict=True)
            ]
        )
        self._jobs.append(job)

    def _upload(self, jobs: Sequence[_Job], dtype: Any) -> tuple[Tensor, Tensor]:
        """Each job's probe positions, and its body."""
        positions = np.full((len(jobs), PROBE_SIZE), -1)
        for row, job in zip(positions, jobs, strict=True):
            probed = probe_positions(job.shape)
            row[: len(probed)] = probed
        with np.errstate(all="ignore"):
            bodies = np.array([job.body for job in jobs], "f8" if is_float64(dtype) else "f4")
        return self._ops.upload(positions, self._device), self._ops.upload(bodies, self._device)

    def _send(self, results: Sequence[Tensor]) -> slice:
        start = self._outgoing_size
        self._outgoing += results
        self._outgoing_size += sum(math.prod(each.shape) for each in results)
        return slice(start, self._outgoing_size)


def _height(width: int) -> int:
    return min(MOST_ROWS, WIDTHS[-1] // width)
