"""Measuring the weights, gradients and updates of one sampled step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from layerboard.devices.torch import Meter
from layerboard.recorder.recorder import Recorder
from layerboard.recorder.sample import ParameterId, Sample
from layerboard.stats.reading import Reading
from layerboard.torch import internals, shards
from layerboard.torch.inventory import Weight
from layerboard.torch.ranks import Ranks
from torch import Tensor


class ParameterReader:
    """Plain tensors are measured as they come. Sharded ones wait for `exchange`."""

    def __init__(self, sample: Sample, recorder: Recorder, meter: Meter, ranks: Ranks) -> None:
        self.sample = sample
        # Readings of vectors of gradient norms, which together give the whole model's.
        self.norms: list[Reading] = []
        self._kinds = recorder.options.kinds
        self._notices = recorder.notices
        self._meter = meter
        self._ranks = ranks
        self._kept: dict[ParameterId, Any] = {}
        self._shards: list[tuple[shards.Shard, Callable[[Reading], None]]] = []

    def read_weights(self, weights: Sequence[Weight]) -> None:
        if "weights" not in self._kinds:
            return
        plain, sharded = self._split(weights)
        self._fill(self.sample.weights, plain, lambda _, tensor: self._meter.measure(tensor))
        for name, tensor, _ in sharded:
            self._defer(self.sample.weights, name, tensor, partial(shards.local_part, tensor))

    def read_gradients(self, weights: Sequence[Weight], scale: Tensor | None) -> None:
        """`scale` is a loss scale that the gradients still carry."""
        if "gradients" not in self._kinds:
            return

        def unscaled(gradient: Tensor | None) -> Tensor | None:
            if gradient is None or scale is None:
                return gradient
            return gradient.to(torch.promote_types(gradient.dtype, scale.dtype)) / scale.to(
                gradient.device
            )

        plain, sharded = self._split(weights)
        plain = [(name, unscaled(tensor.grad)) for name, tensor in plain if tensor.grad is not None]
        self._fill(self.sample.gradients, plain, lambda _, gradient: self._meter.measure(gradient))
        for name, tensor, _ in sharded:
            self._defer(
                self.sample.gradients, name, tensor, partial(_local_gradient, tensor, unscaled)
            )

    def keep(self, weights: Sequence[Weight]) -> None:
        if "updates" in self._kinds:
            plain, sharded = self._split(weights)
            self._fill(self._kept, plain, lambda _, tensor: self._meter.keep(tensor))
            self._fill(
                self._kept,
                [each[:2] for each in sharded],
                lambda _, each: shards.update_sample(each),
            )

    def read_updates(self, weights: Sequence[Weight]) -> None:
        if "updates" not in self._kinds:
            return
        kept, updates = self._kept, self.sample.updates
        plain, sharded = self._split(weights)
        plain = [each for each in plain if each[0] in kept]
        self._fill(updates, plain, lambda name, tensor: self._meter.change(tensor, kept[name]))
        for name, tensor, _ in sharded:
            change = partial(
                lambda name, tensor: shards.update_sample(tensor) - kept[name], name, tensor
            )
            self._defer(updates, name, tensor, change)

    def exchange(self) -> None:
        """Measure the waiting shards, together with every other rank."""
        waiting, self._shards = self._shards, []
        if not waiting:
            return
        if not self._ranks.all_present():
            self._notices.warn(
                "sharded parameters are left out, because not every rank took part. Call watch() "
                "on every rank, and close() on every rank before destroying the process group."
            )
            return
        readings, error = shards.measure_across_ranks([each for each, _ in waiting], self._meter)
        for (_, store), reading in zip(waiting, readings, strict=True):
            if reading is not None:
                store(reading)
        if error:
            self._notices.fail("measure a shard", error)

    def read_norms(self, weights: Sequence[Weight], norms: dict[int, Tensor]) -> None:
        """Add these weights' gradient norms, of which a sharded one is this rank's share."""
        groups: dict[object, tuple[Tensor, list[Tensor]]] = {}
        for _, tensor, _ in weights:
            layout = (tensor.device_mesh, tensor.placements) if shards.is_sharded(tensor) else None  # type: ignore[attr-defined]
            if (norm := norms.get(id(tensor))) is not None or layout:
                group = groups.setdefault(layout or tensor.device, (tensor, []))
                group[1].extend([] if norm is None else [norm])
        for like, values in groups.values():
            if shards.is_sharded(like):
                shard = shards.Shard(like, partial(lambda v: torch.stack(v) if v else None, values))
                self._shards.append((shard, self.norms.append))
            else:
                self.norms.append(self._meter.measure(torch.stack(values)))

    def _split(
        self, weights: Sequence[Weight]
    ) -> tuple[list[tuple[ParameterId, Any]], list[Weight]]:
        """The logged weights that this rank measures alone, and those that all measure together."""
        plain, sharded = [], []
        for weight in weights:
            name, tensor, logged = weight
            if not logged:
                continue
            if type(tensor) is not torch.nn.Parameter and hasattr(tensor, "placements"):
                sharded.append(weight)
            elif internals.is_flat_shard(tensor):
                self._notices.warn(
                    "parameters sharded by FSDP1 or DeepSpeed are left out, since this rank's "
                    "piece would give wrong numbers. FSDP2 (fully_shard) is supported."
                )
            elif self._ranks.is_first:
                plain.append((name, tensor))
        return plain, sharded

    def _fill(
        self,
        results: dict[ParameterId, Any],
        tensors: Sequence[tuple[ParameterId, Any]],
        measure: Callable[[ParameterId, Any], Any],
    ) -> None:
        for name, tensor in tensors:
            try:
                results[name] = measure(name, tensor)
            except Exception as error:
                remedy = f"It was {name[1]!r} of {name[0]!r}, which exclude= can leave out."
                self._notices.fail("measure a parameter", error, remedy)

    def _defer(
        self,
        results: dict[ParameterId, Reading],
        name: ParameterId,
        like: Tensor,
        values: Callable[[], Tensor | None],
    ) -> None:
        def store(reading: Reading) -> None:
            if results is self.sample.updates:
                reading.dtype = str(like.dtype).removeprefix("torch.")
                reading.sampled_from = like.numel() if reading["count"] < like.numel() else 0
            results[name] = reading

        self._shards.append((shards.Shard(like, values), store))


def _local_gradient(
    weight: Tensor, unscaled: Callable[[Tensor | None], Tensor | None]
) -> Tensor | None:
    if weight.grad is None:
        return None
    return unscaled(shards.local_part(shards.placed_like(weight.grad, weight)))
