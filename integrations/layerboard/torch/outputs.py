"""Finding the tensors in whatever a module takes or returns."""

import dataclasses
from collections.abc import Iterator, Mapping

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_DEEPEST = 6


def tensors_in(value: object, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, PackedSequence):
        yield value.data
    elif depth < _DEEPEST:
        for part in _parts(value):
            yield from tensors_in(part, depth + 1)


def _parts(value: object) -> list[object] | tuple[object, ...]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()
