"""Flax's `DynamicScale` and Optax's `apply_if_finite`, which skip an update that is not finite."""

from typing import Any

import jax

from layerboard.backends.jax.step import trees
from layerboard.session.sample import SampleBuilder


def before_call(sample: SampleBuilder, arguments: trees.Arguments) -> None:
    if found := trees.nodes_named(arguments, "DynamicScale", "ApplyIfFiniteState"):
        sample.skips_overflow, sample.facts.loss_scale = True, _loss_scale_in(found)


def after_call(sample: SampleBuilder, result: Any, state: Any) -> None:
    """Their own state tells of a skipped update even where the gradients are not read."""
    if not sample.skips_overflow:
        return
    if scale := sample.facts.loss_scale:
        sample.facts.skipped = (_loss_scale_in(result) or scale) < scale
        for key in sample.readings.get("activation_gradients", ()):
            sample.divide("activation_gradients", key, scale)
    for guard in trees.nodes_named(state, "ApplyIfFiniteState"):
        (was_finite,) = jax.tree.leaves(guard.last_finite)  # NNX keeps it in a variable
        sample.facts.skipped |= not trees.number_of(was_finite)


def _loss_scale_in(tree: Any) -> float | None:
    scales = trees.nodes_named(tree, "DynamicScale")
    return trees.number_of(scales[0].scale) if len(scales) == 1 else None
