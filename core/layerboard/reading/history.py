"""Following a run's event files, whoever wrote them, and keeping what is still current in them."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from layerboard.format import codec, histograms, messages, records
from layerboard.format.histograms import SAMPLE_MARK, Batch
from layerboard.format.hparams import HParam
from layerboard.format.messages import Event, HParamsData
from layerboard.format.summaries import HPARAMS_TAG
from layerboard.model.arrays import Array
from layerboard.model.names import text_of
from layerboard.model.tables import Model, Table
from layerboard.reading.overlaps import Point, joined
from layerboard.storage import files
from layerboard.storage.live import stem_of

# TensorFlow's codes for the types that a scalar or a histogram may have, with their list fields.
_TENSOR_TYPES = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    9: ("<i8", "int64_val"),
    19: ("<f2", "half_val"),
}
_MOST_FILLED_IN = 1 << 12


class History:
    """The contents of a run folder, or of one event file. `update` reads what is new.

    The histograms of sampled steps are most of the bytes. With `with_histograms` they are kept in
    `batches`. Otherwise they are passed over, and `sample_histograms` fetches one step's.
    """

    def __init__(self, path: str, with_histograms: bool = True) -> None:
        self.path = path
        self._with_histograms = with_histograms
        self._reset()

    def _reset(self) -> None:
        self.model = Model()
        self.hparams: dict[str, HParam] = {}
        self._scalars: dict[str, list[Point]] = defaultdict(list)
        self._histograms: dict[str, list[Point]] = defaultdict(list)
        self.batches: list[Point] = []
        # Each value is the offset of a record in the point's file.
        self.histogram_records: list[Point] = []
        self._tables: dict[str, list[Point]] = defaultdict(list)
        self._lone_rows: dict[str, list[Point]] = defaultdict(list)
        # The user's series as they are shown. The histograms are those logged one by one.
        self.scalars: dict[str, list[Point]] = self._scalars
        self.histograms: dict[str, list[Point]] = self._histograms
        self._shown_rows: dict[str, list[Point]] = self._lone_rows
        # The tags in which a writer began at or before the step that another had reached.
        self._overlapping: set[str] = set()
        # By tag, how many points a restart has replaced.
        self._replaced: dict[str, int] = {}
        self._replaced_samples = 0
        self._resumes: list[str] = []
        self._overruled: list[str] = []
        self._highest_step = -math.inf
        self._damage: list[str] = []
        # What is wrong at the end of each file. It is read again if the file grows.
        self._endings: dict[str, records.Gap] = {}
        self._offsets: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        # The last file with a resume mark.
        self._resumed_in = ""
        self._listed: dict[str, int] = {}
        # A writer may give a tag's metadata with its first value only.
        self._plugins: dict[str, tuple[str, bytes]] = {}

    @property
    def damage(self) -> list[str]:
        """What was skipped, but for a last record that a live writer may yet finish."""
        endings = self._endings.items()
        return self._damage + [_note(path, gap) for path, gap in endings if not gap.unfinished]

    @property
    def unread(self) -> list[str]:
        return self._damage + [_note(path, gap) for path, gap in self._endings.items()]

    @property
    def warnings(self) -> list[str]:
        return self.damage + self._hidden()

    @property
    def skipped(self) -> list[str]:
        return self.unread + self._hidden()

    @property
    def notes(self) -> list[str]:
        """What is ordinary, yet explains the series: resumes, and writers that were joined."""
        tags = self._scalars.keys() | self._histograms.keys()
        kept_whole = (self._overlapping & tags) - self._replaced.keys()
        if not kept_whole:
            return list(self._resumes)
        overlap = (
            f"{self.path}: several writers logged {_listed(kept_whole)} out of order. All the "
            "points are kept here, but TensorBoard hides those that a newer writer went back over."
        )
        return [*self._resumes, overlap]

    @property
    def samples(self) -> list[Table]:
        """The tables of the sampled steps, in the order in which they were written."""
        points = [*self._tables.get(codec.FINAL_TAG, ()), *self._tables.get(codec.TABLE_TAG, ())]
        return [point.value for point in sorted(points, key=lambda point: point.step)]

    @property
    def lone_rows(self) -> list[Table]:
        """The statistics that came with single histograms."""
        return [point.value for points in self._shown_rows.values() for point in points]

    def update(self, progress: Callable[[int], None] | None = None) -> bool:
        """Read on, telling `progress` of the bytes read. Returns whether anything changed."""
        sizes = files.run_files(self.path)
        before = dict(self._offsets)
        rewritten = any(sizes.get(path, -1) < offset for path, offset in before.items())
        # A resume also hides what arrives late from before it, as from a job that was cut off.
        rewritten |= any(
            path < self._resumed_in for path, _ in sizes.items() - self._listed.items()
        )
        if rewritten:
            self._reset()
        self._listed = sizes
        for path, size in sizes.items():
            if size == self._sizes.get(path):
                continue
            self._endings.pop(path, None)
            start = self._offsets.setdefault(path, 0)
            try:
                with files.open_file(path) as file:
                    self._read_file(path, file, start, progress)
                self._sizes[path] = size
            except OSError as error:
                reason = f"the file could not be read ({error})"
                self._endings[path] = records.Gap(self._offsets[path], size, reason)
        if changed := rewritten or self._offsets != before:
            self._join_writers()
        return changed

    def sample_histograms(self, point: Point) -> Batch:
        """The histograms at one of `histogram_records`."""
        with files.open_file(point.file) as file:
            found = next(records.scan(file, point.value), None)
        if isinstance(found, records.Record):
            with contextlib.suppress(DecodeError):
                return Batch(found.payload)
        raise ValueError(f"{point.file}: the record at byte {point.value:,} is damaged")

    def _hidden(self) -> list[str]:
        """What was read but is not shown, though no resume had abandoned it."""
        parts = [_counted(self._replaced_samples, "sampled step")] if self._replaced_samples else []
        if replaced := self._replaced:
            parts.append(f"{_counted(sum(replaced.values()), 'point')} of {_listed(replaced)}")
        restart = (
            f"{self.path}: a newer writer logged the same steps again, which hides "
            f"{' and '.join(parts)}. Read the older event file by itself to see them, and give "
            "each run a folder of its own."
        )
        return [restart, *self._overruled] if parts else self._overruled

    def _read_file(
        self, path: str, file: BinaryIO, start: int, progress: Callable[[int], None] | None
    ) -> None:
        for found in records.scan(file, start, None if self._with_histograms else SAMPLE_MARK):
            if gap := self._endings.pop(path, None):
                self._damage.append(_note(path, gap))
                self._offsets[path] = gap.end
            if isinstance(found, records.Gap):
                self._endings[path] = found
            else:
                try:
                    self._read_event(path, found)
                except Exception as error:  # a record can be malformed in any way
                    where = f"{path}: skipped the record at byte {found.start:,}"
                    self._damage.append(f"{where}: {error}")
                self._offsets[path] = found.end
            if progress:
                progress(found.end - found.start)

    def _read_event(self, path: str, record: records.Record) -> None:
        if record.payload.startswith(SAMPLE_MARK):
            step, wall_time = histograms.time_of_sample(record.payload)
            if self._with_histograms:
                self._add_sample(self.batches, Point(step, wall_time, Batch(record.payload), path))
            self._add_sample(self.histogram_records, Point(step, wall_time, record.start, path))
            return
        event = Event.FromString(record.payload)
        step, wall_time = event.step, event.wall_time
        if event.HasField("session_log") and event.session_log.status == messages.SESSION_START:
            self._resumed_in = path
            self._abandon_from(step, wall_time)
        latest = None
        for value in event.summary.value:
            tag = text_of(value.tag)
            if decoded := self._decode(tag, value, step, wall_time, latest):
                collection, content = decoded
                point = Point(step, wall_time, content, path)
                if collection is self._tables:
                    latest, replaced = content, self._add_sample(collection[tag], point)
                    self._replaced_samples += replaced if tag == codec.TABLE_TAG else 0
                else:
                    latest = None
                    if _goes_back(collection[tag], point):
                        self._overlapping.add(tag)
                    self._add(collection[tag], point)

    def _decode(
        self, tag: str, value: Any, step: int, wall_time: float, latest: Table | None
    ) -> tuple[dict[str, list[Point]], Any] | None:
        """A value's content, and the collection in which it belongs."""
        if value.HasField("simple_value"):
            return self._scalars, value.simple_value
        if value.HasField("histo"):
            return self._histograms, histograms.from_legacy(value.histo)
        if value.HasField("metadata"):
            described = value.metadata.plugin_data
            self._plugins[tag] = described.plugin_name, described.content
        plugin, content = self._plugins.get(tag, ("", b""))
        if plugin == "histograms":
            return self._histograms, numbers_in(value.tensor).reshape(-1, 3)
        if plugin == "scalars":
            return self._scalars, numbers_in(value.tensor).item()
        if plugin in codec.PLUGINS:
            decoded = codec.decode(tag, content, value.tensor.string_val, step, wall_time, latest)
            if isinstance(decoded, Table):
                # A table is judged against the layers of its time, as it was live.
                decoded.model = self.model if self.model.layers else None
                return self._lone_rows if content == codec.ROW else self._tables, decoded
            self.model = decoded or self.model
        elif tag == HPARAMS_TAG:
            for entry in HParamsData.FromString(content).session_start_info.hparams:
                self.hparams.update((entry.key, each) for _, each in entry.value.ListFields())
        return None

    def _add_sample(self, points: list[Point], point: Point) -> int:
        """Returns how many it replaces. Samples describe one training, so the newer takes over."""
        replaced = _cut(points, point.step) if _goes_back(points, point) else []
        self._add(points, point)
        return len(replaced)

    def _add(self, points: list[Point], point: Point) -> None:
        points.append(point)
        if point.step > self._highest_step:
            self._highest_step = point.step

    def _abandon_from(self, step: int, wall_time: float) -> None:
        if step > self._highest_step:
            return
        self._highest_step = step - 1
        counted = [*self._scalars.values(), *self._histograms.values()]
        counted.append(self._tables[codec.TABLE_TAG])
        abandoned = [point for points in counted for point in _cut(points, step)]
        others = (*self._tables.values(), *self._lone_rows.values())
        for points in (self.batches, self.histogram_records, *others):
            _cut(points, step)
        resume = f"{self.path}: a resume at step {step:,}"
        if late := sum(point.wall_time > wall_time for point in abandoned):
            self._overruled.append(
                f"{resume} hides {_counted(late, 'point')} that an older writer logged after it. "
                "Read that event file by itself to see them, and give each job a folder of its own."
            )
        elif abandoned:
            last = max(point.step for point in abandoned)
            replaced = _counted(len(abandoned), "earlier point")
            self._resumes.append(f"{resume} replaces {replaced}, up to step {last:,}.")

    def _join_writers(self) -> None:
        self._replaced = {}
        self.scalars, self.histograms = self._shown(self._scalars), self._shown(self._histograms)
        self._shown_rows = self._shown(self._lone_rows, is_counted=False)

    def _shown(
        self, logged: dict[str, list[Point]], is_counted: bool = True
    ) -> dict[str, list[Point]]:
        shown = defaultdict(list, logged)
        for tag in self._overlapping & logged.keys():
            shown[tag] = joined(logged[tag])
            if is_counted and (replaced := len(logged[tag]) - len(shown[tag])):
                self._replaced[tag] = replaced
        return shown


