"""Adding a batch, and what its losses were given, to a sample."""

from collections.abc import Iterator, Mapping
from typing import Any

from layerboard.keras_common.engine import Engine
from layerboard.keras_common.inventory import holds_numbers
from layerboard.keras_common.surroundings import Seen, size_of_example
from layerboard.model.setup import BatchMixing
from layerboard.session.sample import SampleBuilder


def add_batch(
    sample: SampleBuilder, engine: Engine, batch: Any, seen: Seen | None, first_size: int
) -> None:
    """`first_size` is the number of values per example that the first layer computes with."""
    is_split = isinstance(batch, tuple | list) and 0 < len(batch) <= 3
    inputs = list(_tensors(engine, batch[0] if is_split else batch))
    # Keras casts integers, such as raw pixels, for a layer that computes with them.
    are_values = len(inputs) == 1 and size_of_example(inputs[0]) == first_size
    sample.add_inputs(inputs, integers_are_values=are_values)
    sample.add_targets(_tensors(engine, batch[1:2] if is_split else ()))
    if seen is None:
        return
    for function, tensors in sorted(seen.losses.items()):
        targets, predictions, value, mask, weights = (_readable(engine, x) for x in tensors)
        if targets is not None and predictions is not None and len(predictions.shape):
            value = None if value is None or len(value.shape) else value
            masks = tuple(each for each in (mask, weights) if each is not None)
            sample.add_loss(function.call(targets, predictions, value, masks))
    for layer, output in seen.softmaxes.items():
        if inputs and tuple(inputs[0].shape[:1]) == tuple(output.shape[:1]):
            sample.facts.batch_mixing.append(BatchMixing("softmax", layer, list(output.shape)))


def _tensors(engine: Engine, value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]  # as compilers order them
    if isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(engine, each)
    elif (tensor := _readable(engine, value)) is not None:
        yield tensor


def _readable(engine: Engine, value: Any) -> Any:
    tensor = engine.readable(value)
    return tensor if tensor is not None and holds_numbers(tensor) and all(tensor.shape) else None
