"""`Ops` in eager torch, where nothing is compiled and every operation is a launch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerboard.backends.device.ops import MOST_WIDENED, TALLY_GROUP
from layerboard.backends.torch import streams
from layerboard.model.arrays import Array
from layerboard.stats.pieces import pieces


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


class _Constants(dict[tuple[float, torch.dtype, torch.device], Tensor]):
    """Given a number, `torch.where` would fill a new tensor with it, which is a launch."""

    def like(self, tensor: Tensor, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if (key := (value, tensor.dtype, tensor.device)) not in self:
            self[key] = tensor.new_full((), value)
        return self[key]

    def where(self, condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
        tensor = chosen if isinstance(chosen, Tensor) else otherwise
        return torch.where(condition, self.like(tensor, chosen), self.like(tensor, otherwise))


class TorchOps:
    compiles = False

    def __init__(self, stream: streams.Stream = None) -> None:
        """By default, work goes to whichever stream is current."""
        self._stream, self._constants = stream, _Constants()

    @cached_property
    def xp(self) -> Any:
        names = "minimum", "maximum", "clip", "sqrt", "ones_like", "log", "exp"
        functions = {name: getattr(torch, name) for name in names}
        return SimpleNamespace(where=self._constants.where, **functions)

    def compile(self, stage: Callable[..., Any]) -> Callable[..., Any]:
        return partial(stage, self)

    per_shape = compile

    def device_of(self, tensor: Tensor) -> torch.device:
        return tensor.device

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        with torch.no_grad(), streams.using(device, self._stream):
            yield

    def move(self, values: Array, device: torch.device) -> Tensor:
        return streams.upload(values, device)

    def pack(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [each.view(-1) for each in results]

    def post(self, outbox: list[Tensor], start: int, packed: list[Tensor], size: int) -> None:
        outbox += packed

    def download(self, outbox: Sequence[Tensor]) -> Array:
        return streams.download(torch.cat(list(outbox)))

    def row(self, tensor: Tensor, stride: int, width: int) -> Tensor:
        return self.sample(tensor, stride).view(-1)

    def sample(self, tensor: Tensor, stride: int) -> Tensor:
        """A copy in a block's dtype: whole, or of every `stride`-th value and flat."""
        if stride == 1:
            return _copy(tensor)
        if tensor.is_contiguous():
            return _copy(tensor.view(-1)[::stride])
        return _take(tensor, _spaced_offsets(tensor.shape, tensor.stride(), stride))

    def stack(self, rows: Sequence[Tensor], width: int) -> Tensor:
        padding = rows[0].new_full((width - min(map(len, rows)),), math.nan)
        parts = [part for row in rows for part in (row, padding[: width - len(row)])]
        return torch.cat(parts).view(len(rows), width)

    def pieces(self, tensor: Tensor, width: int) -> list[Callable[[], Tensor]]:
        whole = tensor.view(-1) if tensor.is_contiguous() else tensor
        return [partial(self._block_of, piece) for piece in pieces(whole, width)]

    def pick(self, tensor: Tensor, positions: Array) -> Tensor:
        return _take(tensor, offsets_of(positions, tensor.shape, tensor.stride()))

    def units(self, tensor: Tensor, axis: int) -> list[Tensor]:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            others = [each for each in range(tensor.ndim) if each != axis]
            dtype = wide(tensor.dtype)
            return [tensor.amax(others).to(dtype), tensor.mean(others, dtype=dtype)]
        # Integers and float8s cannot be reduced as they are, so are widened a piece at a time.
        count, sliced = tensor.shape[axis], pieces(tensor.movedim(axis, -1), MOST_WIDENED)
        parts = (_copy(each).view(-1, count) for each in sliced)
        peaks, totals = zip(*((each.amax(0), each.sum(0)) for each in parts), strict=True)
        return [reduce(torch.maximum, peaks), reduce(torch.add, totals) * (count / tensor.numel())]

    def finite_or(self, block: Tensor, value: float) -> Tensor:
        return block.nan_to_num(value, value, value)

    def multiply_add(self, block: Tensor, factor: Tensor, term: Tensor | float) -> Tensor:
        return torch.addcmul(self._constants.like(block, term), block, factor)

    def least(self, block: Tensor) -> Tensor:
        return block.amin(1, keepdim=True)

    def most(self, block: Tensor) -> Tensor:
        return block.amax(1, keepdim=True)

    def total(self, block: Tensor, dtype: torch.dtype) -> Tensor:
        return block.sum(1, keepdim=True, dtype=dtype)

    def sort(self, block: Tensor) -> Tensor:
        return block.sort(1).values

    def take(self, block: Tensor, columns: Tensor) -> Tensor:
        return block.gather(1, columns.long())

    def tally(self, block: Tensor, length: int) -> Tensor:
        # `histc` refuses to run in deterministic mode, and `bincount` waits for the device.
        groups = block.long().view(len(block), -1, TALLY_GROUP)
        counts = block.new_zeros((*groups.shape[:2], length + 1))
        counts.scatter_add_(2, groups, self._constants.like(block, 1.0).expand(groups.shape))
        return counts[..., :length].sum(1)

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(blocks), 1)

    def _block_of(self, piece: Tensor) -> Tensor:
        row = piece.to(wide(piece.dtype)).reshape(-1)
        short = -len(row) % TALLY_GROUP
        return self.stack([row], len(row) + short) if short else row[None]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor.dtype), copy=True, memory_format=torch.contiguous_format)


def offsets_of(positions: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """How far from its first value a tensor stores those at these positions of its flat form."""
    offsets = np.zeros(positions.shape, np.int64)
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        positions, index = np.divmod(positions, length)
        offsets += index * stride
    return offsets


@lru_cache(maxsize=64)
def _spaced_offsets(shape: tuple[int, ...], strides: tuple[int, ...], step: int) -> Array:
    return offsets_of(np.arange(0, math.prod(shape), step), shape, strides)


def _take(tensor: Tensor, offsets: Array) -> Tensor:
    """Apple GPUs have no `take`. `index_select` is given bits, as it does not know every dtype."""
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    stored = bits.as_strided((int(offsets.max()) + 1,), (1,))
    taken = stored.index_select(0, streams.upload(offsets.ravel(), tensor.device))
    return taken.view(tensor.dtype).to(wide(tensor.dtype)).view(offsets.shape)
