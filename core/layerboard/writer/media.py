"""A writer's images, figures, video, sound and embeddings."""

import io
import sys
import wave
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerboard import tensors
from layerboard.format import images, summaries
from layerboard.model.arrays import Array
from layerboard.notices import needs
from layerboard.writer.entries import Entries
from layerboard.writer.projector import Embedding


class MediaMethods:
    """A part of `Writer`."""

    _entries: Entries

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
        if not self._entries.takes(tag):
            return
        pixels = images.to_pixels(tensors.as_array(img_tensor, tag), dataformats)
        height, width, channels = pixels.shape

        def encode() -> bytes:
            return summaries.image(tag, height, width, channels, images.encode_png(pixels))

        self._entries.add_as("image", tag, encode, global_step, walltime, pixels.nbytes)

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
        pixels = [_rendered(each, close) for each in figures]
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
        if self._entries.takes(tag):
            frames = _frames_of(tensors.as_array(vid_tensor, tag), dataformats)
            height, width, channels = frames[0].shape
            summary = summaries.image(tag, height, width, channels, _gif(frames, fps))
            self._entries.add_as("image", tag, summary, global_step, walltime)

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
        if self._entries.takes(tag):
            samples = _samples_of(tensors.as_array(snd_tensor, tag))
            frames, channels = samples.shape
            summary = summaries.audio(tag, rate, channels, frames, _wav(samples, rate))
            self._entries.add_as("sound", tag, summary, global_step, walltime)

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
        entries = self._entries
        if not entries.takes(tag):
            return
        pictures = None if label_img is None else tensors.as_array(label_img, "label_img")
        embedding = Embedding(tensors.as_array(mat, "mat"), metadata, metadata_header, pictures)
        step = entries.step(global_step)
        with entries.notices.guard("write an embedding"):
            embedding.save(entries.settled_folder(), tag, step)


def _rendered(figure: Any, close: bool) -> Array:
    """A matplotlib figure's pixels, as height x width x 3."""
    if not hasattr(figure, "savefig"):
        raise TypeError(f"add_figure takes a matplotlib Figure, not {type(figure).__name__}")
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    own = figure.canvas
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    figure.set_canvas(own)
    if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
        pyplot.close(figure)
    return np.array(canvas.buffer_rgba())[..., :3]


def _frames_of(video: Array, layout: str) -> list[Array]:
    """The pixels of each frame, in which a batch is a grid."""
    layout = layout.upper()
    if layout.count("T") != 1 or len(layout) != video.ndim or not video.size:
        raise ValueError(
            f"a video of shape {video.shape} does not fit dataformats={layout!r}. It needs at "
            "least one frame, and each axis named once, as in 'NTCHW' or 'THWC'."
        )
    by_time = np.moveaxis(video, layout.index("T"), 0)
    return [images.to_pixels(each, layout.replace("T", "")) for each in by_time]


def _gif(frames: list[Array], fps: float) -> bytes:
    with needs("video", "pillow", "PIL"):
        from PIL import Image

    first, *rest = (
        Image.fromarray(each[..., 0] if each.shape[2] == 1 else each) for each in frames
    )
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return file.getvalue()


def _samples_of(sound: Array) -> Array:
    """16-bit samples as time x channels, from values between -1 and 1."""
    samples = np.atleast_1d(sound.squeeze())
    if samples.ndim > 2 or (samples.ndim == 2 and 2 not in samples.shape):
        raise ValueError(
            f"a sound of shape {sound.shape} is not one clip with one or two channels. Log each "
            "clip of a batch under a tag of its own."
        )
    samples = samples[:, None] if samples.ndim == 1 else samples
    samples = samples if samples.shape[1] <= 2 else samples.T
    scaled: Array = np.nan_to_num(samples.astype(np.float32)).clip(-1, 1) * 32767
    return scaled.astype("<i2")


def _wav(samples: Array, rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((samples.shape[1], samples.itemsize, rate, len(samples), "NONE", ""))
        out.writeframes(samples.tobytes())
    return file.getvalue()
