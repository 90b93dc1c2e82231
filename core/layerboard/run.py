"""`read`, `read_runs` and `dataframe`: runs' data, with no TensorFlow or TensorBoard."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from layerboard.diagnosis.finding import Finding
from layerboard.format.hparams import HParam
from layerboard.model.layers import Layer
from layerboard.model.tables import Table
from layerboard.notices import needs, warn
from layerboard.reading import series
from layerboard.reading.findings import findings_of
from layerboard.reading.history import History
from layerboard.reading.rows import COLUMNS, HPARAMS_PREFIX, Row, rows_of
from layerboard.reading.runs import find_runs, only_run
from layerboard.reading.series import Histograms, Scalars, Statistics

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `layerboard.read` returns. `scalars`, `histograms` and `stats` are keyed by tag."""

    path: str
    scalars: dict[str, Scalars]
    histograms: dict[str, Histograms]
    stats: dict[str, Statistics]
    # In forward order.
    layers: list[Layer]
    # The likeliest cause first.
    findings: list[Finding]
    hparams: dict[str, HParam]
    # Whether gradients were read "before" or "after" any clipping; None if the run has none.
    clipping: str | None
    # A sentence for each part that could not be read or is hidden, and each rule that failed.
    skipped: list[str]
    # A sentence for each resume that replaces steps, and for series joined from several writers.
    notes: list[str] = field(default_factory=list)
    _tables: list[Table] = field(default_factory=list)

    def __repr__(self) -> str:
        parts = ("layers", "scalars", "histograms", "findings")
        counts = ", ".join(f"{len(getattr(self, part))} {part}" for part in parts)
        return f"<Run {self.path}: {counts}>"

    def _repr_html_(self) -> str | None:
        """None if the run has no layer statistics, which makes a notebook show its `repr`."""
        from layerboard.viewer import notebook

        if not self._tables:
            return None
        views = notebook.views_of(self.layers, self._tables, self.scalars, self.skipped)
        return notebook.display_html(self.path, repr(self), views, self.findings)


def read(path: "str | os.PathLike[str]") -> Run:
    """Read one run: its folder, a folder with no other run under it, or one event file.

    `path` may be a URL. The run may still be growing, may have been resumed, and may come from
    another writer. What is damaged, or was logged again by a newer writer, is left out with a
    warning, and listed in the result's `skipped`.

    Raises:
        FileNotFoundError: `path` does not exist, or holds no events.
        ValueError: `path` holds several runs.
    """
    return _to_run(_history(only_run(path)))


def read_runs(path: "str | os.PathLike[str]") -> list[Run]:
    """Read every run at or under `path`, as `read` does one. `run_2` comes before `run_10`.

    Example:
        >>> best = min(read_runs("logs"), key=lambda run: run.scalars["loss"].values[-1])
    """
    return [_to_run(_history(each)) for each in find_runs(path)]


def dataframe(path: "str | os.PathLike[str]", data: str = "scalars") -> "pandas.DataFrame":
    """The `"scalars"` or `"statistics"` of every run at or under `path`, one row a tag and step.

    The columns are those of `layerboard export`, and `hparams/<name>` for every hyperparameter.

    Example:
        >>> dataframe("logs").query("tag == 'loss'").groupby("hparams/lr")["value"].min()
    """
    if data not in COLUMNS:
        raise ValueError(f"data must be {' or '.join(map(repr, COLUMNS))}, not {data!r}")
    with needs("pandas", "pandas"):
        import pandas

    rows: list[Row] = []
    hparams = {}
    for each in find_runs(path):
        history = _history(each, with_histograms=False)
        rows += rows_of(history, data)
        hparams[each] = history.hparams
    of_runs = pandas.DataFrame(list(hparams.values()), index=list(hparams)).sort_index(axis=1)
    frame = pandas.DataFrame(rows, columns=COLUMNS[data])
    return frame.join(of_runs.add_prefix(HPARAMS_PREFIX), on="run")


def _history(path: str, with_histograms: bool = True) -> History:
    history = History(path, with_histograms)
    history.update()
    if warnings := history.warnings:
        more = len(warnings) - 1
        warn(warnings[0] + (f" (and {more} more: see .skipped)" if more else ""))
    return history


def _to_run(history: History) -> Run:
    samples = history.samples
    findings, failures = findings_of(history)
    for failure in failures:
        warn(failure)
    return Run(
        path=history.path,
        scalars=series.scalars_by_tag(history.scalars),
        histograms=series.histograms_by_tag(history.batches, history.histograms),
        stats=series.statistics_by_tag([*samples, *history.lone_rows]),
        layers=list(history.model.layers),
        findings=findings or [],
        hparams=dict(history.hparams),
        clipping=next((each.facts.clipping for each in samples[::-1] if each.facts.clipping), None),
        skipped=history.skipped + failures,
        notes=history.notes,
        _tables=samples,
    )
