"""Times on a CUDA GPU: GPT-2 small under `watch`, `wandb.watch` and a `SummaryWriter` loop.

Unlike the other parts, it reports wall time, with the device idle before and after.
"""

import contextlib
import sys
import tempfile
import time

import numpy as np
import torch
import transformers
from torch.utils.tensorboard import SummaryWriter

from benchmarks.measure import report
from layerboard.backends.torch.meter import Meter
from layerboard.torch import watch

# How often the others log, which is also where the default schedule settles.
EVERY = 100


class Training:
    def __init__(self, device, config, batch, steps):
        self.device, self.steps = device, steps
        self.model = transformers.GPT2LMHeadModel(config).to(device)
        # At this rate the model stays as it is, so every run meets the same values.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-9, fused=True)
        self.tokens = torch.randint(config.vocab_size, batch, device=device)
        self.leaves = {name: m for name, m in self.model.named_modules() if not [*m.children()]}

    def step(self, around=contextlib.nullcontext):
        self.optimizer.zero_grad()
        with around():
            with torch.autocast(self.device, torch.bfloat16):
                loss = self.model(self.tokens, labels=self.tokens, use_cache=False).loss
            loss.backward()
        self.optimizer.step()

    def run(self, around=contextlib.nullcontext):
        for step in range(self.steps):
            self.step(contextlib.nullcontext if step % EVERY else around)

    def seconds(self, action, repeat=1):
        times = []
        for _ in range(repeat):
            getattr(torch, self.device).synchronize()
            start = time.perf_counter()
            action()
            getattr(torch, self.device).synchronize()
            times.append(time.perf_counter() - start)
        return float(np.median(times))

    @contextlib.contextmanager
    def visiting(self, visit):
        """Calls `visit(name, tensor)` on each layer's output, each parameter and its gradient."""
        hooks = [
            module.register_forward_hook(lambda _, __, output, name=name: visit(name, output))
            for name, module in self.leaves.items()
        ]
        yield
        for hook in hooks:
            hook.remove()
        for name, parameter in self.model.named_parameters():
            visit(name, parameter)
            visit(f"{name}/gradients", parameter.grad)

    def watched(self, **options):
        return watch(self.model, self.optimizer, logdir=tempfile.mkdtemp(dir="."), **options)


def report_sample(training):
    tensors = []
    training.step(lambda: training.visiting(lambda _, each: tensors.append(each.detach())))
    meter = Meter()

    def measure():
        with meter.together():
            for each in tensors:
                meter.measure(each, -1)
        meter.collect()

    report("compiling and checking the kernels, once", f"{training.seconds(measure):.1f} s")
    read = training.seconds(lambda: [each.sum() for each in tensors], 9)
    report(f"one plain read of {len(tensors)} tensors", f"{read * 1e3:.1f} ms")
    kernels = training.seconds(measure, 9)
    report("their statistics alone", f"{kernels * 1e3:.1f} ms, {kernels / read:.1f} reads")
    tensors.clear()
    step = training.seconds(training.step, 9)
    with training.watched(every=1):
        training.seconds(training.step, 2)
        added = training.seconds(training.step, 9) - step
    figure = f"{added * 1e3:+.1f} ms on {step * 1e3:.1f} ms, {added / read:.1f} reads"
    report("a sample", figure, "<= 3 reads", added <= 3 * read)


def with_layerboard(training):
    with training.watched():
        training.run()


def with_summary_writer(training):
    def log(name, tensor):
        writer.add_histogram(name, tensor.detach().float())

    with SummaryWriter(tempfile.mkdtemp(dir=".")) as writer:
        training.run(lambda: training.visiting(log))


def report_runs(training):
    import wandb

    plain = training.seconds(training.run)
    report(f"{training.steps:,} steps, unwatched", f"{plain:.1f} s")
    share = training.seconds(lambda: with_layerboard(training)) / plain - 1
    report("with watch, at its default schedule", f"{share:+.2%}", "< 1%", share < 0.01)
    share = training.seconds(lambda: with_summary_writer(training)) / plain - 1
    report(f"with a SummaryWriter loop, every {EVERY} steps", f"{share:+.2%}")
    with wandb.init(dir=tempfile.mkdtemp(dir=".")) as run:
        run.watch(training.model, log="all", log_freq=EVERY)
        share = training.seconds(training.run) / plain - 1
    report(f"with wandb.watch, every {EVERY} steps and no activations", f"{share:+.2%}")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"This part needs a CUDA GPU, and torch {torch.__version__} sees none.")
    report("GPT-2 small in bfloat16 autocast, 8 x 1,024 tokens", torch.cuda.get_device_name())
    training = Training("cuda", transformers.GPT2Config(), (8, 1024), 1000)
    report_sample(training)
    report_runs(training)
