"""Timing and reporting. Times are CPU time of the whole process, so background threads count."""

import os
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np

from layerboard.session.budget import CHEAP_SECONDS, Budget
from layerboard.session.options import DEFAULT_BUDGET
from layerboard.session.schedule import OPENING, Schedule

MODELS = ("cnn", "transformer", "deep")
RUN_LENGTHS = (1_000, 10_000)
_WARM_UP = 4
# Pairs and rounds. Two traces of one step differ in speed by about 1%, as their order of work does.
_TURNS = {"tiny": (5, 2000), "cnn": (48, 20), "transformer": (24, 20), "deep": (3, 150)}


def best(action, repeat=7):
    return min(timeit.repeat(action, timer=time.process_time, number=1, repeat=repeat))


def report(what, figure, target=None, met=None):
    verdict = "" if target is None else f"  [target {target}: {'met' if met else 'MISSED'}]"
    print(f"{what:<64} {figure}{verdict}", flush=True)


class Stopwatch:
    """Call it before each step and after the last. It waits for background work, to count it."""

    def __init__(self, model=None):
        self.flush = lambda: None
        # The tiny model times steps with no sample. A flush would be most of what it measures.
        self._waits = model != "tiny"
        self._marks = []

    def __call__(self, *_, **__):
        if self._waits:
            self.flush()
        self._marks.append(time.process_time())

    @property
    def steps(self):
        return np.diff(self._marks)


def timer_of(step_of):
    """A `time_steps`, given what makes a model's step and its watcher."""

    def time_steps(model, steps, options):
        (step, watcher), stopwatch = step_of(model, options), Stopwatch(model)
        if watcher:
            stopwatch.flush = watcher.flush
        for _ in range(steps):
            stopwatch()
            step()
        stopwatch()
        if watcher:
            watcher.close()
        return stopwatch.steps

    return time_steps


def sample_cost(steps):
    """From a run with every second step sampled: the time of a step, and what a sample adds.

    Each sampled step is compared with its two neighbours, which cancels a drifting machine.
    """
    plain, sampled = steps[_WARM_UP + 1 :: 2], steps[_WARM_UP + 2 :: 2]
    added = [
        each - (before + after) / 2
        for each, before, after in zip(sampled, plain, plain[1:], strict=False)
    ]
    return float(np.median(plain)), float(np.median(added))


def idle_cost(time_steps, most=None, pair_of=None):
    """What a step that is not sampled adds, on a model so small that microseconds show."""

    def step(options):
        return np.quantile(time_steps("tiny", 400, options)[_WARM_UP:], 0.1)

    if pair_of:
        plain, added, _ = in_turns(pair_of, "tiny")
        watched = plain + added
    else:
        plain, watched = np.min([(step(None), step({"every": 10**6})) for _ in range(7)], axis=0)
    figure = f"{(watched - plain) * 1e6:+.0f} µs on {plain * 1e6:.0f} µs"
    target = (f"< {most * 1e6:.0f} µs", watched - plain < most) if most else ()
    report("tiny: a step that is not sampled", figure, *target)
    return max(watched - plain, 0.0)


def in_turns(pair_of, model):
    """The time of a step, what watching adds to an unsampled one, and that figure's standard error.

    `pair_of` gives a plain step, a watched one and its watcher. Both must train the same weights.
    """
    (pairs, rounds), random, medians = _TURNS[model], np.random.default_rng(0), []
    for _ in range(pairs):
        *steps, watcher = pair_of(model, {"every": 10**6})
        times = np.zeros((rounds, 2))
        for row in times:
            for at in random.permutation(2):
                row[at] = best(steps[at], repeat=1)
        watcher.close()
        medians.append(np.median([times[:, 0], times[:, 1] - times[:, 0]], axis=1))
    plain, added = np.transpose(medians)
    return plain.mean(), added.mean(), added.std(ddof=1) / np.sqrt(pairs)


def default_schedule(step, added):
    """As the budget thins it after the opening, given the times of a step and of a sample."""
    budget, schedule = Budget(DEFAULT_BUDGET), Schedule(None, 0)
    budget.step_seconds, budget.sample_seconds, budget.is_cheap = step, added, added < CHEAP_SECONDS
    schedule.thin(budget.stride(), OPENING[-1] + 1)
    return schedule


def report_adapter(
    time_steps, limit, steps=(101, 41, 101), time_ending=None, most_idle=None, pair_of=None
):
    """`time_steps(model, steps, options)` times each step; None for `options` is unwatched.

    `time_ending(model)` times the final weights. Without it, they count as a whole sample.
    `pair_of` is for `in_turns`, where the adapter adds to the graph, and more to a larger one.
    """
    idle = idle_cost(time_steps, most_idle, pair_of)
    costs = {}
    for model, count in zip(MODELS, steps, strict=True):
        unwatched = time_steps(model, 3 * _WARM_UP, None)
        times = time_steps(model, count, {"every": 2})
        step, added = costs[model] = sample_cost(times)
        once = times[:_WARM_UP].sum() - unwatched[:_WARM_UP].sum() - added * _WARM_UP / 2
        figure = f"+{added * 1e3:.1f} ms on {step * 1e3:.1f} ms; once, {once:.2f} s"
        report(f"{model}: a sample", figure)
        if pair_of:
            plain, more, error = in_turns(pair_of, model)
            report(f"{model}: steps in turns", f"{more / plain:+.2%} ± {error / plain:.2%}")
            idle = max(more / plain, 0.0) * step
        noise = unwatched[_WARM_UP:].std()
        figure = f"+{idle / step:.3%}; unwatched steps vary by {noise / step:.1%}"
        report(f"{model}: a step that is not sampled", figure, "within noise", idle <= noise)
        ending = added
        if time_ending:
            ending = time_ending(model)
            report(f"{model}: the final weights", f"+{ending * 1e3:.1f} ms")
        schedule = default_schedule(step, added)
        for length in RUN_LENGTHS:
            samples = sum(schedule.next_due(each) == each for each in range(length))
            share = (samples * added + ending + length * idle) / (length * step)
            target = (f"< {limit:.0%}", share < limit) if model != "deep" else ()
            report(f"{model}: {length:,} steps, {samples} samples", f"+{share:.2%}", *target)
    return costs


def report_memory(module, models=MODELS, limit=None, repeat=1):
    """`python -m module MODEL [watched]` must call `print_peak_memory`."""
    # Without a fixed threshold, the allocator's habits vary more than what is measured.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "4096", "MALLOC_TRIM_THRESHOLD_": "0"}

    def least_peak(*arguments):
        command = [sys.executable, "-m", module, *arguments]
        outputs = (subprocess.check_output(command, env=environment) for _ in range(repeat))
        return min(float(each.split()[-1]) for each in outputs)

    for model in models:
        plain, watched = least_peak(model), least_peak(model, "watched")
        share = watched / plain - 1
        figure = f"{watched - plain:+.1f} MB on {plain:.0f} MB, {share:+.1%}"
        report(
            f"{model}: peak memory", figure, *((f"< {limit:.0%}", share < limit) if limit else ())
        )


def print_peak_memory(time_steps):
    """The most that training adds to a process in which all the code has already run once."""
    model, options = sys.argv[1], {"every": 2} if sys.argv[2:] else None
    time_steps("tiny", 3, {"every": 2})
    Path("/proc/self/clear_refs").write_text("5")
    before = _megabytes("VmRSS")
    time_steps(model, 5, options)
    print(_megabytes("VmHWM") - before)


def _megabytes(field):
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024
