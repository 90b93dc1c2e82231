"""The measures of the heat map: one number per layer and sampled step.

NaN stands for "not measured", and infinity for "holds NaN or infinity".
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from layerboard.diagnosis.network import Network
from layerboard.model.arrays import Array
from layerboard.model.kinds import ENTROPY, KINDS, LOGITS, SCALED_KINDS
from layerboard.model.layers import Layer
from layerboard.model.tables import Index, Key, Table


class Stack:
    """Tables with the same rows, from which to gather matrices of samples by layers."""

    def __init__(self, tables: Sequence[Table], columns: Array, width: int) -> None:
        """`columns` has the layer that each row counts towards, or -1."""
        self._tables, self._columns, self._width = tables, columns, width

    def named(self, name: str) -> "Stack":
        """Only the tensors of this name, such as one tap."""
        is_named = [_name_of(key) == name for key in self._tables[0].index.keys]
        return Stack(self._tables, np.where(is_named, self._columns, -1), self._width)

    def total(self, kind: str, field: str, combine: np.ufunc = np.add, part: str = "rows") -> Array:
        """`field`, combined over each layer's tensors of this kind."""
        rows = self._tables[0].index.rows_of[kind]
        rows = rows[self._columns[rows] >= 0]
        rows = rows[self._columns[rows].argsort()]
        totals = np.full((len(self._tables), self._width), np.nan)
        if len(rows):
            values = np.array([getattr(table, part)[field][rows] for table in self._tables], float)
            filled, starts = np.unique(self._columns[rows], return_index=True)
            totals[:, filled] = combine.reduceat(values, starts, axis=1)
        if kind in SCALED_KINDS:
            # A loss scaler's overflow is no fault.
            totals[[table.facts.skipped for table in self._tables]] = np.nan
        return totals

    def non_finite(self, kind: str) -> Array:
        counts: Array = self.total(kind, "nan") + self.total(kind, "inf")
        return counts

    def norm(self, kind: str) -> Array:
        return self.total(kind, "norm", np.hypot)


def _name_of(key: Key) -> str:
    """An optimizer's state has one name for all parameters."""
    return key.tensor.rpartition("/")[2] if key.kind == "optimizer_state" else key.tensor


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


def _largest_logit(stack: Stack) -> Array:
    logits = stack.named(LOGITS)
    peak = np.fmax(logits.total("attention", "max"), -logits.total("attention", "min"))
    return np.where(logits.non_finite("attention") > 0, np.inf, peak)


def _entropy_share(stack: Stack) -> Array:
    """Over the entropy of even attention to as many keys as a query sees on average."""
    logits, entropy = stack.named(LOGITS), stack.named(ENTROPY)
    keys = logits.total("attention", "count") / entropy.total("attention", "count")
    share = np.where(keys > 1, entropy.total("attention", "mean") / np.log(keys), np.nan)
    return np.where(entropy.non_finite("attention") > 0, np.inf, share.clip(0, 1))


def _idle_share(stack: Stack) -> Array:
    share: Array = stack.total("experts", "zeros") / stack.total("experts", "count")
    return share


def _own_layers(layers: Sequence[Layer]) -> Callable[[Key], str | None]:
    return lambda key: key.layer


def _rectified_layers(layers: Sequence[Layer]) -> Callable[[Key], str | None]:
    """As in the findings, the units of a ReLU belong to the layer whose weights make them."""
    outputs = Network(layers).outputs
    rectified = np.flatnonzero(outputs.is_rectified)
    owners = {outputs.tags[each]: layers[outputs.owner[each]].name for each in rectified}
    return lambda key: owners.get(key.tag)


