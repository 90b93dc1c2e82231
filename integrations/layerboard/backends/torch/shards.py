"""Statistics of whole `DTensor`s, from their shards, with nothing gathered.

Every rank measures its shards. One all-reduce agrees on each tensor's range, and a second sums the
counts in the buckets of that range. The number of collectives does not grow with the model.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from layerboard.backends.torch import internals
from layerboard.backends.torch.meter import DTYPE_NAMES, Meter
from layerboard.backends.torch.ops import TorchOps
from layerboard.model.arrays import Array
from layerboard.notices import Notices
from layerboard.session.ranks import Ranks
from layerboard.stats import pooling
from layerboard.stats.reading import Body, Reading
from layerboard.stats.sampling import update_stride

# The readings of an unchanged tensor, by the body that they were given, if any.
Memo = dict[Body | None, Reading]

_PLAIN = (Tensor, nn.Parameter, type(None))


def _placements(tensor: Tensor | None) -> tuple[Any, ...]:
    return () if type(tensor) in _PLAIN else getattr(tensor, "placements", ())


def is_sharded(tensor: Tensor) -> bool:
    return any(not each.is_replicate() for each in _placements(tensor))


def is_partial(tensor: Tensor | None) -> bool:
    """Whether each rank holds a term of a sum, rather than some of the values."""
    return any(each.is_partial() for each in _placements(tensor))


def local_part(tensor: Any) -> Tensor:
    local: Tensor = tensor.detach().to_local() if _placements(tensor) else tensor
    return local


def local_activation(tensor: Any) -> Tensor:
    if is_partial(tensor):
        raise ValueError("each rank holds only a term of its sum")
    local = local_part(tensor)
    # The output of a collective that may still be under way.
    return local.wait() if hasattr(local, "wait") else local.as_subclass(Tensor)


def layout_of(tensor: Any) -> object:
    """Equal for tensors whose parts lie in the same places."""
    return (tensor.device_mesh, tensor.placements) if _placements(tensor) else tensor.device


def gradient_shard(weight: Any) -> "Shard":
    """A gradient that is not placed like its weight, such as a partial sum, takes a collective."""
    if (gradient := weight.grad) is None:
        return Shard(weight, lambda: None)
    if _placements(gradient) == _placements(weight):
        return Shard(weight, partial(local_part, gradient))
    return Shard(
        weight,
        lambda: local_part(gradient.redistribute(placements=weight.placements)),
        moved_from=_placements(gradient),
    )


def _update_sample(weight: Tensor) -> Tensor:
    """This rank's share of the values that are kept to measure an update."""
    values: Tensor = TorchOps().sample(local_part(weight), update_stride(weight.numel()))
    return values


@dataclass
class Shard:
    """Values to be measured across the ranks over which `like` is sharded; None where absent."""

    like: Any
    values: Callable[[], Tensor | None]
    is_update: bool = False
    # The placements that `values` redistributes from, by a collective.
    moved_from: tuple[Any, ...] = ()
    memo: Memo = field(default_factory=dict)


