"""Telling which frozen weights are as they were, so that their readings can be used again."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from layerboard.backends.torch import internals, streams
from layerboard.backends.torch.ops import TorchOps
from layerboard.backends.torch.outputs import is_plain
from layerboard.backends.torch.shards import Memo, local_part
from layerboard.stats.sampling import update_stride

# A write through `.data`, as to an average of weights, leaves a tensor's version as it was. So up
# to this many values are compared too.
_MOST_COMPARED = 4096


class FrozenWeights:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Hashable, Memo]] = {}

    @torch.no_grad()
    def memos(self, weights: Sequence[Tensor]) -> dict[int, Memo]:
        """By the id of each weight, a place for readings. It is emptied by any change."""
        by_device: dict[torch.device, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for weight in weights:
            if not weight.is_inference():  # which has no version
                values = local_part(weight).detach()
                if is_plain(values) and values.untyped_storage().nbytes():
                    by_device[values.device].append((weight, values))
        known, self._known = self._known, {}
        for found in by_device.values():
            samples = _samples([values for _, values in found])
            for (weight, values), sample in zip(found, samples, strict=True):
                layout = values.data_ptr(), values.shape, values.stride(), values.dtype
                state = layout, internals.version_of(weight), hash(sample)
                before, memo = known.get(id(weight), (None, {}))
                self._known[id(weight)] = state, memo if before == state else {}
        return {key: memo for key, (_, memo) in self._known.items()}


def _samples(tensors: list[Tensor]) -> list[bytes]:
    """Some values of each tensor, all in one transfer."""
    strides = (update_stride(each.numel(), _MOST_COMPARED) for each in tensors)
    parts = [TorchOps().sample(*pair).view(-1) for pair in zip(tensors, strides, strict=True)]
    values, start, samples = streams.download(torch.cat(parts)), 0, []
    for part in parts:
        samples.append(values[start : (start := start + len(part))].tobytes())
    return samples
