"""Which values of a large weight are kept across a step to measure its update."""

from math import gcd, prod

MOST_KEPT = 65_536

# A weight's shape, and the name of its dtype.
Layout = tuple[tuple[int, ...], str]
# An update sample in host memory. It is a plain tuple, as a class would double the cost of keeping
# a small weight.
HostSample = tuple[Layout, bytes]


def check_unchanged(before: Layout, now: Layout) -> None:
    if before != now:
        raise ValueError(
            f"a weight changed its shape or dtype during the step, from {before[1]}"
            f"{list(before[0])} to {now[1]}{list(now[0])}, so has no update"
        )


def update_stride(size: int, most: int = MOST_KEPT) -> int:
    """Keep every value of the flattened weight at this stride, from the first.

    The stride shares no factor with any axis length, so the sample visits rows and columns evenly.
    """
    stride = max(1, -(-size // most))
    while stride > 1 and gcd(stride, size) > 1:
        stride += 1
    return stride


def sample_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A weight that is kept whole keeps its shape, and a sample is flat."""
    size = prod(shape)
    return shape if size <= MOST_KEPT else (-(-size // update_stride(size)),)


def sampled_from(size: int) -> int:
    """The `Reading.sampled_from` of the update of a weight."""
    return size if size > MOST_KEPT else 0
