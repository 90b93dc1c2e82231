"""Finding the gradients of layers' outputs among the ops of a graph's own backward pass.

Reading them there adds no work to a step. Only the ops' names say which is whose.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from layerboard.tf1.gradients import GRADIENT_OF, PASSING_ON, tensors_of
from layerboard.tf1.subgraph import Subgraph, ancestors
from layerboard.tf1.training_step import TrainingStep


class OutputGradient(NamedTuple):
    scaled: tf.Tensor
    # The gradient of the loss itself, which is the loss scale, whoever has applied it.
    scale: tf.Tensor | None

    def unscaled(self, admit: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        gradient = admit(self.scaled)
        if self.scale is None:
            return gradient
        wide = tf.float64 if gradient.dtype == tf.float64 else tf.float32
        return tf.cast(gradient, wide) / tf.cast(tf.reduce_max(admit(self.scale)), wide)


class Backward:
    def __init__(self, training: TrainingStep) -> None:
        self._loss_scale = training.loss_scale
        self._forward = Subgraph(training.losses)
        # By the name of a forward op, the ops that differentiate it.
        self._scopes: dict[str, set[tf.Operation]] = defaultdict(set)
        for op in ancestors(tensors_of(training.pairs)):
            if op not in self._forward and (found := GRADIENT_OF.search(op.name)):
                self._scopes[found[1]].add(op)

    def leads_to_a_loss(self, output: tf.Tensor) -> bool:
        """A softmax does not, if the loss reads its logits."""
        return output.op in self._forward

    def gradient(self, loss: tf.Tensor, output: tf.Tensor) -> OutputGradient | None:
        if (scaled := self._gradient_of(output)) is None:
            return None
        scale = self._gradient_of(loss)
        return OutputGradient(scaled, self._loss_scale if scale is None else scale)

    def _gradient_of(self, tensor: tf.Tensor) -> tf.Tensor | None:
        """It is the one tensor that enters its op's scope from the rest of the backward pass."""
        pending = [tensor]
        while pending:
            op = pending.pop().op
            if scope := self._scopes.get(op.name):
                given = {
                    found.name: found
                    for user in scope
                    for each in user.inputs
                    if each.op not in scope and each.op not in self._forward
                    if each.dtype == tensor.dtype.base_dtype
                    if (found := _dense(each, user)).shape.is_compatible_with(tensor.shape)
                }
                if len(given) == 1:
                    return next(iter(given.values()))
            elif op.type in PASSING_ON:
                inputs = op.inputs[:1] if op.type == "Sub" else op.inputs
                pending += [
                    each
                    for each in inputs
                    if self._forward.sole_consumer(each) is op
                    and each.shape.is_compatible_with(tensor.shape)
                ]
        return None


def _dense(gradient: tf.Tensor, user: tf.Operation) -> tf.Tensor:
    """The gradient of an output that is gathered from comes as rows, which are then summed."""
    is_rows = user.type == "UnsortedSegmentSum" and user.inputs[0] is gradient
    return user.outputs[0] if is_rows else gradient
