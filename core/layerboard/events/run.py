"""`Run`: a run's data as NumPy arrays and plain values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from layerboard.diagnosis.finding import Finding
from layerboard.events.summaries import HParam
from layerboard.events.table import DTYPES, STORED_ROW, Index, Table
from layerboard.layers import Layer
from layerboard.stats.reading import Array
from layerboard.stats.units import UNITS

_UNIT_COUNTS = ("units", "silent_units", "distinct_units")


@dataclass(frozen=True, eq=False)
class Scalars:
    steps: Array
    values: Array
    wall_times: Array


@dataclass(frozen=True, eq=False)
class Histograms:
    """`buckets[i]` has a row of left edge, right edge and count for each bucket at `steps[i]`."""

    steps: Array
    buckets: list[Array]
    wall_times: Array


@dataclass(frozen=True, eq=False)
class Statistics:
    """One tensor's statistics, each with one value per step.

    `count` is every value measured; the extremes and moments cover the finite ones. Where `sampled`
    is set, `count` is the size of the sample, and `norm` is scaled up to the whole tensor. The unit
    counts are zero for all but activations.
    """

    layer: str
    kind: str
    dtype: str
    steps: Array
    count: Array
    min: Array
    max: Array
    mean: Array
    std: Array
    norm: Array
    zeros: Array
    nan: Array
    inf: Array
    replayed: Array
    sampled: Array
    units: Array
    silent_units: Array
    distinct_units: Array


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
    # A sentence for each part of the files that could not be read.
    skipped: list[str]
    _tables: list[Table] = field(default_factory=list)

    def __repr__(self) -> str:
        parts = ("layers", "scalars", "histograms", "findings")
        counts = ", ".join(f"{len(getattr(self, part))} {part}" for part in parts)
        return f"<Run {self.path}: {counts}>"


def statistics_by_tag(tables: Sequence[Table]) -> dict[str, Statistics]:
    """Turn tables, each of one step, into series, each of one tensor."""
    positions: dict[Index, list[int]] = defaultdict(list)
    for position, table in enumerate(tables):
        positions[table.index].append(position)

    # Tables that share an index stack into a matrix, of which each tensor is a column.
    columns: dict[str, list[tuple[Array, Array, Array]]] = defaultdict(list)
    keys = {}
    for index, shared in positions.items():
        order = np.array(shared)
        rows = _matrix([tables[each].rows for each in shared], STORED_ROW)
        units = _matrix([tables[each].units for each in shared], UNITS)
        no_units = np.zeros(len(shared), UNITS)
        for column, key in enumerate(index.keys):
            keys[key.tag] = key
            own_units = units[:, column] if column < units.shape[1] else no_units
            columns[key.tag].append((order, rows[:, column], own_units))

    all_steps = np.array([table.step for table in tables], np.int64)
    final = np.array([table.facts.final for table in tables], bool)
    series = {}
    for tag, pieces in columns.items():
        order = np.concatenate([piece[0] for piece in pieces])
        chosen = order.argsort(kind="stable")
        steps = all_steps[order[chosen]]
        # A second fit samples the weights that ended the first.
        kept = ~(final[order[chosen]] & np.append(steps[1:] == steps[:-1], False))
        rows, units = (
            _matrix([piece[part] for piece in pieces], dtype, flat=True)[chosen[kept]]
            for part, dtype in ((1, STORED_ROW), (2, UNITS))
        )
        values = {name: rows[name].copy() for name in STORED_ROW.names or () if name != "dtype"}
        values |= {name: units[name].astype(np.int64) for name in _UNIT_COUNTS}
        dtype = DTYPES[code if (code := rows["dtype"][-1]) < len(DTYPES) else 0]
        series[tag] = Statistics(keys[tag].layer, keys[tag].kind, dtype, steps[kept], **values)
    return series


def _matrix(arrays: Sequence[Array], dtype: "np.dtype[np.void]", flat: bool = False) -> Array:
    # Joining bytes is many times faster than concatenating structured arrays.
    joined = np.frombuffer(b"".join([array.tobytes() for array in arrays]), dtype)
    return joined if flat else joined.reshape(len(arrays), len(arrays[0]))
