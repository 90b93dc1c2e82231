"""`read`: a run's files as a `Run`, with no TensorFlow or TensorBoard."""

import os

from layerboard.diagnosis.engine import diagnose
from layerboard.events import files, series
from layerboard.events.history import History
from layerboard.events.run import Run
from layerboard.notices import say, warn

_MOST_LISTED = 10


def read(path: "str | os.PathLike[str]") -> Run:
    """Read one run: its folder, a folder with no other run under it, or one event file.

    `path` may be a URL. The run may still be growing, may have been resumed, and may come from
    another writer. What is damaged is left out, and listed in the result's `skipped`.

    Raises:
        FileNotFoundError: `path` does not exist, or holds no events.
        ValueError: `path` holds several runs.
    """
    history = History(_only_run(path))
    history.update()
    if damage := history.damage:
        more = len(damage) - 1
        warn(damage[0] + (f" (and {more} more: see .skipped)" if more else ""))
    return to_run(history)


def find_runs(path: "str | os.PathLike[str]") -> list[str]:
    """Every run at or under `path`, or an error that says why there is none."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"pass the path of a run's folder, such as board.logdir, not {path!r}")
    root = files.normalized(os.fspath(path))
    if runs := files.run_folders(root) or list(files.run_files(root)):
        return runs
    missing = not files.is_remote(root) and not os.path.exists(root)
    fault = "does not exist" if missing else "holds no event files (their names contain 'tfevents')"
    raise FileNotFoundError(
        f"{root} {fault}. Pass a run's folder: the logdir that was printed when training began."
    )


def to_run(history: History) -> Run:
    samples, skipped = history.samples, history.skipped
    try:
        findings = diagnose(history.model, samples)
    except Exception as error:  # records can be whole and still make no sense
        findings = []
        skipped.append(f"{history.path}: skipped the diagnosis: {type(error).__name__}: {error}")
        warn(skipped[-1])
    return Run(
        path=history.path,
        scalars=series.scalars_by_tag(history.scalars),
        histograms=series.histograms_by_tag(history.batches, history.histograms),
        stats=series.statistics_by_tag([*samples, *history.lone_rows]),
        layers=list(history.model.layers),
        findings=findings,
        hparams=dict(history.hparams),
        clipping=next((each.facts.clipping for each in samples[::-1] if each.facts.clipping), None),
        skipped=skipped,
        _tables=samples,
    )


def _only_run(path: "str | os.PathLike[str]") -> str:
    first, *others = runs = find_runs(path)
    if others and first != files.normalized(os.fspath(path)):
        listed = "".join(f"\n  {run}" for run in runs[-_MOST_LISTED:])
        some = f", such as these {_MOST_LISTED}" if len(runs) > _MOST_LISTED else ""
        raise ValueError(f"{path} holds {len(runs)} runs. Pass one of them{some}:{listed}")
    if others:
        say(f"read the run in {first} itself. It holds {len(others)} more, such as {others[-1]}.")
    return first
