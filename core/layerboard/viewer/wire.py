"""What the page is sent: JSON, with each NumPy array as the bytes of a typed array."""

import base64
import json

import numpy as np

from layerboard.stats.reading import Array


def encode(payload: object) -> bytes:
    return json.dumps(payload, default=_typed, allow_nan=False, separators=(",", ":")).encode()


def _typed(array: Array) -> dict[str, str]:
    """float32 halves the size, and serves unless a value would overflow, vanish or lose a unit."""
    with np.errstate(over="ignore", under="ignore"):
        single = array.astype("<f4")
    if array.dtype.kind == "f":
        fits = np.array_equal(np.isinf(single), np.isinf(array)) and not array[single == 0].any()
    else:
        fits = np.array_equal(single, array)
    values = single if fits else array.astype("<f8")
    return {values.dtype.name: base64.b64encode(values.tobytes()).decode()}
