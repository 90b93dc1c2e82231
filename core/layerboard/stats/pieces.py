"""Walking a large tensor in bounded memory."""

import math
from collections.abc import Iterator
from typing import Any


def pieces(tensor: Any, most: int) -> Iterator[Any]:
    """Slices of at most `most` values that cover a tensor of any library, in order.

    The last axes stay whole as far as they fit.
    """
    size = math.prod(tensor.shape)
    if size <= most:
        yield tensor
    elif rows := most // (size // tensor.shape[0]):
        for start in range(0, tensor.shape[0], rows):
            yield tensor[start : start + rows]
    else:
        for row in range(tensor.shape[0]):
            yield from pieces(tensor[row], most)
