"""`Ops` in TensorFlow: eager operations make the blocks, and graphs reduce them."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial, reduce
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from layerboard.backends.device.ops import MOST_WIDENED, TALLY_GROUP, Tensor
from layerboard.model.arrays import Array

# The devices on which XLA has failed.
_without_xla: set[str] = set()


def widen(tensor: Tensor) -> Tensor:
    tensor = tf.stop_gradient(tensor)  # or a tape would record, and hold, all that follows
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _where(condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
    """`tf.where` takes a Python float for a float32, whatever stands beside it."""
    dtype = (chosen if tf.is_tensor(chosen) else otherwise).dtype
    return tf.where(condition, *(tf.convert_to_tensor(each, dtype) for each in (chosen, otherwise)))


@cache
def _graph(stage: Callable[..., Any], ops: "TensorFlowOps", with_xla: bool) -> Any:
    return tf.function(partial(stage, ops), jit_compile=with_xla, autograph=False)


def _run(stage: Callable[..., Any], ops: "TensorFlowOps", *arguments: Any) -> Any:
    """By XLA where that works. It does not on Apple GPUs, nor without CUDA's libdevice."""
    if (device := tf.nest.flatten(arguments)[0].device) not in _without_xla:
        try:
            return _graph(stage, ops, True)(*arguments)
        except tf.errors.ResourceExhaustedError:
            raise
        except tf.errors.OpError:
            _without_xla.add(device)
    return _graph(stage, ops, False)(*arguments)


class TensorFlowOps:
    xp: Any = SimpleNamespace(
        where=_where,
        minimum=tf.minimum,
        maximum=tf.maximum,
        clip=tf.clip_by_value,
        sqrt=tf.sqrt,
        ones_like=tf.ones_like,
        log=tf.math.log,
        exp=tf.exp,
    )
    compiles = True

    def compile(self, stage: Callable[..., Any]) -> Any:
        return partial(_run, stage, self)

    def per_shape(self, work: Callable[..., Any]) -> Any:
        return partial(work, self)

    def device_of(self, tensor: Tensor) -> Any:
        return tensor.device

    def on(self, device: str) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = tf.device(device)
        return context

    def move(self, values: Array, device: str) -> Tensor:
        return tf.constant(values)

    def pack(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [_flat(each) for each in results]

    def post(self, outbox: list[Tensor], start: int, packed: list[Tensor], size: int) -> None:
        outbox += packed

    def download(self, outbox: Sequence[Tensor]) -> Array:
        dtype = max((each.dtype for each in outbox), key=lambda each: each.size)
        joined: Array = tf.concat([tf.cast(each, dtype) for each in outbox], 0).numpy()
        return joined

    def row(self, tensor: Tensor, stride: int, width: int) -> Tensor:
        values = widen(_flat(tensor) if stride == 1 else _flat(tensor)[::stride])
        short = width - values.shape[0]
        return tf.pad(values, [[0, short]], constant_values=math.nan) if short else _copy(values)

    def stack(self, rows: Sequence[Tensor], width: int) -> Tensor:
        return tf.stack(rows)

    def pieces(self, tensor: Tensor, width: int) -> list[Callable[[], Tensor]]:
        values = _flat(tensor)

        def piece(start: int) -> Tensor:
            return self.row(values[start : start + width], 1, width)[None]

        return [partial(piece, start) for start in range(0, values.shape[0], width)]

    def pick(self, tensor: Tensor, positions: Array) -> Tensor:
        return widen(tf.gather(_flat(tensor), positions))

    def units(self, tensor: Tensor, axis: int) -> list[Tensor]:
        # Seen as (before, units, after), and widened a slice at a time: float16 sums overflow.
        shape = tuple(tensor.shape)
        values = tf.reshape(tensor, [-1, shape[axis], math.prod(shape[axis + 1 :])])
        rows = max(1, MOST_WIDENED // math.prod(shape[axis:]))
        peaks, totals = [], []
        for start in range(0, values.shape[0], rows):
            part = widen(values[start : start + rows])
            peaks.append(tf.reduce_max(part, [0, 2]))
            totals.append(tf.reduce_sum(part, [0, 2]))
        return [
            reduce(tf.maximum, peaks),
            reduce(tf.add, totals) / (math.prod(shape) / shape[axis]),
        ]

    def finite_or(self, block: Tensor, value: float) -> Tensor:
        return _where(tf.math.is_finite(block), block, value)

    def multiply_add(self, block: Tensor, factor: Tensor, term: Tensor | float) -> Tensor:
        return block * factor + term

    def least(self, block: Tensor) -> Tensor:
        return tf.reduce_min(block, 1, keepdims=True)

    def most(self, block: Tensor) -> Tensor:
        return tf.reduce_max(block, 1, keepdims=True)

    def total(self, block: Tensor, dtype: Any) -> Tensor:
        return tf.reduce_sum(tf.cast(block, dtype), 1, keepdims=True)

    def sort(self, block: Tensor) -> Tensor:
        return tf.sort(block, 1)

    def take(self, block: Tensor, columns: Tensor) -> Tensor:
        return tf.gather(block, tf.cast(columns, tf.int32), batch_dims=1)

    def tally(self, block: Tensor, length: int) -> Tensor:
        # Deterministic mode refuses `bincount` on a GPU, but lets XLA scatter integers.
        groups = tf.cast(tf.reshape(block, [-1, TALLY_GROUP]), tf.int32)
        counters = groups + tf.range(groups.shape[0])[:, None] * (length + 1)
        in_all = groups.shape[0] * (length + 1)
        counts = tf.math.unsorted_segment_sum(tf.ones_like(groups), counters, in_all)
        by_row = tf.reshape(counts, [block.shape[0], -1, length + 1])
        return tf.cast(tf.reduce_sum(by_row[..., :length], 1), block.dtype)

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        return tf.concat(list(blocks), 1)


def _copy(tensor: Tensor) -> Tensor:
    """The value of a TF1 reference variable shares its buffer, which is updated in place."""
    return tf.raw_ops.DeepCopy(x=tensor)


def _flat(tensor: Tensor) -> Tensor:
    return tf.reshape(tensor, [-1])
