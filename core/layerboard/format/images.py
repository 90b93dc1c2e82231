"""From an array to a PNG."""

import struct
import zlib

import numpy as np

from layerboard.model.arrays import Array
from layerboard.stats.reading import quietly

_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_GRID_COLUMNS = 8


@quietly
def to_pixels(image: Array, layout: str, columns: int = _GRID_COLUMNS) -> Array:
    """Bytes as height x width x channels. Floats span 0 to 1, and a batch becomes a grid."""
    layout = layout.upper()
    if image.ndim == 2 and layout == "CHW":
        layout = "HW"
    axes = set(layout)
    if not ({"H", "W"} <= axes <= set("NCHW") and image.ndim == len(axes) == len(layout)):
        raise ValueError(
            f"an image of shape {image.shape} does not fit dataformats={layout!r}. "
            "Name each axis once: 'CHW', 'HWC', 'HW', 'NCHW' or 'NHWC'."
        )
    absent = "".join(axis for axis in "NC" if axis not in layout)
    image = image.reshape(image.shape + (1,) * len(absent))
    batch: Array = image.transpose([(layout + absent).index(axis) for axis in "NHWC"])
    if batch.shape[3] not in _COLOUR_TYPES or not batch.size:
        raise ValueError(
            f"with dataformats={layout!r}, an image of shape {image.shape[: len(layout)]} has "
            f"{batch.shape[3]} channels and {batch[..., :1].size} pixels. It needs 1 to 4 channels "
            "and at least one pixel; if the channels come last, pass dataformats='HWC'."
        )
    is_mask = batch.dtype != np.uint8 and batch.dtype.kind in "iu" and batch.max() <= 1
    if is_mask or batch.dtype.kind not in "iu":
        batch = np.nan_to_num(batch.astype(np.float32)).clip(0, 1) * 255
    return _grid(batch.astype(np.float32, copy=False).clip(0, 255).astype(np.uint8), columns)


def encode_png(pixels: Array) -> bytes:
    height, width, channels = pixels.shape
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with "no filter"
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def _grid(batch: Array, most_columns: int) -> Array:
    count, height, width, channels = batch.shape
    columns = min(count, most_columns)
    padded = np.pad(batch, ((0, -count % columns), (0, 0), (0, 0), (0, 0)))
    cells = padded.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    return cells.reshape(-1, columns * width, channels)
