"""Where the body of a distribution lies: the range that the even buckets divide.

The body is the mean ± 4 standard deviations, within the extremes. That depends on the values alone,
not on their layout, so every framework gets the same edges. But one outlier can inflate the
deviation without limit, so a small probe of the values gives a second opinion, the fence, which
replaces a body more than twice as wide.
"""

import numpy as np

from layerboard.stats.reading import Array

DEVIATIONS = 4.0
PROBE_SIZE = 64
# The fence drops one probe value in this many from each end, then grows by a margin on each side.
TRIMMED_ONE_IN = 32
FENCE_MARGIN = 0.75
TOO_WIDE = 2.0

_GOLDEN = 0.6180339887498949


def probe_positions(size: int) -> Array:
    """Positions spread by the golden ratio, which no axis length falls in step with."""
    if size <= PROBE_SIZE:
        return np.arange(size)
    return (np.arange(1, PROBE_SIZE + 1) * _GOLDEN % 1.0 * size).astype(np.int64)


def core_of(probe: Array) -> tuple[float, float]:
    """The range of the probe's finite values, without the outermost."""
    ordered = np.sort(probe[np.isfinite(probe)])
    if not len(ordered):
        return 0.0, 0.0
    trimmed = -(-len(ordered) // TRIMMED_ONE_IN) if len(ordered) > 4 else 0
    return float(ordered[trimmed]), float(ordered[-1 - trimmed])


def body_of(
    least: float, most: float, mean: float, std: float, core: tuple[float, float]
) -> tuple[float, float]:
    low, high = max(least, mean - DEVIATIONS * std), min(most, mean + DEVIATIONS * std)
    margin = FENCE_MARGIN * (core[1] - core[0])
    fence = max(least, core[0] - margin), min(most, core[1] + margin)
    if margin > 0 and high - low > TOO_WIDE * (fence[1] - fence[0]):
        return fence
    return (low, high) if high > low else (least, most)
