"""A PyTorch run, trained in a plain loop under `watch`, or by Lightning under `BoardLogger`."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional as F

from benchmarks.zoo import data
from benchmarks.zoo.case import Fault


def using(kind, lr, leave_out=(), **arguments):
    """An optimizer of all trainable parameters, but those whose names start with `leave_out`."""

    def make(model):
        named = model.named_parameters()
        held = [
            each for name, each in named if each.requires_grad and not name.startswith(leave_out)
        ]
        return getattr(torch.optim, kind)(held, lr=lr, **arguments)

    return make


def usual_loss(output, target):
    if target.is_floating_point():
        return F.mse_loss(output.float(), target)
    return F.cross_entropy(output.float().flatten(0, -2), target.flatten())


@dataclass(frozen=True)
class Recipe:
    model: Callable
    dataset: str | Callable = "digits"
    optimizer: Callable = using("Adam", 1e-3)  # noqa: RUF009 (a function has no state to share)
    fault: Fault | None = None
    steps: int = 301
    batch: int = 32
    # The factor on the learning rate at each step.
    schedule: Callable = lambda step: 1
    loss: Callable = usual_loss
    clip: float | None = None
    micro_batches: int = 1
    autocast: torch.dtype | None = None
    loss_scale: float | None = None
    poisoned_step: int | None = None
    trace_nan: bool = False

    def train(self, seed, **options):
        from layerboard.torch import watch

        torch.manual_seed(seed)
        model = self.model()
        optimizer, scheduler = self._optimizer_of(model)
        scaler = torch.amp.GradScaler("cpu", self.loss_scale or 1, enabled=bool(self.loss_scale))
        batches = self._batches(seed, model)
        with watch(model, optimizer, trace_nan=self.trace_nan, **options) as watcher:
            for _ in range(self.steps):
                optimizer.zero_grad()
                for x, y in itertools.islice(batches, self.micro_batches):
                    with torch.autocast("cpu", self.autocast, enabled=bool(self.autocast)):
                        loss = self.loss(model(x), y)
                    scaler.scale(loss / self.micro_batches).backward()
                if self.clip:
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip)
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                watcher.log(loss=loss)
        return watcher.findings

    def _optimizer_of(self, model):
        optimizer = self.optimizer(model)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule)

    def _batches(self, seed, model):
        source = self.dataset() if callable(self.dataset) else data.load(self.dataset)
        dtype = next(model.parameters()).dtype
        for batch in source.batches(self.batch, seed, self.poisoned_step):
            x, y = map(torch.from_numpy, batch)
            yield x.to(dtype) if x.is_floating_point() else x, y


class LightningRecipe(Recipe):
    """Its layers' names start with `net.`."""

    def train(self, seed, **options):
        import lightning

        from layerboard.lightning import BoardLogger

        recipe = self

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = recipe.model()

            def training_step(self, batch, _):
                loss = recipe.loss(self.net(batch[0]), batch[1])
                self.log("loss", loss)
                return loss

            def configure_optimizers(self):
                optimizer, scheduler = recipe._optimizer_of(self.net)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        torch.manual_seed(seed)
        module, logger = Module(), BoardLogger(trace_nan=self.trace_nan, **options)
        lightning.Trainer(
            logger=logger,
            accelerator="cpu",
            max_steps=self.steps,
            gradient_clip_val=self.clip,
            accumulate_grad_batches=self.micro_batches,
            precision="bf16-mixed" if self.autocast else "32-true",
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, self._batches(seed, module))
        return logger.findings
