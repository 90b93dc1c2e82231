"""layerboard for JAX and Flax: `train_step = watch(train_step)`."""

from layerboard.notices import needs

with needs("jax", "jax"):
    from layerboard.jax.watcher import Watcher, watch

__all__ = ["Watcher", "watch"]
