"""layerboard for a `GradientTape` loop: `watch(model, optimizer)`."""

from layerboard.notices import needs

with needs("tensorflow", "tensorflow"):
    from layerboard.tensorflow.watcher import Watcher, watch

__all__ = ["Watcher", "watch"]
