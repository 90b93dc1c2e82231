"""What the classic functions do to gradients, and the summaries that they make of them.

A sparse gradient may name one row several times. The norm that is logged is taken after those are
summed. Clipping counts each apart, as `tf.contrib` and tf-slim did, or training would differ.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow.compat.v1 as tf

from layerboard.tf1 import replicas
from layerboard.tf1.gate import GRADIENTS_SCOPE, our_scope

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
Pairs: TypeAlias = list[tuple[Gradient | None, tf.Variable]]

# tf.gradients names its ops after those that it differentiates.
GRADIENT_OF = re.compile(r"(?:^|/)gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")
# These may hand their gradient on as it is, and leave no op with their name.
PASSING_ON = frozenset({"Identity", "Add", "AddV2", "AddN", "Sub"})
# The names of the ops that `tf.clip_by_*` make. Each takes the clipped tensor as its first input.
_CLIPPING = re.compile(
    r"(.*/)?clip_by_(global_norm|norm|average_norm|value)(_\d+)?"
    r"(/(mul(_\d+)?|truediv(_\d+)?|Minimum|_\d+))?"
)
_BACKWARD = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")


def plain(losses: Sequence[tf.Tensor], variables: list[tf.Variable]) -> Pairs:
    """The gradients of the sum of `losses`, free of the caller's control dependencies."""
    copies = [copy for variable in variables for copy in replicas.copies(variable)]
    with our_scope(losses[0].graph, GRADIENTS_SCOPE):
        found = iter(tf.gradients(list(losses), copies) if copies else ())
    return [(_terms(next(found) for _ in replicas.copies(each)), each) for each in variables]


def of_all(each_replica: Sequence[Pairs]) -> Pairs:
    """The replicas' pairs as one list, in which a gradient is the tuple of its terms."""
    together = zip(*each_replica, strict=True)
    return [(_terms(gradient for gradient, _ in pairs), pairs[0][1]) for pairs in together]


def before_clipping(pairs: Pairs) -> Pairs | None:
    """The pairs as they were before `tf.clip_by_norm` and its like. None if there is none."""

    def source(gradient: Any) -> Any:
        if isinstance(gradient, tuple):
            return tuple(map(source, gradient))
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(source(gradient.values), gradient.indices)
        while _CLIPPING.fullmatch(gradient.op.name) and gradient.op.inputs:
            gradient = gradient.op.inputs[0]
        return gradient

    is_clipped = any(source(each) is not each for each in tensors_of(pairs))
    return _changed(pairs, lambda gradient, _: source(gradient)) if is_clipped else None


def are_as_computed(pairs: Pairs) -> bool:
    """Whether the gradients come straight from the backward pass, to judge by their ops' names."""

    def is_raw(op: tf.Operation) -> bool:
        while op.type == "Identity" and not _BACKWARD.search(op.name):
            op = op.inputs[0].op
        return bool(_BACKWARD.search(op.name))

    return all(is_raw(each.op) for each in tensors_of(pairs))


def norm_of_clipping(ops: Iterable[tf.Operation]) -> tf.Tensor | None:
    """The norm that `tf.clip_by_global_norm` works out anyway, if these ops have just one."""
    found = [op for op in ops if op.type == "Sqrt" and op.name.endswith("/global_norm")]
    return found[0].outputs[0] if len(found) == 1 else None


def tensors_of(pairs: Pairs) -> list[tf.Tensor]:
    """The tensors that hold the gradients' values."""
    terms = tf.nest.flatten([gradient for gradient, _ in pairs])
    return [getattr(each, "values", each) for each in terms if each is not None]


def values_of(gradient: Gradient) -> tf.Tensor:
    """A dense gradient, or the rows that a sparse one touches, each once."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, positions = tf.unique(gradient.indices)
    return tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))


def global_norm(gradients: Iterable[Gradient | None]) -> tf.Tensor:
    return _norm_of([values_of(each) for each in gradients if each is not None])


def with_noise(pairs: Pairs, scale: Any) -> Pairs:
    def noisy(gradient: Gradient, _: tf.Variable) -> Gradient:
        dense = tf.convert_to_tensor(gradient)
        return dense + tf.truncated_normal(tf.shape(dense), dtype=dense.dtype) * scale

    return _changed(pairs, noisy)


def multiplied(
    pairs: Pairs, multipliers: Mapping[Any, Any], name_of: Callable[[tf.Variable], str]
) -> Pairs:
    def multiply(gradient: Gradient, variable: tf.Variable) -> Gradient:
        factor = multipliers.get(variable, multipliers.get(name_of(variable)))
        if factor is None:
            return gradient
        factor = tf.cast(tf.convert_to_tensor(factor, dtype_hint=gradient.dtype), gradient.dtype)
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(
                gradient.values * factor, gradient.indices, gradient.dense_shape
            )
        return gradient * factor

    return _changed(pairs, multiply)


def clipped_together(pairs: Pairs, limit: float) -> Pairs:
    gradients = [gradient for gradient, _ in pairs]
    clipped, _ = tf.clip_by_global_norm(gradients, limit, use_norm=_norm_of(tensors_of(pairs)))
    return [(gradient, variable) for gradient, (_, variable) in zip(clipped, pairs, strict=True)]


def clipped_each(pairs: Pairs, limit: float) -> Pairs:
    return _changed(pairs, lambda gradient, _: tf.clip_by_norm(gradient, limit))


def summarize_values(name: str, gradient: Gradient) -> None:
    """The stock histogram op raises on NaN and infinity, so it gets the finite values only."""
    with tf.name_scope("finite_values"):
        values = tf.reshape(values_of(gradient), [-1])
        finite = tf.boolean_mask(values, tf.is_finite(values))
    tf.summary.histogram(name, finite)


def _norm_of(values: list[tf.Tensor]) -> tf.Tensor:
    if len({each.dtype for each in values}) > 1:
        values = [tf.cast(each, tf.float64) for each in values]
    return tf.linalg.global_norm(values)


def _terms(gradients: Iterable[Gradient | None]) -> Any:
    """The replicas' gradients of one variable, to be added up later, on sampled steps only."""
    terms = tuple(each for each in gradients if each is not None)
    return terms if len(terms) > 1 else next(iter(terms), None)


def _changed(pairs: Pairs, change: Callable[[Gradient, tf.Variable], Gradient]) -> Pairs:
    return [
        (None if gradient is None else change(gradient, variable), variable)
        for gradient, variable in pairs
    ]
