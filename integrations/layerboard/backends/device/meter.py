"""What the libraries' meters share: sending each tensor to the host's code or the device's."""

import math
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

from layerboard.backends.device import copies
from layerboard.backends.device.batches import Batches
from layerboard.backends.device.ops import Ops, Tensor
from layerboard.backends.device.reduction import Given
from layerboard.model.arrays import Array
from layerboard.stats import host
from layerboard.stats.reading import RARE, Body, Reading, with_zeros
from layerboard.stats.reference import Decode
from layerboard.stats.sampling import sampled_from
from layerboard.stats.units import followed_axis

# Results wait on a device until they hold about this many numbers, counting some for each tensor's
# own upkeep. Only passes that no sample collects, as in a rollout, come to so many.
MOST_WAITING, _NUMBERS_OF_A_TENSOR = 1 << 23, 2048


def host_stands_for_device() -> bool:
    """With this setting, which tests use, CPU tensors take a device's path."""
    return os.environ.get("LAYERBOARD_KERNEL") == "device"


class BaseMeter:
    """With `on_device`, or `LAYERBOARD_KERNEL=device`, CPU tensors too take the device's path."""

    _ops: ClassVar[Ops]

    def __init__(self, on_device: bool = False) -> None:
        self._on_device = on_device or host_stands_for_device()
        self._batches: dict[Hashable, Batches] = {}
        self._derived: list[tuple[Reading, Callable[[], Reading]]] = []
        self._waiting = 0

    def measure(self, tensor: Tensor, unit_axis: int | None = None) -> Reading:
        """The reading of the tensor as it is now. On an accelerator it is empty until `collect`."""
        return self._measure(tensor, unit_axis, None)

    def keep(self, weight: Tensor) -> Any:
        """A bounded copy of a weight, for `change`."""
        if self._is_on_host(weight):
            array, dtype, _ = self._host_view(weight)
            return host.keep(array, dtype)
        with self._ops.on(self._ops.device_of(weight)):
            return copies.keep(self._ops, weight, self._dtype_of(weight))

    def change(self, weight: Tensor, kept: Any) -> Reading:
        """The reading of a weight's update since it was kept."""
        if self._is_on_host(weight) != (type(kept) is tuple):  # a `HostSample`
            raise ValueError(copies.MOVED)
        if self._is_on_host(weight):
            array, dtype, decode = self._host_view(weight)
            return host.change(array, kept, dtype, decode)
        (reading,) = self._batches_of(weight).change([weight], [kept], self._dtype_of(weight))
        reading.sampled_from = sampled_from(math.prod(weight.shape))
        return reading

    def collect(self) -> None:
        """Fill every reading made so far, with one transfer per device."""
        batches, derived = self._batches, self._derived
        self._batches, self._derived, self._waiting = {}, [], 0
        for each in batches.values():
            each.collect()
        for reading, derive in derived:
            complete = derive()
            reading.row, reading.units = complete.row, complete.units

    def _measure(self, tensor: Tensor, unit_axis: int | None, body: Body | None) -> Reading:
        if self._is_on_host(tensor):
            array, dtype, decode = self._host_view(tensor)
            return host.measure(array, unit_axis, dtype, decode, body)
        given = Given(*body, fixed=True) if body else Given()
        return self._measure_on_device([tensor], unit_axis, given)[0]

    def _measure_on_device(
        self, shards: Sequence[Tensor], unit_axis: int | None, given: Given
    ) -> list[Reading]:
        first = shards[0]
        axis = followed_axis(tuple(first.shape), unit_axis)
        if self._waiting > MOST_WAITING:
            self.collect()
        self._waiting += _NUMBERS_OF_A_TENSOR + (0 if axis is None else 2 * first.shape[axis])
        return self._batches_of(first).measure(shards, self._dtype_of(first), axis, given)

    def _measure_stored(self, values: Tensor, size: int, dtype: str) -> Reading:
        """Measure a sparse tensor of `size` values, of which all but `values` are zero."""
        zeros = size - math.prod(values.shape)
        if self._is_on_host(values):
            array, stored_dtype, decode = self._host_view(values)
            return Reading(dtype, host.measure_padded(array, zeros, stored_dtype, decode).row)
        # The body takes in the zeros beforehand, so that adding them moves no edge.
        given = Given(0.0, 0.0) if zeros * RARE >= size else Given()
        (stored,) = self._measure_on_device([values], None, given)
        return self._derive(dtype, lambda: with_zeros(stored, zeros))

    def _batches_of(self, tensor: Tensor) -> Batches:
        device = self._ops.device_of(tensor)
        if device not in self._batches:
            self._batches[device] = Batches(self._ops, device)
        return self._batches[device]

    def _derive(self, dtype: str, derive: Callable[[], Reading]) -> Reading:
        """A reading that is made from others once they have been collected."""
        self._derived.append((reading := Reading(dtype), derive))
        return reading

    def _is_on_host(self, tensor: Tensor) -> bool:
        raise NotImplementedError

    def _dtype_of(self, tensor: Tensor) -> str:
        raise NotImplementedError

    def _host_view(self, tensor: Tensor) -> tuple[Array, str, Decode | None]:
        """The tensor's memory as an array, and the `dtype` and `decode` that `stats.host` takes."""
        raise NotImplementedError
