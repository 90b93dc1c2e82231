"""Histograms as TensorBoard stores them: a `[k, 3]` tensor of left edge, right edge and count."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from layerboard.events import messages, summaries
from layerboard.events.messages import Event, Value, field_header, utf8
from layerboard.stats.reading import BUCKETS, Array, edges, finite_count

# Starts the event that holds a sample's histograms, so a reader can pass over it unparsed.
SAMPLE_MARK: bytes = Event(source_metadata={"writer": "layerboard"}).SerializeToString()

_VALUE_FIELD, _TENSOR_FIELD, _CONTENT_FIELD = 1, 8, 4
_PLAIN_BUCKET_BYTES = 12
# The wall time with its field number, and the step's field number.
_BYTES_BEFORE_STEP = 10


def sample_event(step: int, wall_time: float, tags: Sequence[str], rows: Array) -> bytes:
    return SAMPLE_MARK + summaries.event(step, wall_time, encode_rows(tags, rows))


def time_of_sample(payload: bytes) -> tuple[int, float]:
    """The step and wall time of a sample's event, read without parsing its histograms."""
    end = len(SAMPLE_MARK) + _BYTES_BEFORE_STEP
    while payload[end] & 0x80:  # the step is a varint
        end += 1
    event = Event.FromString(payload[: end + 1])
    return event.step, event.wall_time


def encode_rows(tags: Sequence[str], rows: Array) -> bytes:
    """A summary with the histogram of each row that has a finite value."""
    exact, first, last = _triples(rows)
    with np.errstate(over="ignore"):
        compact = exact.astype(np.float32)
    # float32 halves the size, and serves unless it would merge edges or make one infinite.
    body = compact[:, 1:-1]
    apart = (body[..., 0] < body[..., 1]).all(axis=1) | (rows["min"] == rows["max"])
    fits = apart & np.isfinite(compact[:, 0, 0]) & np.isfinite(compact[:, -1, 1])

    data, pieces = compact.tobytes(), []
    starts = (np.arange(len(rows)) * BUCKETS + first) * _PLAIN_BUCKET_BYTES
    sizes = np.where(finite_count(rows) > 0, last - first, 0)
    for row, (tag, start, size, plain) in enumerate(
        zip(tags, starts.tolist(), sizes.tolist(), fits.tolist(), strict=True)
    ):
        if size and plain:
            pieces.append(_prefix(tag, size, 4))
            pieces.append(data[start : start + size * _PLAIN_BUCKET_BYTES])
        elif size:
            pieces.append(encode(tag, exact[row, first[row] : last[row]]))
    return b"".join(pieces)


def encode(tag: str, triples: Array) -> bytes:
    return _prefix(tag, len(triples), triples.itemsize) + triples.tobytes()


def from_legacy(histogram: Any) -> Array:
    """The triples of a `HistogramProto`, which has right edges only, and often empty ends."""
    counts, limits = np.array(histogram.bucket), np.array(histogram.bucket_limit)
    filled = np.flatnonzero(counts)
    if len(counts) != len(limits) or not len(filled):
        return np.zeros((0, 3))
    inner = limits[filled[0] : filled[-1]]
    left, right = [histogram.min, *inner], [*inner, histogram.max]
    return np.stack([left, right, counts[filled[0] : filled[-1] + 1]], axis=1)


def _triples(rows: Array) -> tuple[Array, Array, Array]:
    """Each row's buckets, and the range of them that is left without the tails of no width."""
    bounds = edges(rows)
    triples = np.empty((len(rows), BUCKETS, 3))
    triples[..., 0], triples[..., 1] = bounds[:, :-1], bounds[:, 1:]
    counts = triples[..., 2]
    counts[:] = rows["buckets"]
    no_lower, no_upper = rows["low"] == rows["min"], rows["high"] == rows["max"]
    counts[:, 1] += no_lower * counts[:, 0]
    counts[:, -2] += no_upper * counts[:, -1]
    first, last = no_lower.astype(np.intp), BUCKETS - no_upper.astype(np.intp)
    constant = rows["min"] == rows["max"]
    counts[constant, 1], last[constant] = finite_count(rows)[constant], 2
    return triples, first, last


@lru_cache(maxsize=1 << 16)
def _prefix(tag: str, buckets: int, width: int) -> bytes:
    """All of a histogram's summary but its numbers, which come last. Far faster than a message."""
    dtype = messages.FLOAT32 if width == 4 else messages.FLOAT64
    shape = {"dim": [{"size": buckets}, {"size": 3}]}
    size = buckets * 3 * width
    tensor: bytes = Value(tensor={"dtype": dtype, "tensor_shape": shape}).tensor.SerializeToString()
    tensor += field_header(_CONTENT_FIELD, size)
    value: bytes = Value(
        tag=utf8(tag), metadata=summaries.metadata("histograms")
    ).SerializeToString()
    value += field_header(_TENSOR_FIELD, len(tensor) + size) + tensor
    return field_header(_VALUE_FIELD, len(value) + size) + value
