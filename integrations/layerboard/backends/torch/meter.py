"""Measuring torch tensors."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from layerboard.backends.device.batches import Batches
from layerboard.backends.device.copies import Kept
from layerboard.backends.device.meter import BaseMeter
from layerboard.backends.torch import internals, streams
from layerboard.backends.torch.fused.batches import FusedBatches
from layerboard.backends.torch.ops import TorchOps, wide
from layerboard.backends.torch.scalars import to_scalar as to_scalar
from layerboard.model.arrays import Array
from layerboard.notices import Notices
from layerboard.stats.plan import Plan, plan_for
from layerboard.stats.reading import Reading
from layerboard.stats.reference import Decode

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
FUSED_DEVICES = ("cuda",)
_ORDINARY = (Tensor, torch.nn.Parameter)
_NOT_IN_PLACE = (None, 0)


def to_numpy(tensor: Tensor) -> Array:
    tensor = tensor.detach()
    if not tensor.is_complex():
        tensor = _plain(tensor)
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return tensor.numpy(force=True)


class Meter(BaseMeter):
    """Most tensors are small, so each method first tries the way with no torch operation on it."""

    _ops = TorchOps()

    def __init__(self, on_device: bool = False, notices: Notices | None = None) -> None:
        self._fuses_on_cpu = os.environ.get("LAYERBOARD_KERNEL") == "triton"
        super().__init__(on_device or self._fuses_on_cpu)
        self._notices, self._may_borrow = notices or Notices(), False

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Tensors that are measured inside must not change until its end, and share launches."""
        self._may_borrow = True
        try:
            yield
        finally:
            self._may_borrow = False
            for each in self._batches.values():
                if isinstance(each, FusedBatches):
                    each.launch_waiting()

    def measure(self, tensor: Tensor, unit_axis: int | None = None) -> Reading:
        plan, address = self._in_place(tensor, unit_axis)
        if plan and (reading := plan.measure(address)):
            return reading
        if tensor.layout not in (torch.strided, torch.jagged) and not tensor.is_mkldnn:
            size = tensor.numel() * (2 if tensor.is_complex() else 1)
            return self._measure_stored(_stored(tensor), size, DTYPE_NAMES[tensor.dtype])
        loses_axes = tensor.is_complex() or tensor.is_nested
        return super().measure(_plain(tensor), None if loses_axes else unit_axis)

    def count(self, tensor: Tensor, low: float, high: float) -> Reading:
        """`measure` with the body's range given, so that shards count into common buckets."""
        return self._measure(_plain(tensor), None, (float(low), float(high)))

    def keep(self, weight: Tensor) -> Any:
        plan, address = self._in_place(weight, None)
        if plan:
            return plan.keep(address)
        kept = super().keep(_plain(weight))
        return kept._replace(stream=streams.current(weight.device)) if type(kept) is Kept else kept

    def change(self, weight: Tensor, kept: Any) -> Reading:
        plan, address = self._in_place(weight, None)
        if plan and type(kept) is tuple and (reading := plan.change(address, kept)):
            return reading
        if type(kept) is Kept:
            streams.take_over(kept.row, kept.stream)
        return super().change(_plain(weight), kept)

    def _batches_of(self, tensor: Tensor) -> Batches:
        """Each stream has its own, so no tensor of ours is read on another than made it."""
        device, stream = key = tensor.device, streams.current(tensor.device)
        if key not in self._batches:
            if device.type in FUSED_DEVICES or (tensor.is_cpu and self._fuses_on_cpu):
                self._batches[key] = FusedBatches(TorchOps(stream), device, self._notices)
            else:
                self._batches[key] = Batches(TorchOps(stream), device)
        if isinstance(batches := self._batches[key], FusedBatches):
            batches.may_borrow = self._may_borrow
        return batches

    def _in_place(self, tensor: Tensor, unit_axis: int | None) -> tuple[Plan | None, int]:
        """The plan and address by which the host kernel can read a tensor, if it can."""
        if self._on_device or type(tensor) not in _ORDINARY or not tensor.is_cpu:
            return _NOT_IN_PLACE
        try:
            if not tensor.is_contiguous() or tensor.is_neg():
                return _NOT_IN_PLACE
            address, shape = tensor.data_ptr(), tensor.shape
        except RuntimeError:  # sparse, nested or inside a function transform
            return _NOT_IN_PLACE
        if address <= 8 * tensor.storage_offset():  # an offset from null: the storage was freed
            return _NOT_IN_PLACE
        return plan_for(shape, DTYPE_NAMES[tensor.dtype], unit_axis), address

    def _is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and not self._on_device

    def _dtype_of(self, tensor: Tensor) -> str:
        return DTYPE_NAMES[tensor.dtype]

    def _host_view(self, tensor: Tensor) -> tuple[Array, str, Decode | None]:
        dtype, decode = tensor.dtype, None
        try:
            if dtype is torch.bfloat16:
                tensor = tensor.view(torch.uint16)
            elif dtype.is_floating_point and dtype.itemsize == 1:
                tensor, decode = tensor.view(torch.uint8), _decoder(dtype)
            return tensor.numpy(), DTYPE_NAMES[dtype], decode
        except (RuntimeError, TypeError) as error:
            raise TypeError(
                f"cannot read the values of a {type(tensor).__name__} of {dtype} ({error}); "
                "convert it to an ordinary tensor, or exclude its layer"
            ) from error


def _plain(tensor: Tensor) -> Tensor:
    """The values of any tensor that has some, as a strided one of real numbers."""
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no values; move it to a real device first")
    tensor = tensor.detach()
    if tensor.is_nested:
        return _plain(torch.cat([part.reshape(-1) for part in tensor.unbind()]))
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if _is_freed(tensor):
        raise TypeError("a tensor's memory has been freed, so it has no values; exclude its layer")
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg()


def _is_freed(tensor: Tensor) -> bool:
    """Sharding and offloading shrink the storage of a tensor that is not in use to nothing."""
    try:
        return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0
    except RuntimeError:  # a wrapper, with no storage of its own
        return False


def _stored(tensor: Tensor) -> Tensor:
    """The values of a sparse tensor, summed per index, and perhaps some of its zeros.

    `coalesce` would wait for the device, to learn how many indices are distinct.
    """
    tensor = tensor.detach()
    if not tensor.is_sparse or tensor.is_coalesced():
        return _plain(tensor.values())
    indices, values = internals.sparse_parts(tensor)
    values = _plain(values)
    places = indices.new_zeros(len(values))
    for length, index in zip(tensor.shape, indices, strict=False):
        places = places * length + index
    places, order = places.sort(stable=True)
    slots = (places.diff(prepend=places[:1]) > 0).cumsum(0)
    most_distinct = min(len(values), math.prod(tensor.shape[: len(indices)]))
    summed = values.new_zeros((most_distinct, *values.shape[1:]), dtype=wide(values.dtype))
    return summed.index_add_(0, slots, values.index_select(0, order).to(summed.dtype))


@lru_cache
def _decoder(float8: torch.dtype) -> Decode:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(float8).double().numpy().take
