"""Recognizing attention among the functions that a layer calls, and sampling its queries."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from layerboard.backends.device import attention
from layerboard.backends.device.attention import Attention, Library
from layerboard.backends.torch.ops import wide
from layerboard.backends.torch.outputs import is_plain

FUSED, MULTI_HEAD = "scaled_dot_product_attention", F.multi_head_attention_forward.__name__
SOFTMAX = "softmax"
PRODUCTS = frozenset({"matmul", "__matmul__", "bmm", "baddbmm", "einsum"})
# Along a fifth axis, such as that of windows or of groups of heads.
_MOST_SLICES = 8


def of_fused(
    heads: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Iterator[Attention]:
    """From `query` on, these are the arguments of `scaled_dot_product_attention`."""
    if not (is_plain(query.data) and is_plain(key.data) and query.numel() and key.numel()):
        return
    length, keys, ahead = query.shape[-2], key.shape[-2], 0
    if hasattr(attn_mask, "variant"):  # a `CausalBias`, which has no values
        ahead = keys - length if attn_mask.variant.name == "LOWER_RIGHT" else 0
        attn_mask, is_causal = None, True
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if enable_gqa:
        heads = query.shape[-3]
    elif query.shape[:-2] != key.shape[:-2]:
        query = query.expand(*torch.broadcast_shapes(query.shape[:-2], key.shape[:-2]), -1, -1)
    tensors = [query, key, *([] if attn_mask is None else [attn_mask])]
    for weight, (query, key, *masks) in _with_four_axes(tensors, heads):
        allowed = [each for each in masks if each.dtype is torch.bool]
        biases = [each for each in masks if each.dtype is not torch.bool]
        library = _library(query)
        seen = attention.of_queries(library, query, key, scale, allowed, biases, is_causal, ahead)
        yield seen._replace(queries=seen.queries * weight)


def scores_of(input: Tensor, dim: object = None, *_: object, **others: object) -> Tensor | None:
    """Given the arguments of a softmax: its input, if that can be an attention's scores."""
    is_along_keys = others.get("axis", dim) in (-1, input.ndim - 1)
    return input if is_along_keys and input.ndim > 2 and is_plain(input) and input.numel() else None


def of_scores(heads: int, scores: Tensor) -> Iterator[Attention]:
    for weight, (part,) in _with_four_axes([scores], heads):
        seen = attention.of_scores(_library(part), part)
        yield seen._replace(queries=seen.queries * weight)


def _with_four_axes(tensors: list[Tensor], heads: int) -> Iterator[tuple[float, list[Tensor]]]:
    """Views of tensors that broadcast to the first, each with how many such parts it stands for."""
    first = tensors[0]
    tensors = [each[(None,) * (max(first.ndim, 3) - each.ndim)] for each in tensors]
    if first.ndim < 4:  # examples and heads share an axis
        count = len(tensors[0])
        examples = count // heads if count % heads == 0 else count
        yield 1, [each.unflatten(0, (min(examples, len(each)), -1)) for each in tensors]
    elif first.ndim == 4:
        yield 1, tensors
    else:
        places = range(0, first.shape[1], math.ceil(first.shape[1] / _MOST_SLICES))
        for at in places:
            slices = [each[:, at % each.shape[1]] for each in tensors]
            for weight, parts in _with_four_axes(slices, heads):
                yield weight * first.shape[1] / len(places), parts


def _library(like: Tensor) -> Library:
    return Library(torch, Tensor.size, _widen, partial(torch.arange, device=like.device))


def _widen(tensor: Tensor) -> Tensor:
    """Contiguous, or `matmul` would make its own copy of the keys, transposed and far slower."""
    return tensor.to(wide(tensor.dtype), memory_format=torch.contiguous_format).contiguous()
