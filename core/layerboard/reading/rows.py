"""A run as flat rows, for `layerboard export` and `dataframe`."""

from collections.abc import Callable, Iterator
from typing import Any

from layerboard.reading.history import History
from layerboard.reading.series import statistics_by_tag

Row = tuple[Any, ...]

HPARAMS_PREFIX = "hparams/"
_MEASURES = (
    *("count", "min", "max", "mean", "std", "norm", "zeros", "nan", "inf"),
    *("units", "silent_units", "distinct_units", "replayed", "sampled"),
)
COLUMNS = {
    "scalars": ("run", "tag", "step", "wall_time", "value"),
    "statistics": ("run", "tag", "layer", "kind", "dtype", "step", *_MEASURES),
}


def rows_of(
    history: History, data: str, is_wanted: Callable[[str], bool] = lambda tag: True
) -> Iterator[Row]:
    """One row for each tag and step, with the `COLUMNS` of `data`."""
    if data == "scalars":
        for tag in filter(is_wanted, history.scalars):
            for point in history.scalars[tag]:
                yield history.path, tag, point.step, point.wall_time, float(point.value)
        return
    statistics = statistics_by_tag([*history.samples, *history.lone_rows])
    for tag in filter(is_wanted, statistics):
        series = statistics[tag]
        names = history.path, tag, series.layer, series.kind, series.dtype
        columns = (getattr(series, each).tolist() for each in ("steps", *_MEASURES))
        for numbers in zip(*columns, strict=True):
            yield *names, *numbers
