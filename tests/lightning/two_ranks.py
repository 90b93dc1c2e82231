"""Fits with the distributed set-ups that are named, for test_distributed.py."""

import sys
from pathlib import Path

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from layerboard.lightning import BoardLogger
from tests.lightning.helpers import Module, batches, trainer


class Saving(Module):
    def on_train_end(self):
        weights = [p.to_local() if isinstance(p, DTensor) else p for p in self.parameters()]
        name = f"{self.setup_name}_{'watched' if self.logger else 'plain'}"
        torch.save([each.detach() for each in weights], f"{name}_{self.global_rank}.pt")


class Sharded(Saving):
    def configure_model(self):
        for layer in self.children():
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class TensorParallel(Saving):
    def configure_model(self):
        plan = {"hidden": ColwiseParallel(), "output": RowwiseParallel()}
        parallelize_module(self, self.device_mesh["tensor_parallel"], plan)


class Halves:
    """Gives each rank its half of each step's batch."""

    def __len__(self):
        return 3

    def __iter__(self):
        return iter(list(batches(3, parts=2))[torch.distributed.get_rank() :: 2])


def fit(setup, logger):
    if setup == "fsdp2":
        strategy, module, data = ModelParallelStrategy(2, 1), Sharded(), Halves()
    elif setup == "tensor_parallel":
        strategy, module, data = ModelParallelStrategy(1, 2), TensorParallel(), batches(3)
    else:
        strategy, module, data = setup, Saving(), Halves()
    module.setup_name = setup
    fitting = trainer(logger, strategy=strategy, devices=2, use_distributed_sampler=False)
    fitting.fit(module, data)
    return fitting


if __name__ == "__main__":
    for setup in sys.argv[1:]:
        fit(setup, False)
        logger = BoardLogger(setup, every=1, strict=True)
        if fit(setup, logger).is_global_zero:
            Path(f"{setup}.txt").write_text(f"{logger.logdir}\n{logger.version}\n{logger.findings}")
