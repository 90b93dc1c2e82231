"""The tensors that make up one training step of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow.compat.v1 as tf

from layerboard.tf1 import replicas
from layerboard.tf1.gradients import Pairs, are_as_computed, before_clipping, of_all


@dataclass
class TrainingStep:
    """What is known of a training step before its update is built."""

    loss: tf.Tensor
    # As they are handed to the optimizer, and as they were before clipping, if that is known.
    pairs: Pairs
    unclipped: Pairs | None
    # Whether `pairs` are from "before" or "after" the place where any clipping is done.
    clipping: str = "after"
    # Variables that are trained, by gradients which could not be found.
    untraced: Sequence[tf.Variable] = ()
    learning_rate: tf.Tensor | None = None
    loss_scale: tf.Tensor | None = None
    # Whether the optimizer makes no update if a gradient is not finite.
    skips_overflow: bool = False
    global_step: tf.Variable | None = None
    # Whether the update increments the global step.
    increments: bool = False
    # A loss that is not finite raises, and the update is not made.
    halts_on_nan: bool = False
    # The losses of the replicas after the first.
    other_losses: Sequence[tf.Tensor] = ()

    @classmethod
    def given(cls, losses: Sequence[tf.Tensor], pairs: Pairs) -> "TrainingStep":
        """For pairs from `compute_gradients`, which the user may have clipped already."""
        if are_as_computed(pairs):
            step = cls(losses[0], pairs, pairs, "before")
        else:
            step = cls(losses[0], pairs, before_clipping(pairs), "after")
        step.global_step, step.other_losses = tf.train.get_global_step(), losses[1:]
        return step

    @property
    def losses(self) -> list[tf.Tensor]:
        return [self.loss, *self.other_losses]

    def of_all_replicas(self) -> "TrainingStep":
        first, *others = every = replicas.gather(self)
        if not others:
            return first
        pairs = unclipped = of_all([each.pairs for each in every])
        if first.unclipped is not first.pairs:
            unclipped = of_all([each.unclipped or [] for each in every])
        losses = [each.loss for each in others]
        return replace(first, pairs=pairs, unclipped=unclipped, other_losses=losses)

    def scalar_loss(self) -> tf.Tensor:
        """The replicas' gradients are summed, so what they minimize is the sum of their losses."""
        means = [each if each.shape.rank == 0 else tf.reduce_mean(each) for each in self.losses]
        return tf.add_n(means) if self.other_losses else means[0]

    def tensors(self) -> list[tf.Tensor]:
        """What the update needs anyway."""
        needed = [self.losses, self.learning_rate, [gradient for gradient, _ in self.pairs]]
        return [each for each in tf.nest.flatten(needed, True) if each is not None]
