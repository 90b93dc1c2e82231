"""`Writer`: TensorBoard logging with nothing but NumPy."""

import os
import time
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from layerboard import tensors
from layerboard.format import codec, histograms, images, summaries
from layerboard.format.messages import Summary
from layerboard.model.names import text_of, utf8
from layerboard.notices import Notices
from layerboard.stats.reading import stack, stored_rows
from layerboard.storage.files import checked_folder
from layerboard.storage.off import Discard, is_switched_off
from layerboard.storage.sink import Destination, open_sink


class Writer:
    """Adds a new event file to `logdir`. Safe to share between threads.

    Data is on disk within a few seconds, and when the process exits. Values may be numbers, lists,
    NumPy arrays or any framework's tensors.

    Args:
        logdir: The run's folder, which is made if need be, or a URL such as `s3://bucket/run`.
        start_step: Marks a resume: readers hide what earlier files hold from this step on.
        strict: Raise when a write fails, instead of warning.
        enabled: With False, or with `LAYERBOARD=off`, nothing is written.

    Example:
        >>> with Writer("logs/run") as writer:
        ...     writer.add_scalar("loss", 0.3, 10)
    """

    def __init__(
        self,
        logdir: "str | os.PathLike[str]",
        *,
        start_step: int | None = None,
        strict: bool = False,
        enabled: bool = True,
    ) -> None:
        folder, notices = checked_folder(logdir), Notices(strict)
        resume_at = None if start_step is None else tensors.as_step(start_step, "start_step")
        is_on = enabled and not is_switched_off()
        self._write_to(open_sink(folder, resume_at, notices) if is_on else Discard(folder), notices)

    def _write_to(self, destination: Destination, notices: Notices) -> None:
        self._sink, self._notices = destination, notices
        self._hparams: dict[str, summaries.HParam] | None = None
        self._kinds: dict[str, str] = {}

    @property
    def logdir(self) -> str:
        return self._sink.folder

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Log one number as a float32, the only width that both of TensorBoard's readers show.

        The last two arguments are there for `SummaryWriter`'s callers, and change nothing.
        """
        values = {_checked_tag(tag): tensors.as_number(scalar_value, tag)}
        if self._claims(tag, "scalar"):
            self._add(lambda: summaries.scalars(values), global_step, walltime)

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
        pixels = images.to_pixels(tensors.as_array(img_tensor, _checked_tag(tag)), dataformats)
        height, width, channels = pixels.shape

        def encode() -> bytes:
            return summaries.image(tag, height, width, channels, images.encode_png(pixels))

        if self._claims(tag, "image"):
            self._add(encode, global_step, walltime, pixels.nbytes)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any] | None = None,
        hparam_domain_discrete: object = None,
        run_name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        """Log this run's hyperparameters. Every scalar of the run is one of its metrics.

        `metric_dict` is logged as scalars. The two arguments after it are there for
        `SummaryWriter`'s callers, and change nothing.
        """
        values = summaries.flatten_hparams(hparam_dict)
        for name, value in (metric_dict or {}).items():
            self.add_scalar(name, value, global_step)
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
        at = 0 if step is None else tensors.as_step(step, "global_step")
        when = time.time() if walltime is None else tensors.as_number(walltime, "walltime")
        self._sink.put(lambda: [summaries.event(at, when, encode())], size)


class SessionWriter(Writer):
    """A handle's `writer`, which adds to the file of its session instead of opening one."""

    def __init__(self, destination: Destination, notices: Notices) -> None:
        self._write_to(destination, notices)


def _checked_tag(tag: str) -> str:
    if not isinstance(tag, str):
        raise TypeError(f"a tag must be a str, not {tag!r}: the order is (tag, value, global_step)")
    if not tag:
        raise ValueError("a tag cannot be empty: give the value a name, such as 'loss'")
    return tag
