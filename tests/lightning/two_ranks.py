"""Fits with one of Lightning's distributed strategies, for test_distributed.py."""

import sys
from pathlib import Path

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from layerboard.lightning import BoardLogger
from tests.lightning.helpers import Module, batches, trainer


class Saving(Module):
    def on_train_end(self):
        weights = [p.to_local() if isinstance(p, DTensor) else p for p in self.parameters()]
        name = "watched" if self.logger else "plain"
        torch.save([each.detach() for each in weights], f"{name}_{self.global_rank}.pt")


class Sharded(Saving):
    def configure_model(self):
        for layer in self.children():
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def fit(strategy, logger):
    sharded = strategy == "fsdp2"
    if sharded:
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    fitting = trainer(logger, strategy=strategy, devices=2, use_distributed_sampler=False)
    fitting.fit(Sharded() if sharded else Saving(), Halves())
    return fitting


class Halves:
    """Gives each rank its half of each step's batch."""

    def __len__(self):
        return 3

    def __iter__(self):
        return iter(list(batches(3, parts=2))[torch.distributed.get_rank() :: 2])


if __name__ == "__main__":
    fit(sys.argv[1], False)
    logger = BoardLogger("logs", every=1, strict=True)
    if fit(sys.argv[1], logger).is_global_zero:
        Path("logdir").write_text(f"{logger.logdir}\n{logger.version}\n{logger.findings}")
