"""layerboard for PyTorch: `watch(model)`."""

from layerboard.notices import needs

with needs("torch", "torch"):
    from layerboard.torch.watcher import Watcher, watch

__all__ = ["Watcher", "watch"]
