"""`read`: a run's files as a `Run`, with no TensorFlow or TensorBoard."""

import os

import numpy as np

from layerboard.diagnosis.engine import diagnose
from layerboard.events.files import event_files, run_folders
from layerboard.events.history import History, Point
from layerboard.events.run import Histograms, Run, Scalars, statistics_by_tag
from layerboard.notices import say, warn
from layerboard.stats.reading import Array

_MOST_LISTED = 10


def read(path: "str | os.PathLike[str]") -> Run:
    """Read one run: its folder, a folder with no other run under it, or one event file.

    The run may still be growing, may have been resumed, and may come from another writer. What is
    damaged is left out, and listed in the result's `skipped`.

    Raises:
        FileNotFoundError: `path` does not exist, or holds no events.
        ValueError: `path` holds several runs.
    """
    history = History(_only_run(path))
    history.update()
    if history.damage:
        more = len(history.damage) - 1
        warn(history.damage[0] + (f" (and {more} more: see .skipped)" if more else ""))
    return to_run(history)


def find_runs(path: "str | os.PathLike[str]") -> list[str]:
    """Every run at or under `path`, or an error that says why there is none."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"pass the path of a run's folder, such as board.logdir, not {path!r}")
    root = os.path.expanduser(os.fspath(path))
    if not os.path.exists(root):
        raise FileNotFoundError(
            f"{root} does not exist. Pass a run's folder: the logdir that was printed when "
            "training began."
        )
    is_event_file = os.path.isfile(root) and "tfevents" in os.path.basename(root)
    runs = [root] if is_event_file else run_folders(root)
    if not runs:
        raise FileNotFoundError(
            f"{root} holds no event files (their names contain 'tfevents'). Pass a run's folder: "
            "the logdir that was printed when training began."
        )
    return runs


def to_run(history: History) -> Run:
    samples = history.samples
    return Run(
        path=history.path,
        scalars={
            tag: Scalars(_steps(points), np.array([p.value for p in points], float), _times(points))
            for tag, points in history.scalars.items()
            if points
        },
        histograms={
            tag: Histograms(_steps(points), [p.value for p in points], _times(points))
            for tag, points in history.histograms.items()
            if points
        },
        stats=statistics_by_tag([*samples, *history.lone_rows]),
        layers=list(history.model.layers),
        findings=diagnose(history.model, samples),
        hparams=dict(history.hparams),
        clipping=next((each.facts.clipping for each in samples[::-1] if each.facts.clipping), None),
        skipped=history.skipped,
        _tables=samples,
    )


def _only_run(path: "str | os.PathLike[str]") -> str:
    first, *others = runs = find_runs(path)
    if others and not event_files(os.path.expanduser(path)):
        listed = "".join(f"\n  {run}" for run in runs[-_MOST_LISTED:])
        some = f", such as these {_MOST_LISTED}" if len(runs) > _MOST_LISTED else ""
        raise ValueError(f"{path} holds {len(runs)} runs. Pass one of them{some}:{listed}")
    if others:
        say(f"read the run in {first} itself. It holds {len(others)} more, such as {others[-1]}.")
    return first


def _steps(points: list[Point]) -> Array:
    return np.array([point.step for point in points], np.int64)


def _times(points: list[Point]) -> Array:
    return np.array([point.wall_time for point in points])
