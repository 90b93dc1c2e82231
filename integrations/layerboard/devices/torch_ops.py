"""`Ops` in eager torch, where nothing is compiled and every operation is a launch."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerboard.devices.ops import TALLY_GROUP
from layerboard.stats.pieces import pieces
from layerboard.stats.reading import Array


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


class TorchOps:
    xp: Any = torch
    compiles = False

    def compile(self, stage: Callable[..., Any]) -> Callable[..., Any]:
        return partial(stage, self)

    def device_of(self, tensor: Tensor) -> torch.device:
        return tensor.device

    def on(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.no_grad()  # operations follow their operands

    def upload(self, array: Array, device: torch.device) -> Tensor:
        tensor = torch.from_numpy(array)
        if device.type == "cuda":  # any other copy to a GPU waits for the work before it
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    def download(self, results: Sequence[Tensor]) -> Array:
        return torch.cat([each.view(-1) for each in results]).cpu().numpy()

    def row(self, tensor: Tensor, width: int) -> Tensor:
        return _copy(tensor).view(-1)

    def stack(self, rows: Sequence[Tensor], width: int) -> Tensor:
        padding = rows[0].new_full((width - min(map(len, rows)),), math.nan)
        parts = [part for row in rows for part in (row, padding[: width - len(row)])]
        return torch.cat(parts).view(len(rows), width)

    def pieces(self, tensor: Tensor, width: int) -> list[Callable[[], Tensor]]:
        whole = tensor.view(-1) if tensor.is_contiguous() else tensor
        return [partial(self._block_of, piece) for piece in pieces(whole, width)]

    def pick(self, tensor: Tensor, positions: Tensor) -> Tensor:
        if tensor.element_size() == 1:  # `take` knows no float8
            return _copy(tensor.view(torch.uint8).take(positions).view(tensor.dtype))
        return _copy(tensor.take(positions))

    def units(self, tensor: Tensor, axis: int) -> list[Tensor]:
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            return []  # reducing these would take a widened copy of the whole
        others = [each for each in range(tensor.ndim) if each != axis]
        dtype = wide(tensor.dtype)
        return [tensor.amax(others).to(dtype), tensor.mean(others, dtype=dtype)]

    def sample(self, tensor: Tensor, stride: int) -> Tensor:
        if stride == 1:
            return _copy(tensor)
        if tensor.is_contiguous():
            return _copy(tensor.view(-1)[::stride])
        return self.pick(tensor, torch.arange(0, tensor.numel(), stride, device=tensor.device))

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
        counts.scatter_add_(2, groups, block.new_ones(()).expand(groups.shape))
        return counts[..., :length].sum(1)

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(blocks), 1)

    def _block_of(self, piece: Tensor) -> Tensor:
        row = piece.to(wide(piece.dtype)).reshape(-1)
        short = -len(row) % TALLY_GROUP
        return self.stack([row], len(row) + short) if short else row[None]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor.dtype), copy=True, memory_format=torch.contiguous_format)
