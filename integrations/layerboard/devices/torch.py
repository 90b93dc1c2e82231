"""Measuring torch tensors."""

from functools import lru_cache

import torch

from layerboard.stats import host
from layerboard.stats.reading import Array, Reading, with_zeros
from layerboard.stats.reference import Decode
from layerboard.stats.sampling import update_stride

_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return tensor.numpy(force=True)


class Meter:
    def measure(self, tensor: torch.Tensor, unit_axis: int | None = None) -> Reading:
        if tensor.layout is not torch.strided:
            values = tensor.detach().to_sparse_coo().coalesce().values()
            return with_zeros(self.measure(values), tensor.numel() - values.numel())
        array, dtype, decode = _host_view(tensor)
        return host.measure(array, unit_axis, dtype, decode)

    def count(self, tensor: torch.Tensor, low: float, high: float) -> Reading:
        """`measure` with the body's range given, so that shards count into common buckets."""
        array, dtype, decode = _host_view(tensor)
        return host.measure_within(array, low, high, dtype, decode)

    def keep(self, weight: torch.Tensor) -> torch.Tensor:
        return _update_sample(weight).clone()

    def change(self, weight: torch.Tensor, kept: torch.Tensor) -> Reading:
        wide = torch.promote_types(kept.dtype, torch.float32)
        reading = self.measure(_update_sample(weight).to(wide) - kept.to(wide))
        reading.dtype = _NAMES[weight.dtype]
        reading.sampled_from = weight.numel() if kept.numel() < weight.numel() else 0
        return reading

    def collect(self) -> None:
        pass


def _update_sample(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().reshape(-1)[:: update_stride(weight.numel())]


def _host_view(tensor: torch.Tensor) -> tuple[Array, str | None, Decode | None]:
    dtype = tensor.dtype
    if dtype is torch.bfloat16:
        return tensor.detach().view(torch.uint16).numpy(force=True), "bfloat16", None
    if dtype.is_floating_point and dtype.itemsize == 1:
        return tensor.detach().view(torch.uint8).numpy(force=True), _NAMES[dtype], _decoder(dtype)
    return tensor.numpy(force=True), None, None


@lru_cache
def _decoder(float8: torch.dtype) -> Decode:
    return torch.arange(256, dtype=torch.uint8).view(float8).double().numpy().take
