"""layerboard for Lightning: `Trainer(logger=BoardLogger())`."""

from layerboard.notices import needs

with needs("lightning", "lightning", "torch", "fsspec"):
    from layerboard.lightning.logger import BoardLogger

__all__ = ["BoardLogger"]
