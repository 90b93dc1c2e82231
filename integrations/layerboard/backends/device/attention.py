"""The logits and entropy of a bounded number of an attention's queries, in any array library.

Nothing here waits for a device or branches on a value, so it can be traced, even with sizes that
are tensors. Every tensor has four axes: examples, heads, queries or keys, and one more.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from layerboard.backends.device.ops import Tensor

# A whole number, or a scalar tensor where a traced shape leaves it open.
Size = Any

# A call with so many logits is measured whole. Of a larger one, half as many are computed, unless
# that makes too few queries for each head.
MOST_LOGITS = 32_768
FEWEST_QUERIES = 16
# Models mask by adding -10,000 or less, which bfloat16 rounds to -9,984.
_MASKING_BIAS = -9e3
# Real logits reach that too, but only beside others of such a size.
_LARGE_LOGIT = 1e3


class Library(NamedTuple):
    # With NumPy's `where`, `exp`, `log`, `sum`, `amax`, `minimum`, `maximum`, `reshape`, `swapaxes`
    # and `matmul`, such as `torch`, `jax.numpy` or `keras.ops`.
    xp: Any
    shape: Callable[[Tensor], Sequence[Size]]
    # To float32, unless it is float64.
    widen: Callable[[Tensor], Tensor]
    # The whole numbers below a size, on the tensors' device.
    arange: Callable[[Size], Tensor]


class Attention(NamedTuple):
    """The arguments of `SampleBuilder.add_attention`. An infinity stands for what is masked."""

    logits: Tensor
    entropy: Tensor
    # Over all examples and heads, sampled or not.
    queries: Size


def of_queries(
    library: Library,
    query: Tensor,
    key: Tensor,
    scale: float | Tensor,
    allowed: Sequence[Tensor] = (),
    biases: Sequence[Tensor] = (),
    is_causal: bool = False,
    ahead: int = 0,
) -> Attention:
    """Each head of `key` may serve a group of consecutive heads of `query`.

    `allowed` are boolean masks, and `biases` are added to the scaled logits. Any of their axes may
    have the size 1. With `is_causal`, query i sees the keys up to i + `ahead`.
    """
    xp = library.xp
    examples, heads, length, depth = library.shape(query)
    _, key_heads, keys, _ = library.shape(key)
    chosen = _Choice(library, examples, heads, length, keys)
    query, key = library.widen(chosen.of(query)), library.widen(key[:: chosen.example_stride])
    count, _, rows, _ = library.shape(query)
    grouped = xp.reshape(query, (count, key_heads, heads // key_heads * rows, depth))
    products = xp.matmul(grouped, xp.swapaxes(key, 2, 3))
    logits = xp.reshape(products, (count, heads, rows, keys)) * scale
    masks = [chosen.of(each) for each in allowed]
    for bias in (library.widen(chosen.of(each)) for each in biases):
        masks.append(~(bias <= _MASKING_BIAS))
        logits = logits + bias
    if is_causal:
        positions = library.arange(length)[chosen.first :: chosen.stride]
        masks.append(positions[:, None] + ahead >= library.arange(keys)[None, :])
    return _masked(xp, logits, masks, examples * heads * length)


def of_scores(library: Library, scores: Tensor, allowed: Sequence[Tensor] = ()) -> Attention:
    """`scores` are what a softmax is given. A mask that has been added to them is recognized."""
    xp, (examples, heads, length, keys) = library.xp, library.shape(scores)
    chosen = _Choice(library, examples, heads, length, keys)
    logits = library.widen(chosen.of(scores))
    is_half = "float16" in str(scores.dtype) and "bfloat16" not in str(scores.dtype)
    is_modest = abs(xp.amax(logits, axis=3, keepdims=True)) < _LARGE_LOGIT
    is_hidden = (logits <= (-3e4 if is_half else -1e8)) | (is_modest & (logits <= _MASKING_BIAS))
    masks = [~is_hidden, *(chosen.of(each) for each in allowed)]
    return _masked(xp, logits, masks, examples * heads * length)


class _Choice:
    """Evenly spaced examples, and evenly spaced queries of each, with all heads and keys."""

    def __init__(self, library: Library, examples: Size, heads: Size, length: Size, keys: Size):
        def least(a: Size, b: Size) -> Size:
            return min(a, b) if type(a) is type(b) is int else library.xp.minimum(a, b)

        def most(a: Size, b: Size) -> Size:
            return a + b - least(a, b)

        queries = MOST_LOGITS // (heads * keys)
        is_larger = least(examples * length // (queries + 1), 1)
        queries = most(queries // (1 + is_larger), FEWEST_QUERIES)
        wanted = most(queries // least(length, FEWEST_QUERIES), 2)
        examples = most(examples, 1)  # a replica may be given none
        self.example_stride = _rounded_up(examples, wanted)
        self.stride = _rounded_up(length, queries // _rounded_up(examples, self.example_stride))
        self.first, self._shape = self.stride // 2, library.shape

    def of(self, tensor: Tensor) -> Tensor:
        first = self.first % self._shape(tensor)[2]  # 0 for a mask that all queries share
        return tensor[:: self.example_stride, :, first :: self.stride]


def _rounded_up(dividend: Size, divisor: Size) -> Size:
    return (dividend + divisor - 1) // divisor


def _masked(xp: Any, logits: Tensor, masks: Sequence[Tensor], queries: Size) -> Attention:
    for mask in masks:
        logits = xp.where(mask, logits, -math.inf)
    peak = xp.amax(logits, axis=3, keepdims=True)
    # Far enough down to have no weight, yet finite, since 0 times an infinity is NaN.
    shifted = logits - peak
    shifted = xp.where(shifted < -80, -80.0, shifted)
    weights = xp.exp(shifted)
    total = xp.sum(weights, axis=3, keepdims=True)
    entropy = xp.log(total) - xp.sum(weights * shifted, axis=3, keepdims=True) / total
    return Attention(logits, xp.where(peak == -math.inf, math.inf, entropy), queries)
