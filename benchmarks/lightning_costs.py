"""`BoardLogger`, beside a trainer with the stock logger."""

import lightning.pytorch as pl
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from torch.nn.functional import cross_entropy

from benchmarks import measure
from benchmarks.torch_models import build, optimizer_for
from layerboard.lightning import BoardLogger


class Classifier(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return optimizer_for(self)


def time_steps(name, steps, options):
    net, x, y = build(name)
    logger = TensorBoardLogger("stock") if options is None else BoardLogger(strict=True, **options)
    stopwatch = measure.Stopwatch(name)
    stopwatch.flush = logger.experiment.flush
    clock = LambdaCallback(on_train_batch_start=stopwatch, on_train_epoch_end=stopwatch)
    quiet = dict.fromkeys(
        ("enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=logger, callbacks=clock, **quiet)
    trainer.fit(Classifier(net), ((x, y) for _ in range(steps)))
    return stopwatch.steps


measure.report_adapter(time_steps, 0.01)
