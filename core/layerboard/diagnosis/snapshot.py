"""What a rule is given: one sample laid out along the network, and a summary of those before it.

A statistic that was not logged is NaN. It fails every comparison, so a rule stays silent on it.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from layerboard.diagnosis.network import Network
from layerboard.events.table import DTYPES, Table
from layerboard.stats.reading import Array
from layerboard.stats.units import UNITS, followed_count

FLOAT16, BFLOAT16 = DTYPES.index("float16"), DTYPES.index("bfloat16")
# A layer is followed unit by unit while more than this share of its units is silent.
QUIET_SHARE = 0.7


class Columns:
    """The rows of one kind. Each stored statistic is an attribute, gathered when first used."""

    def __init__(self, rows: Array, positions: Array) -> None:
        self._rows, self._positions = rows, positions
        self.logged = positions >= 0
        self._is_complete = bool(self.logged.all())

    def __getattr__(self, statistic: str) -> Array:
        if statistic not in (self._rows.dtype.names or ()):
            raise AttributeError(statistic)
        column: Array = (
            np.full(len(self._positions), np.nan)
            if not len(self._rows)
            else (self._rows[statistic][self._positions].astype(np.float64, copy=False))
        )
        if not self._is_complete:
            column[~self.logged] = np.nan
        setattr(self, statistic, column)
        return column

    @cached_property
    def rms(self) -> Array:
        """The root mean square."""
        rms: Array = self.norm / np.sqrt(self.count)
        return rms

    @cached_property
    def peak(self) -> Array:
        """The largest magnitude."""
        peak: Array = np.maximum(self.max, -self.min)
        return peak


class Snapshot:
    """One sample. `activations` and `units` have an entry per output, the others per parameter."""

    def __init__(self, network: Network, table: Table) -> None:
        self.network, self.table = network, table
        self.step, self.facts = table.step, table.facts
        self._rows_of = rows_of = network.rows_in(table.index)
        self.weights = Columns(table.rows, rows_of["weights"])
        self.gradients = Columns(table.rows, rows_of["gradients"])
        self.updates = Columns(table.rows, rows_of["updates"])
        self.activations = Columns(table.rows, rows_of["activations"])
        self.units = Columns(table.units, rows_of["activations"])

    def fired(self, outputs: Array) -> Array:
        """For each of these outputs, a bit per followed unit that gave a positive value."""
        bits: Array = self.table.units["fired"][self._rows_of["activations"][outputs]]
        return bits

    @cached_property
    def update_ratio(self) -> Array:
        """The norm of each update over that of its weight."""
        ratio: Array = self.updates.norm / self.weights.norm
        return ratio

    @cached_property
    def has_half_weights(self) -> Array:
        half: Array = (self.weights.dtype == FLOAT16) | (self.weights.dtype == BFLOAT16)
        return half

    @cached_property
    def share_updated(self) -> Array:
        """Of the values that have a gradient, the share that the update changed."""
        if not self.has_half_weights.any():
            return np.full(len(self.has_half_weights), np.nan)
        changed = 1 - self.updates.zeros / self.updates.count
        share: Array = changed / (1 - self.gradients.zeros / self.gradients.count)
        return share


class Past:
    """What the rules remember of a run, the present sample included. Its size is fixed."""

    def __init__(self, first: Snapshot) -> None:
        self.first = self.previous = self.latest = first
        self.first_loss = first.facts.loss
        parameters, outputs = len(first.weights.logged), len(first.activations.logged)
        # By parameter, the highest value so far.
        self.best_gradient_norm = np.full(parameters, np.nan)
        self.best_update_ratio = np.full(parameters, np.nan)
        self.best_share_updated = np.full(parameters, np.nan)
        # By output, over the present stretch in which most units were silent: the units that did
        # fire, and how many inputs each unit saw.
        self.fired = np.zeros((outputs, *UNITS["fired"].shape), np.uint8)
        self.silent_inputs = np.zeros(outputs)

    @property
    def is_from_start(self) -> bool:
        """Whether the first sample shows the initial weights."""
        return self.first.step == 0

    def add(self, now: Snapshot) -> None:
        self.previous, self.latest = self.latest, now
        if self.first_loss is None:
            self.first_loss = now.facts.loss
        np.fmax(self.best_gradient_norm, now.gradients.norm, out=self.best_gradient_norm)
        np.fmax(self.best_update_ratio, now.update_ratio, out=self.best_update_ratio)
        np.fmax(self.best_share_updated, now.share_updated, out=self.best_share_updated)
        self._follow_silence(now)

    def move_to(self, network: Network) -> None:
        """Go on with another description of the model, keeping what is known by name."""
        old = self.first.network
        for name in ("best_gradient_norm", "best_update_ratio", "best_share_updated"):
            values = getattr(self, name)
            setattr(
                self, name, carried(values, old.parameters.tags, network.parameters.tags, np.nan)
            )
        for name in ("fired", "silent_inputs"):
            setattr(
                self, name, carried(getattr(self, name), old.outputs.tags, network.outputs.tags)
            )
        self.first = Snapshot(network, self.first.table)
        self.latest = Snapshot(network, self.latest.table)

    def _follow_silence(self, now: Snapshot) -> None:
        units = now.units
        quiet = now.network.outputs.is_rectified & (units.silent_units > units.units * QUIET_SHARE)
        self.silent_inputs[~quiet & units.logged] = 0
        if not len(outputs := np.flatnonzero(quiet)):
            return
        fired = now.fired(outputs)
        together = fired | self.fired[outputs]
        # A stretch starts afresh once its units have fired after all, if only now and then.
        goes_on = silent_share(together, units.units[outputs]) > QUIET_SHARE
        goes_on &= self.silent_inputs[outputs] > 0
        self.fired[outputs] = np.where(goes_on[:, None], together, fired)
        inputs = now.activations.count[outputs] / units.units[outputs]
        self.silent_inputs[outputs] = goes_on * self.silent_inputs[outputs] + inputs


def silent_share(fired: Array, units: Array) -> Array:
    """The share of clear bits in each bitmap, for layers of these widths."""
    share: Array = 1 - np.unpackbits(fired, axis=1).sum(axis=1) / followed_count(units)
    return share


def carried(values: Array, old: Sequence[str], new: Sequence[str], fill: float = 0) -> Array:
    """`values`, which go with the names in `old`, arranged for those in `new`."""
    position = {name: at for at, name in enumerate(old)}
    padded = np.concatenate([values, np.full((1, *values.shape[1:]), fill, values.dtype)])
    arranged: Array = padded[[position.get(name, -1) for name in new]]
    return arranged
