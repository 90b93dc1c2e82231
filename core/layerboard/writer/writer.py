"""`Writer`: TensorBoard logging with nothing but NumPy."""

import contextlib
import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from layerboard import tensors
from layerboard.format import codec, histograms, images, summaries
from layerboard.format.hparams import HParam, flatten_hparams
from layerboard.format.messages import Summary
from layerboard.model.names import text_of, utf8
from layerboard.notices import Notices
from layerboard.stats.reading import stack, stored_rows
from layerboard.storage import files
from layerboard.storage.off import Discard, is_switched_off
from layerboard.storage.sink import Destination, open_sink
from layerboard.writer import internals, media
from layerboard.writer.projector import Embedding


def _borrowed(name: str) -> Callable[..., None]:
    def method(self: "Writer", *args: Any, **kwargs: Any) -> None:
        self._call_stock(name, args, kwargs)

    method.__name__, method.__doc__ = name, f"`SummaryWriter.{name}`, writing to this file."
    return method


class Writer:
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

    def _write_to(self, destination: Destination, notices: Notices) -> None:
        self._sink, self._notices = destination, notices
        self._is_off = isinstance(destination, Discard)
        self._hparams: dict[str, HParam] | None = None
        self._kinds: dict[str, str] = {}
        # The tags that share each chart of `add_scalars`, and the user's own charts.
        self._groups: dict[str, list[str]] = {}
        self._charts: summaries.Charts = {}
        self._default_step: int | None = None
        self._default_time: float | None = None

    @property
    def logdir(self) -> str:
        return self._sink.folder

    log_dir = logdir

    def get_logdir(self) -> str:
        return self.logdir

    @property
    def file_writer(self) -> "Writer":
        """For code that calls `writer.file_writer.add_summary`."""
        return self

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
        values = {_checked_tag(tag): tensors.as_number(scalar_value, tag)}
        if self._claims(tag, "scalar"):
            self._add(lambda: summaries.scalars(values), global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log each value as `main_tag/name`. They share one chart in the Custom Scalars tab."""
        values = {f"{_checked_tag(main_tag)}/{key}": each for key, each in tag_scalar_dict.items()}
        for tag, value in values.items():
            self.add_scalar(tag, value, global_step, walltime)
        group = self._groups.setdefault(main_tag, [])
        if new := [tag for tag in values if tag not in group]:
            group += new
            self._write_charts()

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
        _checked_tag(tag)
        if self._is_off:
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

        if self._claims(tag, "histogram"):
            self._add(
                encode, global_step, walltime, 1000 + (0 if chosen is None else chosen.nbytes)
            )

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
        if self._claims(_checked_tag(tag), "text"):
            self._add_encoded(summaries.text(tag, text_string), global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Log an image of floats from 0 to 1, or of integers from 0 to 255.

        `dataformats` names the axes, such as `CHW`, `HWC` or `HW`. `N` makes a batch a grid.
        """
        if self._is_off:
            return
        pixels = images.to_pixels(tensors.as_array(img_tensor, _checked_tag(tag)), dataformats)
        height, width, channels = pixels.shape

        def encode() -> bytes:
            return summaries.image(tag, height, width, channels, images.encode_png(pixels))

        if self._claims(tag, "image"):
            self._add(encode, global_step, walltime, pixels.nbytes)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Log a batch or a list of images as one grid."""
        if isinstance(img_tensor, list) and "N" not in dataformats.upper():
            dataformats = f"N{dataformats}"
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: int | None = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Log a matplotlib figure, or a list of figures of one size."""
        figures = figure if isinstance(figure, list) else [figure]
        pixels = [media.rendered(each, close) for each in figures]
        self.add_image(tag, pixels, global_step, walltime, "NHWC")

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: int | None = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:
        """Log an animated GIF, with values as for `add_image`. It needs Pillow."""
        if not fps > 0:
            raise ValueError(f"fps must be above 0, not {fps!r}")
        if self._writes and self._claims(_checked_tag(tag), "image"):
            frames = media.frames_of(tensors.as_array(vid_tensor, tag), dataformats)
            height, width, channels = frames[0].shape
            summary = summaries.image(tag, height, width, channels, media.gif(frames, fps))
            self._add_encoded(summary, global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: int | None = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Log a mono or stereo clip, with values from -1 to 1."""
        if (rate := tensors.as_step(sample_rate, "sample_rate")) < 1:
            raise ValueError(f"sample_rate must be at least 1, not {sample_rate!r}")
        if self._writes and self._claims(_checked_tag(tag), "sound"):
            samples = media.samples_of(tensors.as_array(snd_tensor, tag))
            frames, channels = samples.shape
            summary = summaries.audio(tag, rate, channels, frames, media.wav(samples, rate))
            self._add_encoded(summary, global_step, walltime)

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: int | None = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """Log points for the Projector tab, with a label or an `NCHW` image for each."""
        if not self._writes:
            return
        pictures = None if label_img is None else tensors.as_array(label_img, "label_img")
        embedding = Embedding(tensors.as_array(mat, "mat"), metadata, metadata_header, pictures)
        tag, step = _checked_tag(tag), self._step(global_step)
        with self._notices.guard("write an embedding"):
            embedding.save(self._settled_folder(), tag, step)

    def add_custom_scalars(self, layout: summaries.Charts) -> None:
        """Lay out the Custom Scalars tab: `{category: {title: ["Multiline", tags]}}`."""
        summaries.custom_scalars(layout)  # a wrong one raises before it is kept
        merged = {name: {**self._charts.get(name, {}), **each} for name, each in layout.items()}
        if (charts := {**self._charts, **merged}) != self._charts:
            self._charts = charts
            self._write_charts()

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    add_graph = _borrowed("add_graph")
    add_histogram_raw = _borrowed("add_histogram_raw")
    add_image_with_boxes = _borrowed("add_image_with_boxes")
    add_mesh = _borrowed("add_mesh")
    add_onnx_graph = _borrowed("add_onnx_graph")
    add_openvino_graph = _borrowed("add_openvino_graph")
    add_pr_curve = _borrowed("add_pr_curve")
    add_pr_curve_raw = _borrowed("add_pr_curve_raw")
    add_tensor = _borrowed("add_tensor")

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
        values = flatten_hparams(hparam_dict)
        if isinstance(hparam_domain_discrete, str):  # tensorboardX's order is name, global_step
            name = hparam_domain_discrete
        if isinstance(run_name, int):
            run_name, global_step = None, run_name
        if metric_dict and self._hparams not in (None, values):
            if self._writes:
                folder = files.join(self._settled_folder(), run_name or name or str(time.time()))
                with Writer(folder, strict=self._notices.strict) as trial:
                    trial.add_hparams(values, metric_dict, global_step=global_step)
            return
        for tag, value in (metric_dict or {}).items():
            self.add_scalar(tag, value, global_step)
        if values != self._hparams:
            if self._hparams is not None:
                self._notices.warn(
                    "TensorBoard shows only the first hyperparameters logged in a run. Pass them "
                    "all in one call, and give each trial a folder of its own."
                )
            self._hparams = values
            payload = summaries.event(0, time.time(), summaries.hparams(values))
            self._sink.put(lambda: [payload], len(payload), essential="hparams")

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
        self._add_encoded(parsed.SerializeToString(), global_step, walltime)

    @contextlib.contextmanager
    def use_metadata(
        self, *, global_step: int | None = None, walltime: float | None = None
    ) -> Iterator["Writer"]:
        """Inside, these stand in for a missing step or time, as in tensorboardX."""
        before = self._default_step, self._default_time
        self._default_step, self._default_time = global_step, walltime
        try:
            yield self
        finally:
            self._default_step, self._default_time = before

    def export_scalars_to_json(self, path: "str | os.PathLike[str]") -> None:
        """Write what `add_scalars` was given, as tensorboardX does: times, steps and values."""
        from layerboard.reading.history import History

        if not self._writes:
            return
        self.flush()
        history = History(self.logdir, with_histograms=False)
        history.update()
        series = {
            files.join(self.logdir, tag): [
                [p.wall_time, p.step, p.value] for p in history.scalars[tag]
            ]
            for tags in self._groups.values()
            for tag in tags
        }
        with open(path, "w", encoding="utf-8") as file:
            json.dump(series, file)

    def flush(self) -> None:
        """Wait until everything logged so far is in the file."""
        self._sink.flush()

    def close(self) -> None:
        """Flush, and say if anything is missing. A later call simply adds to the same file."""
        self._sink.close()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    @property
    def _writes(self) -> bool:
        return not self._is_off

    def _settled_folder(self) -> str:
        """The run's folder, for files that lie beside the event file."""
        return self.logdir

    def _write_charts(self) -> None:
        """TensorBoard shows only the latest layout, so each has all the charts."""
        groups = {
            title: ["Multiline", [re.escape(tag) + "$" for tag in tags]]
            for title, tags in self._groups.copy().items()
        }
        charts = (
            {**self._charts, "Groups": {**groups, **self._charts.get("Groups", {})}}
            if groups
            else self._charts
        )
        payload = summaries.event(0, time.time(), summaries.custom_scalars(charts))
        self._sink.put(lambda: [payload], len(payload), essential="charts")

    def _call_stock(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        def add_graph(graph_def: bytes) -> None:
            event = summaries.graph_event(0, graph_def)
            self._sink.put(lambda: [event], len(event))

        if not self._writes:
            return
        if method := internals.stock_method(
            name, internals.FileWriter(self.add_summary, add_graph)
        ):
            method(*args, **kwargs)
        else:
            self._notices.warn(
                f"{name} logs nothing, because this release of SummaryWriter cannot share the "
                "run's file. Upgrade layerboard."
            )

    def _step(self, step: int | None) -> int:
        step = self._default_step if step is None else step
        return 0 if step is None else tensors.as_step(step, "global_step")

    def _claims(self, tag: str, kind: str) -> bool:
        first = self._kinds.setdefault(tag, kind)
        if first != kind:
            self._notices.warn(
                f"{tag!r} is already the tag of a {first} series, and TensorBoard cannot show two "
                f"kinds under one tag. The {kind} is left out: give it a tag of its own."
            )
        return first == kind

    def _add_encoded(self, summary: bytes, step: int | None, walltime: float | None) -> None:
        self._add(lambda: summary, step, walltime, len(summary))

    def _add(
        self, encode: Callable[[], bytes], step: int | None, walltime: float | None, size: int = 0
    ) -> None:
        at, walltime = self._step(step), self._default_time if walltime is None else walltime
        when = time.time() if walltime is None else tensors.as_number(walltime, "walltime")
        self._sink.put(lambda: [summaries.event(at, when, encode())], size)


class SessionWriter(Writer):
    """A handle's `writer`, which adds to the file of its session instead of opening one."""

    def __init__(self, destination: Destination, notices: Notices) -> None:
        self._write_to(destination, notices)

    # A session's `Output` is silent on ranks above 0, and picks its folder late.
    @property
    def _writes(self) -> bool:
        return getattr(self._sink, "writes", not self._is_off)

    def _settled_folder(self) -> str:
        getattr(self._sink, "open", lambda: None)()
        return self.logdir


def _either(**two: Any) -> Any:
    """The value of an argument that has two names."""
    first, second = two.values()
    if first is not None and second is not None:
        raise TypeError(f"{' and '.join(two)} mean the same: pass only one")
    return second if first is None else first


def _checked_tag(tag: str) -> str:
    if not isinstance(tag, str):
        raise TypeError(f"a tag must be a str, not {tag!r}: the order is (tag, value, global_step)")
    if not tag:
        raise ValueError("a tag cannot be empty: give the value a name, such as 'loss'")
    return tag