@dataclass(frozen=True)
class Measure:
    title: str
    # A "size" is drawn on a log scale, a "share" from 0 to 1, and a "count" up from none.
    scale: str
    meaning: str
    # Why a run may have none of it.
    missing: str
    compute: Callable[[Stack], Array]
    # Given the model's layers, says which of them each tensor counts towards, if any.
    attribute: Callable[[Sequence[Layer]], Callable[[Key], str | None]] = _own_layers
    # The kind of tensor without which a run is not offered this measure, if any.
    needs: str | None = None

    def described(self, key: str) -> dict[str, str | None]:
        fields = ("title", "scale", "meaning", "missing", "needs")
        return {"key": key, **{each: getattr(self, each) for each in fields}}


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
        "Share of each layer's units that gave nothing through their ReLU in that batch",
        "This run has no activations of a ReLU, and other units cannot die.",
        _dead_share,
        _rectified_layers,
    ),
    "non-finite": Measure(
        "Non-finite count",
        "count",
        "NaNs and infinities among all of each layer's tensors",
        "This run has no tensors.",
        _non_finite_count,
    ),
    "activation_gradients": Measure(
        "Activation gradient",
        "size",
        "Root mean square of the loss's gradient with respect to each layer's output",
        "This run has no gradients of activations. See the option kinds=.",
        partial(_size, "activation_gradients"),
        needs="activation_gradients",
    ),
    "attention_logits": Measure(
        "Attention logits",
        "size",
        "Largest magnitude among the logits of each attention",
        "This run has no attention.",
        _largest_logit,
        needs="attention",
    ),
    "attention_entropy": Measure(
        "Attention entropy",
        "share",
        "100% if each query looks at all keys alike, and 0 if it looks at one",
        "This run has no attention.",
        _entropy_share,
        needs="attention",
    ),
    "experts": Measure(
        "Idle experts",
        "share",
        "Share of each mixture's experts that got no token in that step",
        "This run has no mixture of experts.",
        _idle_share,
        needs="experts",
    ),
}
# Tensors of these kinds are alike only if their names are, so each name is a measure of its own.
_BY_NAME = {
    "taps": ("Tap: {}", "Root mean square of the value tapped as {} in each layer"),
    "optimizer_state": ("Optimizer: {}", "Root mean square of the optimizer's {} for each layer"),
}
_MOST_NAMES = 16


def measure_called(key: str) -> Measure | None:
    """One of `MEASURES`, or one of a name, such as `taps/gate`."""
    kind, _, name = key.partition("/")
    if kind not in _BY_NAME or not name:
        return MEASURES.get(key)
    title, meaning = (each.format(name) for each in _BY_NAME[kind])
    missing = f"This run has no tensor named {name}."
    return Measure(
        title, "size", meaning, missing, lambda stack: _size(kind, stack.named(name)), needs=kind
    )


def measures_in(indexes: Collection[Index]) -> dict[str, Measure]:
    """The measures that every run is offered, and those for which these tables have the tensors."""
    kinds = {kind for index in indexes for kind, rows in index.rows_of.items() if len(rows)}
    keys = [key for key, each in MEASURES.items() if each.needs in (None, *kinds)]
    for kind in _BY_NAME:
        names = (_name_of(index.keys[row]) for index in indexes for row in index.rows_of[kind])
        keys += [f"{kind}/{name}" for name in dict.fromkeys(names)][:_MOST_NAMES]
    return {key: measure for key in keys if (measure := measure_called(key))}


class Map(NamedTuple):
    """`values` has a row for each of `layers`, and a column for each of `steps`."""

    layers: list[str]
    steps: Array
    values: Array


def measure_map(
    measure: Measure, layers: Sequence[Layer], tables: Sequence[Table], only: Collection[str] = ()
) -> Map:
    """A measure of the layers that have it. The final weights get a column only if they count."""
    names = [layer.name for layer in layers if not only or layer.name in only]
    column_of: dict[str | None, int] = {name: column for column, name in enumerate(names)}
    layer_of = measure.attribute(layers)
    positions: dict[Index, list[int]] = defaultdict(list)
    for position, table in enumerate(tables):
        positions[table.index].append(position)
    values = np.full((len(tables), len(names)), np.nan)
    for index, shared in positions.items():
        columns = np.array([column_of.get(layer_of(key), -1) for key in index.keys], int)
        with np.errstate(all="ignore"):
            values[shared] = measure.compute(
                Stack([tables[at] for at in shared], columns, len(names))
            )
    measured = ~np.isnan(values)
    rows = np.flatnonzero(measured.any(axis=0))
    kept = measured.any(axis=1) | np.array([not table.facts.final for table in tables], bool)
    kept[:1] = True
    steps = np.array([table.step for table in tables], np.int64)
    return Map([names[row] for row in rows], steps[kept], values[kept][:, rows].T)
