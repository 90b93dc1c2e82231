"""Gathering tensors for the kernels, with the plain path for whatever those cannot do."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from layerboard.backends.device import copies
from layerboard.backends.device.batches import Batches
from layerboard.backends.device.copies import Kept
from layerboard.backends.device.reduction import Given
from layerboard.backends.torch.fused import launcher, self_check
from layerboard.backends.torch.fused.jobs import MOST_JOBS
from layerboard.backends.torch.fused.launcher import Job, Launch, Variant
from layerboard.backends.torch.ops import TorchOps
from layerboard.notices import Notices, cause_of
from layerboard.stats.reading import Reading
from layerboard.stats.sampling import MOST_KEPT

# A tensor up to this size is copied, in one launch, so that it can wait for others.
MOST_COPIED = MOST_KEPT

_checked: set[tuple[torch.device, Variant]] = set()
# Why the kernels are no longer used on a device.
_failures: dict[torch.device, str] = {}


class FusedBatches(Batches):
    """The work under way on one stream of a device."""

    def __init__(self, ops: TorchOps, device: torch.device, notices: Notices) -> None:
        super().__init__(ops, device)
        # Whether tensors stay as they are until `launch_waiting`.
        self.may_borrow = False
        self._device, self._notices = device, notices
        self._groups: dict[Variant, list[Job]] = defaultdict(list)
        self._launches: list[Launch] = []
        # Readings that were promised before the kernels failed, each with the plain path's.
        self._redone: list[tuple[Reading, Reading]] = []

    def measure(
        self, shards: Sequence[Tensor], dtype: str, axis: int | None, given: Given
    ) -> list[Reading]:
        (tensor,) = shards
        if self._has_failed():
            return super().measure(shards, dtype, axis, given)
        if is_copied := tensor.numel() <= MOST_COPIED and not self.may_borrow:
            tensor = TorchOps().sample(tensor, 1)
        return self._add(tensor, dtype, axis, given, may_wait=is_copied or self.may_borrow)

    def change(self, shards: Sequence[Tensor], kept: Sequence[Kept], dtype: str) -> list[Reading]:
        if self._has_failed():
            return super().change(shards, kept, dtype)
        moved = copies.difference(self._ops, shards[0], kept[0], dtype)
        return self._add(moved.view(kept[0].sample_shape), dtype, None, Given(), may_wait=True)

    def launch_waiting(self) -> None:
        while self._groups:
            self._launch(*self._groups.popitem())

    def collect(self) -> None:
        self.launch_waiting()
        if self._launches:
            with self._ops.on(self._device):
                launcher.fill(self._launches)
        super().collect()
        for reading, plain in self._redone:
            reading.row, reading.units = plain.row, plain.units

    def _add(
        self, tensor: Tensor, dtype: str, axis: int | None, given: Given, may_wait: bool
    ) -> list[Reading]:
        if (job := launcher.job_for(tensor, axis, given, dtype)) is None:
            return super().measure([tensor], dtype, axis, given)
        if may_wait:
            (group := self._groups[variant := job.variant]).append(job)
            if len(group) == MOST_JOBS:
                self._launch(variant, self._groups.pop(variant))
        else:
            self._launch(job.variant, [job])
        return [job.reading]

    def _launch(self, variant: Variant, group: list[Job]) -> None:
        if (device := self._device) not in _failures:
            try:
                with self._ops.on(device):
                    if (device, variant) not in _checked:
                        self_check.check(device, variant)
                        _checked.add((device, variant))
                    self._launches.append(launcher.launch(group, variant))
                return
            except torch.OutOfMemoryError:
                raise  # the plain path would need more
            except Exception as error:
                _failures[device] = cause_of(error)
        for tensor, axis, given, _, reading in group:
            (plain,) = super().measure([tensor], reading.dtype, axis, given)
            self._redone.append((reading, plain))
        self._has_failed()

    def _has_failed(self) -> bool:
        """The user is told, once."""
        if cause := _failures.get(self._device):
            self._notices.warn(
                f"the fused GPU kernel is not used ({cause}). Plain PyTorch operations give the "
                "same numbers, but a sampled step takes longer. The kernel needs the Triton that "
                "comes with PyTorch on Linux, and a C compiler.",
                key="fused kernel",
            )
        return cause is not None