def numbers_in(tensor: Any) -> Array:
    """The values of a `TensorProto`, flat, as float64s."""
    if tensor.dtype not in _TENSOR_TYPES:
        raise ValueError(f"it holds a tensor of unknown type {tensor.dtype}")
    dtype, field = _TENSOR_TYPES[tensor.dtype]
    if content := tensor.tensor_content:
        return histograms.widened(content, dtype)
    listed = np.array(getattr(tensor, field)[:])
    if field == "half_val":
        listed = listed.astype("<u2").view(dtype)
    # A list may stop early: its last value, or else zero, fills the rest.
    missing = math.prod(each.size for each in tensor.tensor_shape.dim) - len(listed)
    if not 0 <= missing <= _MOST_FILLED_IN:
        raise ValueError("its tensor's shape does not match its values")
    return np.append(listed, np.full(missing, listed[-1] if len(listed) else 0)).astype(np.float64)


def _goes_back(points: list[Point], point: Point) -> bool:
    """Whether `point` is at or before the step that another writer had reached."""
    if not points or (last := points[-1]).step < point.step:
        return False
    return stem_of(last.file) != stem_of(point.file)


def _cut(points: list[Point], step: int) -> list[Point]:
    """Remove and return the points from `step` on."""
    removed = [point for point in points if point.step >= step]
    if removed:
        points[:] = [point for point in points if point.step < step]
    return removed


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _listed(tags: Collection[str]) -> str:
    more = f" and {_counted(len(tags) - 1, 'more tag')}" if len(tags) > 1 else ""
    return repr(min(tags)) + more


def _note(path: str, gap: records.Gap) -> str:
    return f"{path}: skipped bytes {gap.start:,} to {gap.end:,}: {gap.reason}"
