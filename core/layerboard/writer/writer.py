"""`Writer`: TensorBoard logging with nothing but NumPy."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from layerboard import tensors
from layerboard.format import codec, histograms, summaries
from layerboard.format.hparams import HParam, flatten_hparams
from layerboard.format.messages import Summary
from layerboard.model.names import text_of, utf8
from layerboard.notices import Notices
from layerboard.stats.reading import stack, stored_rows
from layerboard.storage import files
from layerboard.storage.off import Discard, is_switched_off
from layerboard.storage.sink import Destination, open_sink
from layerboard.writer.charts import Charts
from layerboard.writer.entries import Entries
from layerboard.writer.internals import BorrowedMethods
from layerboard.writer.media import MediaMethods


class Writer(MediaMethods, BorrowedMethods):
    """Adds a new event file to `logdir`, and takes the place of a `SummaryWriter`.

    It is safe to share between threads. Data is on disk within a few seconds, and when the process
    exits. Values may be numbers, lists, NumPy arrays or any framework's tensors.

    Args:
        logdir, log_dir: The run's folder, which is made if need be, or a URL such as
            `s3://bucket/run`. By default it is `runs/<date>_<host><comment>`.
        start_step, purge_step: Marks a resume: readers hide what earlier files hold from this
            step on.
        strict: Raise when a write fails, instead of warning.
        enabled, write_to_disk: With False, or with `LAYERBOARD=off`, nothing is written.
        max_queue, flush_secs, filename_suffix: Accepted, and change nothing.

    Example:
        >>> with Writer("logs/run") as writer:
        ...     writer.add_scalar("loss", 0.3, 10)
    """

    def __init__(
        self,
        logdir: "str | os.PathLike[str] | None" = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        log_dir: "str | os.PathLike[str] | None" = None,
        *,
        start_step: int | None = None,
        strict: bool = False,
        enabled: bool = True,
    ) -> None:
        given = _either(logdir=logdir, log_dir=log_dir)
        if given is None:
            given = f"runs/{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
        folder, notices = files.checked_folder(given), Notices(strict)
        first = _either(start_step=start_step, purge_step=purge_step)
        resume_at = None if first is None else tensors.as_step(first, "start_step")
        is_on = enabled and write_to_disk and not is_switched_off()
        self._write_to(open_sink(folder, resume_at, notices) if is_on else Discard(folder), notices)
        self.logdir = self.log_dir = folder

    def _write_to(self, destination: Destination, notices: Notices) -> None:
        self._entries = Entries(destination, notices)
        self._charts = Charts(self._entries)
        self._written_hparams: dict[str, HParam] | None = None

    def get_logdir(self) -> str:
        return self._entries.destination.folder

    def _get_file_writer(self) -> "Writer":
        """Subclasses of the stock writers call `add_summary` on this, or on `file_writer`."""
        return self

    file_writer = property(_get_file_writer)

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
        display_name: str = "",
        summary_description: str = "",
    ) -> None:
        """Log one number as a float32, the only width that both of TensorBoard's readers show.

        The last four arguments are there for `SummaryWriter`'s callers, and change nothing.
        """
        if self._entries.takes(tag):
            encode = partial(summaries.scalars, {tag: tensors.as_number(scalar_value, tag)})
            self._entries.add_as("scalar", tag, encode, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log each value as `main_tag/name`. They share one chart in the Custom Scalars tab."""
        if not self._entries.takes(main_tag):
            return
        values = {f"{main_tag}/{name}": each for name, each in tag_scalar_dict.items()}
        for tag, value in values.items():
            self.add_scalar(tag, value, global_step, walltime)
        self._charts.group(main_tag, values)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log the distribution and statistics of `values`. NaN and infinity are counted apart.

        About 32 buckets follow the body of the distribution, unless `bins` gives a number of even
        buckets or their edges. `max_bins` joins neighbours until no more than that are left.
        """
        if not self._entries.takes(tag):
            return
        most = None if max_bins is None else tensors.as_step(max_bins, "max_bins")
        if most is not None and most < 1:
            raise ValueError(f"max_bins must be at least 1, not {max_bins!r}")
        reading = tensors.measure_any(values, tag)
        measured = stack([reading])
        chosen = None
        if bins is not None and not isinstance(bins, str):
            chosen = histograms.with_bins(tensors.as_array(values, tag), bins)
        if most:
            chosen = histograms.joined(
                histograms.of_row(measured) if chosen is None else chosen, most
            )

        def encode() -> bytes:
            statistics = codec.encode_row(tag, stored_rows([reading], measured))
            if chosen is None:
                return histograms.encode_rows([tag], measured) + statistics
            return (histograms.encode(tag, chosen) if len(chosen) else b"") + statistics

        size = 1000 + (0 if chosen is None else chosen.nbytes)
        self._entries.add_as("histogram", tag, encode, global_step, walltime, size)

    def add_text(
        self,
        tag: str,
        text_string: str,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log text, which TensorBoard renders as Markdown."""
        if not isinstance(text_string, str):
            raise TypeError(f"{tag!r} needs a str, not {type(text_string).__name__}: pass str(it)")
        if self._entries.takes(tag):
            if self._entries.has_other_kind(tag, "text"):
                tag += "/text_summary"  # where the stock writers put all text
            summary = summaries.text(tag, text_string)
            self._entries.add_as("text", tag, summary, global_step, walltime)

    def add_custom_scalars(self, layout: summaries.Charts) -> None:
        """Lay out the Custom Scalars tab: `{category: {title: ["Multiline", tags]}}`."""
        self._charts.add(layout)

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def add_hparams(
        self,
        hparam_dict: Any,
        metric_dict: Mapping[str, Any] | None = None,
        hparam_domain_discrete: object = None,
        run_name: str | int | None = None,
        global_step: int | None = None,
        name: str | None = None,
    ) -> None:
        """Log this run's hyperparameters. Every scalar of the run is one of its metrics.

        `metric_dict` is logged as scalars. A later call with other values and with metrics is
        another trial, and gets a run of its own inside this one, named `run_name` or `name`.
        """
        entries, values = self._entries, flatten_hparams(hparam_dict)
        if not entries.destination.writes:
            return
        if isinstance(hparam_domain_discrete, str):  # tensorboardX's order is name, global_step
            name = hparam_domain_discrete
        if isinstance(run_name, int):
            run_name, global_step = None, run_name
        is_another = self._written_hparams not in (None, values)
        if is_another and metric_dict:
            folder = files.join(entries.settled_folder(), run_name or name or str(time.time()))
            with Writer(folder, strict=entries.notices.strict) as trial:
                trial.add_hparams(values, metric_dict, global_step=global_step)
            return
        if is_another:
            entries.notices.warn(
                "TensorBoard shows only the first hyperparameters logged in a run. Pass them "
                "all in one call, and give each trial a folder of its own."
            )
        for tag, value in (metric_dict or {}).items():
            self.add_scalar(tag, value, global_step)
        if values != self._written_hparams:
            self._written_hparams = values
            entries.add_essential("hparams", summaries.hparams(values))

    def add_summary(
        self, summary: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Log a TensorFlow `Summary`, serialized or not."""
        serialized = (
            summary.SerializeToString() if hasattr(summary, "SerializeToString") else summary
        )
        if hasattr(serialized, "numpy"):
            serialized = serialized.numpy()
        if isinstance(serialized, np.ndarray) and not serialized.ndim:
            serialized = serialized.item()
        try:
            parsed = Summary.FromString(serialized)
        except (TypeError, DecodeError) as error:
            raise ValueError(
                f"add_summary got a {type(summary).__name__} that is not a Summary. Pass the "
                "message, or the bytes that running a summary op returns."
            ) from error
        for value in parsed.value:
            value.tag = utf8(text_of(value.tag))
        self._entries.add(parsed.SerializeToString(), global_step, walltime)

    @contextlib.contextmanager
    def use_metadata(
        self, *, global_step: int | None = None, walltime: float | None = None
    ) -> Iterator["Writer"]:
        """Inside, these stand in for a missing step or time, as in tensorboardX."""
        entries = self._entries
        before = entries.default_step, entries.default_time
        entries.default_step, entries.default_time = global_step, walltime
        try:
            yield self
        finally:
            entries.default_step, entries.default_time = before

    def export_scalars_to_json(self, path: "str | os.PathLike[str]") -> None:
        """Write what `add_scalars` was given, as tensorboardX does: times, steps and values."""
        from layerboard.reading.history import History

        if not self._entries.destination.writes:
            return
        self.flush()
        history = History(folder := self.get_logdir(), with_histograms=False)
        history.update()
        series = {
            files.join(folder, tag): [[p.wall_time, p.step, p.value] for p in history.scalars[tag]]
            for tags in self._charts.groups.values()
            for tag in tags
        }
        with open(path, "w", encoding="utf-8") as file:
            json.dump(series, file)

    def flush(self) -> None:
        """Wait until everything logged so far is in the file."""
        self._entries.destination.flush()

    def close(self) -> None:
        """Flush, and say if anything is missing. A later call simply adds to the same file."""
        self._entries.destination.close()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class SessionWriter(Writer):
    """A handle's `writer`, which adds to the file of its session instead of opening one."""

    def __init__(self, destination: Destination, notices: Notices) -> None:
        self._write_to(destination, notices)

    # A session picks its folder when training starts.
    logdir = log_dir = property(Writer.get_logdir)


def _either(**two: Any) -> Any:
    """The value of an argument that has two names."""
    first, second = two.values()
    if first is not None and second is not None:
        raise TypeError(f"{' and '.join(two)} mean the same: pass only one")
    return second if first is None else first
