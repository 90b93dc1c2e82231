"""A whole run, at the default schedule, of a recommender whose sample costs many steps."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import layerboard
from benchmarks import measure, torch_costs
from benchmarks.measure import report
from layerboard.session.options import DEFAULT_BUDGET
from layerboard.session.schedule import OPENING, Schedule
from layerboard.torch import watch

STEPS, ITEMS, BATCH = 30_000, 6_000_000, 512


def train():
    """A step touches a few rows of the table, and a sample reads all of them."""
    table = nn.EmbeddingBag(ITEMS, 64, sparse=True)
    dense = nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    model = nn.Sequential(table, *dense)
    optimizer, stopwatch = torch.optim.SGD(model.parameters(), 0.01), measure.Stopwatch()
    with watch(model, strict=True, ignore="not-learning") as watcher:
        stopwatch.flush = watcher.flush
        for _ in range(STEPS):
            stopwatch()
            items = torch.randint(ITEMS, (BATCH, 4))
            optimizer.zero_grad()
            cross_entropy(model(items), items[:, 0] % 10).backward()
            optimizer.step()
        stopwatch()
    stopwatch()
    return stopwatch.steps, layerboard.read(watcher.logdir).stats["0/activations"].steps


def main():
    idle = measure.idle_cost(torch_costs.time_steps)
    times, sampled = train()
    step = np.median(times)
    added, ending = times[sampled] - step, times[-1]
    usual = sum(Schedule(None, 0).next_due(each) == each for each in range(STEPS))
    report("a sample", f"+{np.median(added) * 1e3:.0f} ms on {step * 1e3:.1f} ms")
    report("samples", f"{len(sampled)} of the usual {usual}: {sampled[len(OPENING) :].tolist()}")
    unthinned = usual * np.median(added) + ending + STEPS * idle
    report(f"{STEPS:,} steps with no budget, worked out", f"+{unthinned / (STEPS * step):.2%}")
    share = (added.sum() + ending + STEPS * idle) / (STEPS * step)
    report(f"{STEPS:,} steps", f"+{share:.2%}", f"< {DEFAULT_BUDGET:.0%}", share < DEFAULT_BUDGET)


main()
