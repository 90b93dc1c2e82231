"""layerboard for Lightning: `Trainer(logger=BoardLogger())`."""

from layerboard.notices import needs

with needs("lightning", "lightning", "torch"):
    from layerboard.lightning.logger import BoardLogger

__all__ = ["BoardLogger"]
