"""Reducing many tensors on their device, in few launches and with one transfer.

A tensor is only copied when it is measured. Copies of like size wait until they fill a block, and
are reduced together. A tensor too large for a block is reduced at once, a piece at a time.

A tensor comes as its shards: one, or several of one shape on different devices. The devices agree
on a body among themselves, so that the shards count into the same buckets.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from layerboard.backends.device import copies, reduction
from layerboard.backends.device.copies import Kept
from layerboard.backends.device.ops import TALLY_GROUP, Ops, Packed, Tensor, is_float64
from layerboard.backends.device.reduction import RESULT_COLUMNS, Bulk, Frame, Given, Ruler, Sums
from layerboard.stats.reading import Reading, blank_row, finite_count

# The most values in a block. A float32 counts exactly up to 2**24.
BLOCK = 1 << 22
# Where shapes are compiled, a block always has all its rows, and each is an argument of `stack`.
MOST_ROWS = 128


@dataclass
class _Job:
    """One shard."""

    reading: Reading
    device: Hashable
    shape: tuple[int, ...]
    given: Given
    # Where its results and its units stand among the numbers that will be downloaded.
    results: slice | None = None
    units: slice | None = None


@dataclass
class _Block:
    """The tensors that wait for a block. Each has a job and a row per shard."""

    jobs: list[Sequence[_Job]] = field(default_factory=list)
    rows: list[Sequence[Tensor]] = field(default_factory=list)
    longest: int = 0


class _Survey(NamedTuple):
    """All but the buckets, on one device: of many jobs in one piece, or of one job in many."""

    jobs: Sequence[_Job]
    pieces: Sequence[Callable[[], Tensor]]
    frame: Frame
    sums: Sequence[Sums]
    body: Ruler


class Batches:
    """The work under way on the tensors whose first shard lies on the device `home`."""

    def __init__(self, ops: Ops, home: Hashable) -> None:
        self._ops, self._home = ops, home
        self._waiting: dict[Hashable, _Block] = {}
        self._reduced: list[_Job] = []
        self._outbox: list[Tensor] = []
        self._outbox_size = 0

    def measure(
        self, shards: Sequence[Tensor], dtype: str, axis: int | None, given: Given
    ) -> list[Reading]:
        ops, shape = self._ops, tuple(shards[0].shape)
        if not (size := math.prod(shape)):
            return [Reading(dtype, blank_row().tobytes()) for _ in shards]
        jobs = [_Job(Reading(dtype), ops.device_of(each), shape, given) for each in shards]
        with ops.on(self._home):
            if size > BLOCK:
                pairs = zip(jobs, shards, strict=True)
                self._count([self._survey_pieces(job, shard, axis) for job, shard in pairs])
            else:
                copied = [copies.copy(ops, shard, axis) for shard in shards]
                for job, (_, units) in zip(jobs, copied, strict=True):
                    self._post_units(job, units, axis)
                self._wait(jobs, [row for row, _ in copied])
        return [job.reading for job in jobs]

    def change(self, shards: Sequence[Tensor], kept: Sequence[Kept], dtype: str) -> list[Reading]:
        jobs = [_Job(Reading(dtype), each.device, each.sample_shape, Given()) for each in kept]
        with self._ops.on(self._home):
            pairs = zip(shards, kept, strict=True)
            self._wait(jobs, [copies.difference(self._ops, *pair, dtype) for pair in pairs])
        return [job.reading for job in jobs]

    def collect(self) -> None:
        with self._ops.on(self._home):
            while self._waiting:
                self._reduce(self._waiting.popitem()[1])
            if not (jobs := self._reduced):
                return
            numbers = self._ops.download(self._outbox).astype(np.float64)
        results = [numbers[job.results].reshape(-1, RESULT_COLUMNS) for job in jobs]
        starts = np.array([0, *accumulate(map(len, results[:-1]))])
        sizes = np.array([math.prod(job.shape) for job in jobs])
        rows = reduction.to_rows(np.concatenate(results), starts, sizes)
        for job, row, whole in zip(jobs, rows, finite_count(rows) == sizes, strict=True):
            job.reading.row = row.tobytes()
            if job.units and whole and np.isfinite(numbers[job.units]).all():
                job.reading.units = numbers[job.units].tobytes()

    def _wait(self, jobs: Sequence[_Job], rows: Sequence[Tensor]) -> None:
        size = math.prod(jobs[0].shape)
        kind = copies.width_for(size), rows[0].dtype, *(job.device for job in jobs)
        block = self._waiting.get(kind) or _Block()
        if len(block.jobs) >= self._block_shape(max(block.longest, size))[0]:
            self._reduce(block)  # if memory runs out, the block goes on waiting
            block = _Block()
        block.jobs.append(jobs)
        block.rows.append(rows)
        block.longest = max(block.longest, size)
        self._waiting[kind] = block

    def _block_shape(self, longest: int) -> tuple[int, int]:
        """A few fixed shapes where each costs a compilation, and otherwise a tight fit."""
        if self._ops.compiles:
            width = copies.width_for(longest)
            return min(max(BLOCK // width, 1), MOST_ROWS), width
        width = max(-(-longest // TALLY_GROUP), 1) * TALLY_GROUP
        return max(BLOCK // width, 1), width

    def _reduce(self, block: _Block) -> None:
        shape = self._block_shape(block.longest)
        by_shard = zip(zip(*block.jobs, strict=True), zip(*block.rows, strict=True), strict=True)
        self._count([self._survey_block(jobs, rows, *shape) for jobs, rows in by_shard])

    def _survey_block(
        self, jobs: Sequence[_Job], rows: Sequence[Tensor], height: int, width: int
    ) -> _Survey:
        ops = self._ops
        spare = height - len(jobs) if ops.compiles else 0
        block = ops.stack([*rows, *[rows[0]] * spare], width)
        positions, given = self._upload([*jobs, *[jobs[0]] * spare], block.dtype)
        frame, sums, body = ops.compile(reduction.survey)(block, positions, given)
        return _Survey(jobs, [lambda: block], frame, [sums], body)

    def _survey_pieces(self, job: _Job, tensor: Tensor, axis: int | None) -> _Survey:
        ops, stage = self._ops, self._ops.compile
        probe, units = copies.glance(ops, tensor, axis)
        self._post_units(job, units, axis)
        positions, given = self._upload([job], probe.dtype)
        pieces = ops.pieces(tensor, BLOCK)
        lows, highs = zip(*(stage(reduction.find_extremes)(each()) for each in pieces), strict=True)
        frame = stage(reduction.find_frame)(*self._range(lows, highs), probe, positions)
        sums = [stage(reduction.find_sums)(each(), frame) for each in pieces]
        whole = Sums(*map(self._sum, zip(*sums, strict=True)))
        limit = stage(reduction.find_limit)(whole)
        bulks = (stage(reduction.find_bulk)(each(), limit) for each in pieces)
        lows, highs, inside = zip(*bulks, strict=True)
        bulk = Bulk(*self._range(lows, highs), self._sum(inside))
        body = stage(reduction.find_body)(frame, whole, bulk, given)
        return _Survey([job], pieces, frame, sums, body)

    def _range(self, lows: Sequence[Tensor], highs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Over the pieces. Joining them spares launches, but would be compiled for each number."""
        if (ops := self._ops).compiles:
            return reduce(ops.xp.minimum, lows), reduce(ops.xp.maximum, highs)
        return ops.least(ops.join(lows)), ops.most(ops.join(highs))

    def _sum(self, parts: Sequence[Tensor]) -> Tensor:
        if (ops := self._ops).compiles:
            return sum(parts[1:], parts[0])
        return ops.total(ops.join(parts), parts[0].dtype)

    def _count(self, surveys: Sequence[_Survey]) -> None:
        """Count into buckets, given a survey per shard, and post the results."""
        ops, bodies = self._ops, [survey.body for survey in surveys]
        if len(surveys) > 1:
            common = ops.compile(reduction.common_body)(ops.move(bodies, self._home))
            bodies = [ops.move(common, survey.jobs[0].device) for survey in surveys]
        for (jobs, pieces, frame, sums, _), body in zip(surveys, bodies, strict=True):
            start, size = self._outbox_size, len(pieces) * RESULT_COLUMNS
            for piece, its_sums in zip(pieces, sums, strict=True):
                result = ops.compile(reduction.find_result)(piece(), frame, its_sums, body)
                self._post(result, frame.least.shape[0] * RESULT_COLUMNS, jobs[0].device)
            for place, job in enumerate(jobs):
                job.results = slice(start + place * size, start + (place + 1) * size)
            self._reduced += jobs

    def _upload(self, jobs: Sequence[_Job], dtype: Any) -> list[Tensor]:
        """Each job's probe positions, and what is given of its body."""
        positions = np.stack([copies.padded_positions(job.shape) for job in jobs])
        with np.errstate(all="ignore"):
            given = np.array([job.given for job in jobs], "f8" if is_float64(dtype) else "f4")
        return [self._ops.move(each, jobs[0].device) for each in (positions, given)]

    def _post_units(self, job: _Job, units: Packed, axis: int | None) -> None:
        if axis is not None:
            job.units = self._post(units, 2 * job.shape[axis], job.device)

    def _post(self, packed: Packed, size: int, device: Hashable) -> slice:
        start = self._outbox_size
        if device != self._home:
            packed = self._ops.move(packed, self._home)
        self._ops.post(self._outbox, start, packed, size)
        self._outbox_size += size
        return slice(start, self._outbox_size)
