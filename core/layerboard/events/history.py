"""Following a run's event files, whoever wrote them, and keeping what is still current in them."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from layerboard.events import histograms, messages, records, table
from layerboard.events.files import event_files
from layerboard.events.messages import Event, HParamsData
from layerboard.events.summaries import HPARAMS_TAG, HParam
from layerboard.events.table import Model, Table
from layerboard.stats.reading import Array

# TensorFlow's codes for the types that a scalar or a histogram may have, with their list fields.
_TENSOR_TYPES = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    9: ("<i8", "int64_val"),
    19: ("<f2", "half_val"),
}
_MOST_FILLED_IN = 1 << 16
_MALFORMED = (
    DecodeError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    zlib.error,
    RecursionError,
)


class Point(NamedTuple):
    step: int
    wall_time: float
    value: Any
    file: str


class History:
    """The contents of a run folder, or of one event file. `update` reads what is new.

    With `with_histograms` off, the histograms of sampled steps, which are most of the bytes, are
    not parsed; `histogram_records` says where they are.
    """

    def __init__(self, path: str, with_histograms: bool = True) -> None:
        self.path = path
        self._with_histograms = with_histograms
        self._reset()

    def _reset(self) -> None:
        self.model = Model()
        self.hparams: dict[str, HParam] = {}
        self.scalars: dict[str, list[Point]] = defaultdict(list)
        self.histograms: dict[str, list[Point]] = defaultdict(list)
        # Each value is the offset of a record in the point's file.
        self.histogram_records: list[Point] = []
        self.damage: list[str] = []
        self._unfinished: dict[str, str] = {}
        self._tables: dict[str, list[Point]] = defaultdict(list)
        self._offsets: dict[str, int] = {}
        # A writer may give a tag's metadata with its first value only.
        self._plugins: dict[str, tuple[str, bytes]] = {}

    @property
    def skipped(self) -> list[str]:
        return [*self.damage, *self._unfinished.values()]

    @property
    def samples(self) -> list[Table]:
        """The tables of the sampled steps, in the order in which they were written."""
        points = [*self._tables.get(table.FINAL_TAG, ()), *self._tables.get(table.TABLE_TAG, ())]
        return [point.value for point in sorted(points, key=lambda point: point.step)]

    @property
    def lone_rows(self) -> list[Table]:
        """The statistics that came with single histograms."""
        sampled = (table.TABLE_TAG, table.FINAL_TAG)
        return [
            p.value for tag, points in self._tables.items() if tag not in sampled for p in points
        ]

    def update(self, progress: Callable[[int], None] | None = None) -> bool:
        """Read on, telling `progress` of the bytes read. Returns whether anything changed."""
        files = event_files(self.path) or [self.path]
        before = dict(self._offsets)
        if not before.keys() <= set(files):
            self._reset()
        for path in files:
            try:
                with open(path, "rb") as file:
                    self._read_file(path, file, progress)
            except (FileNotFoundError, IsADirectoryError):
                continue
        return self._offsets != before

    def _read_file(self, path: str, file: BinaryIO, progress: Callable[[int], None] | None) -> None:
        self._unfinished.pop(path, None)
        for found in records.scan(file, self._offsets.setdefault(path, 0)):
            if isinstance(found, records.Gap):
                note = f"{path}: skipped bytes {found.start:,} to {found.end:,}: {found.reason}"
                if found.unfinished:
                    self._unfinished[path] = note
                    break
                self.damage.append(note)
            else:
                try:
                    self._read_event(path, found)
                except _MALFORMED as error:
                    self.damage.append(
                        f"{path}: skipped the record at byte {found.start:,}: {error}"
                    )
            self._offsets[path] = found.end
            if progress:
                progress(found.end - found.start)

    def _read_event(self, path: str, record: records.Record) -> None:
        if record.payload.startswith(histograms.SAMPLE_MARK):
            step, wall_time = histograms.time_of_sample(record.payload)
            self.histogram_records.append(Point(step, wall_time, record.start, path))
            if not self._with_histograms:
                return
        event = Event.FromString(record.payload)
        step, wall_time = event.step, event.wall_time
        if event.session_log.status == messages.SESSION_START:
            self._abandon_from(step)
        for value in event.summary.value:
            tag = value.tag.decode(errors="backslashreplace")
            if decoded := self._decode(tag, value, step, wall_time):
                _append(decoded[0][tag], Point(step, wall_time, decoded[1], path))

    def _decode(
        self, tag: str, value: Any, step: int, wall_time: float
    ) -> tuple[dict[str, list[Point]], Any] | None:
        """A value's content, and the collection in which it belongs."""
        if value.HasField("simple_value"):
            return self.scalars, value.simple_value
        if value.HasField("histo"):
            return self.histograms, histograms.from_legacy(value.histo)
        if value.HasField("metadata"):
            described = value.metadata.plugin_data
            self._plugins[tag] = described.plugin_name, described.content
        plugin, content = self._plugins.get(tag, ("", b""))
        if plugin == "histograms":
            return self.histograms, numbers_in(value.tensor).reshape(-1, 3)
        if plugin == "scalars":
            return self.scalars, numbers_in(value.tensor).item()
        if plugin == table.PLUGIN:
            decoded = table.decode(tag, content, value.tensor.string_val, step, wall_time)
            if isinstance(decoded, Table):
                return self._tables, decoded
            self.model = decoded
        elif tag == HPARAMS_TAG:
            for entry in HParamsData.FromString(content).session_start_info.hparams:
                self.hparams.update((entry.key, each) for _, each in entry.value.ListFields())
        return None

    def _abandon_from(self, step: int) -> None:
        collections = (self.scalars, self.histograms, self._tables)
        for points in (self.histogram_records, *(p for each in collections for p in each.values())):
            points[:] = [point for point in points if point.step < step]


def numbers_in(tensor: Any) -> Array:
    """The values of a `TensorProto`, flat, as float64s."""
    if tensor.dtype not in _TENSOR_TYPES:
        raise ValueError(f"it holds a tensor of unknown type {tensor.dtype}")
    dtype, field = _TENSOR_TYPES[tensor.dtype]
    if content := tensor.tensor_content:
        with np.errstate(invalid="ignore"):
            return np.frombuffer(content, dtype).astype(np.float64)
    listed = np.array(getattr(tensor, field))
    if field == "half_val":
        listed = listed.astype("<u2").view(dtype)
    # A list may stop early: its last value, or else zero, fills the rest.
    missing = math.prod(each.size for each in tensor.tensor_shape.dim) - len(listed)
    if not 0 <= missing <= _MOST_FILLED_IN:
        raise ValueError("its tensor's shape does not match its values")
    return np.append(listed, np.full(missing, listed[-1] if len(listed) else 0)).astype(np.float64)


def _append(points: list[Point], point: Point) -> None:
    # A restart that left no mark: as in TensorBoard, the newer file takes over from its step.
    if points and points[-1].file != point.file and points[-1].step >= point.step:
        points[:] = [each for each in points if each.step < point.step]
    points.append(point)