class ShardMeter:
    """A meter that also takes `DTensor`s and `Shard`s, whose readings `exchange` fills.

    All ranks must give it the same ones in the same order.
    """

    def __init__(self, meter: Meter, ranks: Ranks, notices: Notices) -> None:
        self._meter, self._ranks, self._notices = meter, ranks, notices
        self._waiting: list[tuple[Shard, Reading]] = []

    def measure(self, tensor: Any, unit_axis: int | None = None) -> Reading:
        if isinstance(tensor, Shard):
            self._waiting.append((tensor, reading := Reading("")))
            return reading
        if _placements(tensor):
            return self.measure(Shard(tensor, partial(local_part, tensor)))
        return self._meter.measure(tensor, unit_axis)

    def keep(self, weight: Tensor) -> Any:
        if not _placements(weight):
            return self._meter.keep(weight)
        try:
            return _update_sample(weight)
        except Exception as error:  # this rank must still take part in the exchange
            return error

    def change(self, weight: Tensor, kept: Any) -> Reading:
        def difference() -> Tensor:
            if isinstance(kept, Exception):
                raise kept
            change: Tensor = _update_sample(weight) - kept
            return change

        if _placements(weight):
            return self.measure(Shard(weight, difference, is_update=True))
        return self._meter.change(weight, kept)

    def exchange(self) -> None:
        """Measure the waiting shards, together with the other ranks that hold parts of them."""
        waiting, self._waiting = self._waiting, []
        if internals.default_store is None:  # which has had its warning
            return
        by_mesh: dict[Any, list[tuple[Shard, Reading]]] = defaultdict(list)
        for each in waiting:
            by_mesh[each[0].like.device_mesh].append(each)
        for mesh, group in by_mesh.items():
            # Only rank 0 writes, so a later stage of a pipeline has nothing to do.
            if 0 in (members := mesh.mesh.flatten().tolist()):
                self._fill(self._agreed(group, members))

    def _agreed(
        self, group: list[tuple[Shard, Reading]], members: list[int]
    ) -> list[tuple[Shard, Reading]]:
        """The shards for which all these ranks will issue the same collectives."""
        layouts = str([(each.like.shape, each.like.placements) for each, _ in group])
        moves = str([each.moved_from for each, _ in group])
        if self._ranks.all_propose(layouts + moves, members):
            return group
        if self._ranks.all_propose(layouts, members):
            self._notices.warn(
                "a gradient is a partial sum on some ranks and is missing on others. In such a "
                "step, the gradients that are partial sums are left out."
            )
            return [(Shard(e.like, lambda: None) if e.moved_from else e, r) for e, r in group]
        if dist.is_initialized():
            self._notices.warn(
                "sharded parameters are left out, because not every rank took part. Call watch() "
                "on every rank."
            )
        elif self._ranks.is_first:
            self._notices.warn(
                "the final weights of sharded parameters are left out, as the process group is "
                "gone. To have them, call close() on every rank before destroy_process_group()."
            )
        return []

    def _fill(self, group: list[tuple[Shard, Reading]]) -> None:
        if not group:
            return
        wholes, error = _measure_across_ranks([each for each, _ in group], self._meter)
        for (shard, reading), whole in zip(group, wholes, strict=True):
            if whole is not None:
                reading.dtype, reading.row = whole.dtype, whole.row
                if shard.is_update:
                    size, reading.dtype = shard.like.numel(), DTYPE_NAMES[shard.like.dtype]
                    reading.sampled_from = size if whole["count"] < size else 0
        if error:
            self._notices.fail("measure a shard", error)

    def collect(self) -> None:
        """Shards that have not been exchanged stay empty."""
        self._meter.collect()


def _await_release(tensor: Tensor) -> None:
    """Gloo's thread may still hold the tensor. To free it while Python exits would abort."""
    for _ in range(250 if tensor.is_cpu else 0):
        if not internals.is_held_elsewhere(tensor):
            return
        time.sleep(0.001)


def _measure_here(shard: Shard, body: Body | None, meter: Meter) -> Reading | None:
    memo = shard.memo
    if not (body in memo and memo[body].row):
        if (values := shard.values()) is None:
            return None
        for earlier in memo.keys() - {None}:
            del memo[earlier]
        memo[body] = meter.count(values, *body) if body else meter.measure(values)
    return memo[body]


def _measure_across_ranks(
    shards: Sequence[Shard], meter: Meter
) -> tuple[list[Reading | None], Exception | None]:
    """A reading of each whole tensor, and the first error on this rank.

    All ranks must pass the same list. One that fails still takes part, and marks the tensor absent.
    """
    layouts: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for position, shard in enumerate(shards):
        axes = [axis for axis, each in enumerate(shard.like.placements) if not each.is_replicate()]
        layouts[(shard.like.device_mesh, *axes)].append(position)
    errors: list[Exception] = []

    def measure_all(bodies: Sequence[Body | None]) -> list[Reading | None]:
        readings: list[Reading | None] = [None] * len(shards)
        try:
            with meter.together():
                for position, (shard, body) in enumerate(zip(shards, bodies, strict=True)):
                    try:
                        readings[position] = _measure_here(shard, body, meter)
                    except Exception as error:
                        errors.append(error)
            meter.collect()
        except Exception as error:
            errors.append(error)
            return [None] * len(shards)
        return readings

    def all_reduce(table: Array, operation: Any) -> Array:
        for (mesh, *axes), positions in layouts.items():
            part = torch.from_numpy(table[positions]).to(mesh.device_type)
            for axis in axes:
                dist.all_reduce(part, operation, mesh.get_group(axis))
                _await_release(part)
            table[positions] = part.cpu().numpy()
        return table

    first = measure_all([None] * len(shards))
    ranges = all_reduce(pooling.ranges(first), dist.ReduceOp.MAX)
    second = measure_all([pooling.body(each) for each in ranges])
    sums = all_reduce(pooling.sums(second, ranges), dist.ReduceOp.SUM)
    return pooling.readings(second, ranges, sums), next(iter(errors), None)
