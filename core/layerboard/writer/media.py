"""Figures, video and sound, encoded by the libraries that are made for them."""

import io
import sys
import wave
from typing import Any

import numpy as np

from layerboard.format import images
from layerboard.model.arrays import Array
from layerboard.notices import needs


def rendered(figure: Any, close: bool) -> Array:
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


def frames_of(video: Array, layout: str) -> list[Array]:
    """The pixels of each frame, in which a batch is a grid."""
    layout = layout.upper()
    if layout.count("T") != 1 or len(layout) != video.ndim or not video.size:
        raise ValueError(
            f"a video of shape {video.shape} does not fit dataformats={layout!r}. It needs at "
            "least one frame, and each axis named once, as in 'NTCHW' or 'THWC'."
        )
    by_time = np.moveaxis(video, layout.index("T"), 0)
    return [images.to_pixels(each, layout.replace("T", "")) for each in by_time]


def gif(frames: list[Array], fps: float) -> bytes:
    with needs("video", "pillow", "PIL"):
        from PIL import Image

    first, *rest = (
        Image.fromarray(each[..., 0] if each.shape[2] == 1 else each) for each in frames
    )
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return file.getvalue()


def samples_of(sound: Array) -> Array:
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


def wav(samples: Array, rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((samples.shape[1], samples.itemsize, rate, len(samples), "NONE", ""))
        out.writeframes(samples.tobytes())
    return file.getvalue()
