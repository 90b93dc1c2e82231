"""The measures of the heat map: one number per layer and sampled step.

NaN stands for "not measured", and infinity for "holds NaN or infinity".
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from layerboard.diagnosis.network import RECTIFIERS
from layerboard.events.table import KINDS, Index, Table
from layerboard.layers import Layer
from layerboard.stats.reading import Array


class Stack:
    """Tables with the same rows, from which to gather matrices of samples by layers."""

    def __init__(self, tables: Sequence[Table], names: Sequence[str]) -> None:
        self._tables = tables
        self._column_of = {name: column for column, name in enumerate(names)}
        self.skipped = np.array([table.facts.skipped for table in tables])

    def total(self, kind: str, field: str, combine: np.ufunc = np.add, part: str = "rows") -> Array:
        """`field`, combined over each layer's tensors of this kind."""
        index = self._tables[0].index
        rows = index.rows_of[kind]
        keys = index.keys
        columns = np.array([self._column_of.get(keys[row].layer, -1) for row in rows.tolist()], int)
        order = np.flatnonzero(columns >= 0)
        order = order[columns[order].argsort()]
        totals = np.full((len(self._tables), len(self._column_of)), np.nan)
        if len(order):
            values = np.array([getattr(table, part)[field][rows[order]] for table in self._tables])
            filled, starts = np.unique(columns[order], return_index=True)
            totals[:, filled] = combine.reduceat(values.astype(float), starts, axis=1)
        if kind in ("gradients", "updates"):
            totals[self.skipped] = np.nan  # a loss scaler's overflow is no fault
        return totals

    def non_finite(self, kind: str) -> Array:
        counts: Array = self.total(kind, "nan") + self.total(kind, "inf")
        return counts

    def norm(self, kind: str) -> Array:
        return self.total(kind, "norm", np.hypot)


def _size(kind: str, stack: Stack) -> Array:
    size = stack.norm(kind) / np.sqrt(stack.total(kind, "count"))
    return np.where(stack.non_finite(kind) > 0, np.inf, size)


def _update_ratio(stack: Stack) -> Array:
    weights = stack.norm("weights")
    ratio = np.where(weights > 0, stack.norm("updates") / weights, np.nan)
    return np.where(stack.non_finite("updates") > 0, np.inf, ratio)


def _dead_share(stack: Stack) -> Array:
    silent, units = (
        stack.total("activations", field, part="units") for field in ("silent_units", "units")
    )
    return np.where(stack.non_finite("activations") > 0, np.inf, silent / units)


def _non_finite_count(stack: Stack) -> Array:
    counts: Array = np.array([stack.non_finite(kind) for kind in KINDS])
    return np.where(np.isnan(counts).all(axis=0), np.nan, np.nansum(counts, axis=0))


def _rectifies(layer: Layer) -> bool:
    return layer.activation in RECTIFIERS or layer.followed_by in RECTIFIERS


@dataclass(frozen=True)
class Measure:
    title: str
    # A "size" is drawn on a log scale, a "share" from 0 to 1, and a "count" up from none.
    scale: str
    meaning: str
    # Why a run may have none of it.
    missing: str
    compute: Callable[[Stack], Array]
    applies_to: Callable[[Layer], bool] | None = None


MEASURES = {
    "gradients": Measure(
        "Gradient size",
        "size",
        "Root mean square of the gradient of each layer's parameters",
        "This run has no gradients. See the options kinds= and replay=.",
        partial(_size, "gradients"),
    ),
    "updates": Measure(
        "Update ratio",
        "size",
        "Norm of each layer's update, over the norm of its parameters",
        "This run has no updates, or no weights to compare them with. See the option kinds=.",
        _update_ratio,
    ),
    "activations": Measure(
        "Activation size",
        "size",
        "Root mean square of each layer's output",
        "This run has no activations. See the options kinds= and replay=.",
        partial(_size, "activations"),
    ),
    "weights": Measure(
        "Weight size",
        "size",
        "Root mean square of each layer's parameters",
        "This run has no weights. See the option kinds=.",
        partial(_size, "weights"),
    ),
    "dead": Measure(
        "Dead share",
        "share",
        "Share of each ReLU layer's units that no input of the batch made fire",
        "This run has no activations of a ReLU, and other units cannot die.",
        _dead_share,
        _rectifies,
    ),
    "non-finite": Measure(
        "Non-finite count",
        "count",
        "NaNs and infinities among all of each layer's tensors",
        "This run has no tensors.",
        _non_finite_count,
    ),
}


class Map(NamedTuple):
    """`values` has a row for each of `layers`, and a column for each of `steps`."""

    layers: list[str]
    steps: Array
    values: Array


def measure_map(
    measure: Measure, layers: Sequence[Layer], tables: Sequence[Table], only: Collection[str] = ()
) -> Map:
    """A measure of the layers that have it. The final weights get a column only if they count."""
    names = [
        layer.name
        for layer in layers
        if (not only or layer.name in only)
        and (not measure.applies_to or measure.applies_to(layer))
    ]
    positions: dict[Index, list[int]] = defaultdict(list)
    for position, table in enumerate(tables):
        positions[table.index].append(position)
    values = np.full((len(tables), len(names)), np.nan)
    with np.errstate(all="ignore"):
        for shared in positions.values():
            values[shared] = measure.compute(Stack([tables[each] for each in shared], names))
    measured = ~np.isnan(values)
    rows = np.flatnonzero(measured.any(axis=0))
    columns = measured.any(axis=1) | np.array([not table.facts.final for table in tables], bool)
    steps = np.array([table.step for table in tables], np.int64)
    return Map([names[row] for row in rows], steps[columns], values[columns][:, rows].T)
