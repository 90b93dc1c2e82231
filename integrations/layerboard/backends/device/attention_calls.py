"""From what a layer hands to a softmax or a fused attention, to a sample of logits and entropy."""

import math
from collections.abc import Sequence
from typing import Any

from layerboard.backends.device import attention
from layerboard.backends.device.attention import Attention, Library


def of_fused(
    library: Library, query: Any, key: Any, bias: Any, mask: Any, scale: Any, is_causal: bool
) -> Attention:
    """These are arguments of `dot_product_attention` in Keras or JAX, with the heads third."""
    query, key = (library.xp.swapaxes(each, 1, 2) for each in (query, key))
    allowed = [] if mask is None else [_as_bool(library, _with_axes(mask, 4))]
    biases = [] if bias is None else [_with_axes(bias, 4)]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return attention.of_queries(library, query, key, scale, allowed, biases, is_causal)


def key_axes(rank: int, axis: int | Sequence[int] | None) -> int:
    """How many axes a softmax runs along, or 0 unless those can be the keys of an attention."""
    axes = sorted(each % rank for each in (axis if isinstance(axis, Sequence) else [axis or -1]))
    is_last = axis != 0 and axes == list(range(rank - len(axes), rank))
    return len(axes) if is_last and rank > 2 * len(axes) else 0


def of_softmax(library: Library, scores: Any, masks: Sequence[Any], axes: int) -> Attention:
    """The keys are along the last `axes`, as many before them are the queries', as for an image."""
    xp, shape = library.xp, tuple(library.shape(scores))
    tensors = [scores, *(_as_bool(library, _with_axes(each, len(shape))) for each in masks)]
    if len(shape) == 3:
        tensors = [each[:, None] for each in tensors]
    elif len(shape) > 4:
        parts = shape[:1], shape[1 : -2 * axes], shape[-2 * axes : -axes], shape[-axes:]
        flat = [math.prod(each) for each in parts]
        tensors = [xp.reshape(xp.broadcast_to(each, shape), flat) for each in tensors]
    return attention.of_scores(library, tensors[0], tensors[1:])


def _with_axes(tensor: Any, count: int) -> Any:
    missing = count - len(tensor.shape)
    return tensor[(None,) * missing] if missing else tensor


def _as_bool(library: Library, mask: Any) -> Any:
    return mask if "bool" in str(mask.dtype) else library.widen(mask) > 0.5
