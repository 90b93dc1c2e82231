"""Which values of a large weight are kept across a step to measure its update."""

from math import gcd

MOST_KEPT = 65_536


def update_stride(size: int) -> int:
    """Keep every value of the flattened weight at this stride, from the first.

    The stride shares no factor with any axis length, so the sample visits rows and columns evenly.
    """
    stride = max(1, -(-size // MOST_KEPT))
    while stride > 1 and gcd(stride, size) > 1:
        stride += 1
    return stride
