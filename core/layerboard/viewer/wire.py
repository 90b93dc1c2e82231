"""What the page is sent: JSON, with each NumPy array as the bytes of a typed array."""

import base64
import json

import numpy as np

from layerboard.model.arrays import Array


def encode(payload: object) -> bytes:
    return json.dumps(payload, default=_typed, allow_nan=False, separators=(",", ":")).encode()


def _typed(array: Array) -> dict[str, str]:
    """float32 halves the size, and serves unless it changes a whole number or loses a tiny one."""
    if array.dtype == np.uint8:
        return {"uint8": base64.b64encode(array.tobytes()).decode()}
    with np.errstate(all="ignore"):
        single, whole = array.astype("<f4"), array == np.floor(array)
    fits = np.array_equal(single[whole], array[whole]) and not array[single == 0].any()
    values = single if fits else array.astype("<f8")
    return {values.dtype.name: base64.b64encode(values.tobytes()).decode()}
