"""`watch`, beside the loops that people write by hand and `wandb.watch`."""

import contextlib
import gc
import sys
import tempfile
from pathlib import Path

import tensorboardX
import torch
from torch.nn.functional import cross_entropy
from torch.utils.tensorboard import SummaryWriter

import layerboard
from benchmarks import measure
from benchmarks.measure import report
from benchmarks.torch_models import build, optimizer_for
from layerboard.torch import watch

SPEED_UPS = {"cnn": 10, "transformer": 10, "deep": 20}
COMPILED = "compiled "


def train(model, x, y, steps, stopwatch, around=lambda step: contextlib.nullcontext()):
    optimizer = optimizer_for(model)
    for step in range(steps):
        stopwatch()
        optimizer.zero_grad()
        with around(step):
            cross_entropy(model(x), y).backward()
        optimizer.step()
    stopwatch()
    return stopwatch.steps


def time_steps(name, steps, options):
    model, x, y = build(name.removeprefix(COMPILED))
    if name.startswith(COMPILED):
        model = torch.compile(model)
    stopwatch = measure.Stopwatch(name)
    if options is None:
        return train(model, x, y, steps, stopwatch)
    with watch(model, strict=True, **options) as watcher:
        stopwatch.flush = watcher.flush
        return train(model, x, y, steps, stopwatch)


def by_hand(name, writer):
    """Histograms of outputs, parameters and gradients, at every second step."""
    model, x, y = build(name)

    @contextlib.contextmanager
    def logged(step):
        def log_output(path):
            return lambda module, inputs, output: writer.add_histogram(path, output, step)

        leaves = [each for each in model.named_modules() if not list(each[1].children())]
        hooks = [module.register_forward_hook(log_output(path)) for path, module in leaves]
        yield
        for hook in hooks:
            hook.remove()
        for path, parameter in model.named_parameters():
            writer.add_histogram(f"{path}/values", parameter, step)
            writer.add_histogram(f"{path}/gradients", parameter.grad, step)

    stopwatch = measure.Stopwatch()
    stopwatch.flush = writer.flush
    steps = train(
        model,
        x,
        y,
        16,
        stopwatch,
        lambda step: contextlib.nullcontext() if step % 2 else logged(step),
    )
    return measure.sample_cost(steps)[1]


def with_wandb(name):
    """Parameters and gradients only. The work of wandb's own service process is not counted."""
    import wandb

    model, x, y = build(name)
    with wandb.init(dir=tempfile.mkdtemp(dir=".")) as run:
        run.watch(model, log="all", log_freq=2)
        # It logs at its second call, so the first is dropped to put samples on even steps.
        return measure.sample_cost(train(model, x, y, 17, measure.Stopwatch())[1:])[1]


def bytes_per_histogram(folder):
    count = sum(len(each.steps) for each in layerboard.read(folder).histograms.values())
    return sum(file.stat().st_size for file in Path(folder).iterdir()) / count


def main():
    costs = measure.report_adapter(time_steps, 0.01)
    for name, (_, ours) in costs.items():
        stock = by_hand(name, SummaryWriter(f"stock_{name}"))
        others = by_hand(name, tensorboardX.SummaryWriter(f"other_{name}")), with_wandb(name)
        figure = "{:.0f}, {:.0f} and {:.0f} ms".format(*(each * 1e3 for each in (stock, *others)))
        report(f"{name}: SummaryWriter, tensorboardX and wandb add", figure)
        target = SPEED_UPS[name]
        report(
            f"{name}: against SummaryWriter",
            f"{stock / ours:.1f}x less",
            f"{target}x",
            stock / ours >= target,
        )
        time_steps(name, 8, {"every": 1, "logdir": name})
        size, stock_size = map(bytes_per_histogram, (name, f"stock_{name}"))
        figure = f"{size:.0f} bytes (SummaryWriter: {stock_size:.0f})"
        report(f"{name}: file size per tensor and sample", figure, "700", size <= 700)
    measure.report_memory("benchmarks.torch_costs", limit=0.1)
    measure.report_memory("benchmarks.torch_costs", (COMPILED + "cnn", COMPILED + "transformer"))


def print_peak_memory(name):
    if name.startswith(COMPILED):  # or the compiler's own peak would hide the replay's
        time_steps(name, 2, None)
        gc.collect()
    measure.print_peak_memory(time_steps)


if __name__ == "__main__":
    print_peak_memory(sys.argv[1]) if sys.argv[1:] else main()
