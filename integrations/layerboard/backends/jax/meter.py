"""Measuring JAX arrays. One that is spread over devices is measured shard by shard."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from layerboard.backends.device.meter import BaseMeter
from layerboard.backends.device.ops import Tensor
from layerboard.backends.device.reduction import Given
from layerboard.backends.jax.ops import JaxOps
from layerboard.model.arrays import Array
from layerboard.stats import host
from layerboard.stats.reading import Reading, merge
from layerboard.stats.sampling import Layout, check_unchanged, sample_shape
from layerboard.stats.units import followed_axis
from layerboard.tensors import Pending, Scalar


def to_numpy(tensor: Tensor) -> Array:
    return np.asarray(tensor)


def sliceable(tensor: Tensor) -> Any:
    """One on the host as a NumPy array. JAX compiles each new way to slice its own."""
    is_on_host = all(each.platform == "cpu" for each in tensor.devices())
    return np.asarray(tensor) if is_on_host else tensor


def to_scalar(tensor: Tensor) -> Scalar | None:
    """An array's one number, without waiting for its device."""
    if (
        isinstance(tensor, jax.core.Tracer)
        or tensor.shape
        or getattr(tensor.dtype, "kind", "c") == "c"
    ):
        return None
    if tensor.is_ready():
        return float(tensor)
    copy = tensor.copy()  # the array itself may be donated before it is fetched
    return Pending(lambda: bool(copy.is_ready()), lambda: float(copy))


class _KeptShards(NamedTuple):
    layout: Layout
    sharding: Any
    shards: list[Any]


class Meter(BaseMeter):
    """Most arrays are small, so each method first tries the way with the fewest questions."""

    _ops = JaxOps()

    def measure(self, tensor: Tensor, unit_axis: int | None = None) -> Reading:
        if self._is_on_one_cpu(tensor):
            return host.measure(np.asarray(tensor), unit_axis)
        if isinstance(tensor, jax.core.Tracer):
            raise TypeError(
                "a traced array has no values yet; return it from the transformed function first"
            )
        if not _is_spread(tensor):
            return super().measure(tensor, unit_axis)
        axis, shards = followed_axis(tensor.shape, unit_axis), _distinct_shards(tensor)
        first_units = [0 if axis is None else shard.index[axis].start or 0 for shard in shards]
        data = [shard.data for shard in shards]
        if self._is_on_host(data[0]):
            parts = _measure_alike([np.asarray(each) for each in data], axis)
        else:
            parts = self._measure_on_device(data, axis, Given())
        return self._join(tensor, parts, first_units, sum(each.size for each in data))

    def keep(self, weight: Tensor) -> Any:
        if self._is_on_one_cpu(weight):
            return host.keep(np.asarray(weight))
        if not _is_spread(weight):
            return super().keep(weight)
        kept = [BaseMeter.keep(self, shard.data) for shard in _distinct_shards(weight)]
        return _KeptShards((weight.shape, self._dtype_of(weight)), weight.sharding, kept)

    def change(self, weight: Tensor, kept: Any) -> Reading:
        if type(kept) is tuple and self._is_on_one_cpu(weight):
            return host.change(np.asarray(weight), kept)
        if not isinstance(kept, _KeptShards):
            if _is_spread(weight):  # the step has spread it out
                weight = jax.device_put(weight, getattr(kept, "device", _first_device(weight)))
            return super().change(weight, kept)
        check_unchanged(kept.layout, (weight.shape, dtype := self._dtype_of(weight)))
        if not weight.sharding.is_equivalent_to(kept.sharding, weight.ndim):
            weight = jax.device_put(weight, kept.sharding)
        data = [shard.data for shard in _distinct_shards(weight)]
        if self._is_on_host(data[0]):
            pairs = zip(map(np.asarray, data), kept.shards, strict=True)
            parts = _measure_alike([host.difference(*pair, dtype) for pair in pairs], None)
        else:
            parts = self._batches_of(data[0]).change(data, kept.shards, dtype)
        sampled = len(data) * math.prod(sample_shape(data[0].shape))
        return self._join(weight, parts, [0] * len(data), sampled)

    def _join(
        self, whole: Tensor, parts: Sequence[Reading], first_units: Sequence[int], measured: int
    ) -> Reading:
        join = partial(_joined, dtype := self._dtype_of(whole), parts, first_units)
        reading = join() if parts[0].row else self._derive(dtype, join)
        # Updates may be sampled, and other processes may hold some of the shards.
        if measured < whole.size:
            reading.sampled_from = whole.size
        return reading

    def _is_on_one_cpu(self, tensor: Tensor) -> bool:
        return not self._on_device and _is_one_cpu(getattr(tensor, "sharding", None))

    def _is_on_host(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, jax.Array) or self._is_on_one_cpu(tensor)

    def _dtype_of(self, tensor: Tensor) -> str:
        return host.dtype_name(tensor.dtype)

    def _host_view(self, tensor: Tensor) -> tuple[Array, str, None]:
        array = to_numpy(tensor)
        return array, self._dtype_of(array), None


@lru_cache(maxsize=256)
def _is_one_cpu(sharding: Any) -> bool:
    return sharding is not None and [each.platform for each in sharding.device_set] == ["cpu"]


def _is_spread(tensor: Tensor) -> bool:
    return isinstance(tensor, jax.Array) and len(tensor.sharding.device_set) > 1


def _first_device(tensor: Tensor) -> Any:
    return tensor.addressable_shards[0].device


def _distinct_shards(tensor: Tensor) -> list[Any]:
    """One replica of each shard that this process holds, in a fixed order."""
    by_corner: dict[tuple[int, ...], Any] = {}
    for shard in tensor.addressable_shards:
        by_corner.setdefault(tuple(each.start or 0 for each in shard.index), shard)
    return [by_corner[corner] for corner in sorted(by_corner)]


def _measure_alike(shards: Sequence[Array], axis: int | None) -> list[Reading]:
    """Measure shards on the host, and look again so that they count into the same buckets."""
    parts = [host.measure(each, axis) for each in shards]
    if len(parts) == 1 or not (rough := merge(parts))["high"] > rough["low"]:
        return parts
    return [host.measure(each, axis, body=(rough["low"], rough["high"])) for each in shards]


def _joined(dtype: str, parts: Sequence[Reading], first_units: Sequence[int]) -> Reading:
    """The reading of a whole array. Shards that begin at the same unit hold the same units."""
    alike = defaultdict(list)
    for part, first in zip(parts, first_units, strict=True):
        alike[first].append(part)
    groups = [merge(alike[first]) for first in sorted(alike)]
    reading = Reading(dtype, merge(groups).row)
    if all(group.units for group in groups):
        units = [np.frombuffer(group.units or b"").reshape(2, -1) for group in groups]
        reading.units = np.concatenate(units, axis=1).tobytes()
    return reading
