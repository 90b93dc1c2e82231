"""What a rule is given: one sample laid out along the network, and a summary of those before it.

A statistic that was not logged is NaN. It fails every comparison, so a rule stays silent on it.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar, cast

import numpy as np

from layerboard.diagnosis.loss_curve import LossCurve
from layerboard.diagnosis.network import Network, Rows
from layerboard.model.arrays import Array
from layerboard.model.tables import DTYPES, SIGNAL, Table
from layerboard.stats.units import followed_count

FLOAT16, BFLOAT16 = DTYPES.index("float16"), DTYPES.index("bfloat16")
# Ten times the spacing of float32 values: a relative change this large cannot be rounded away.
FLOAT32_VISIBLE = 1e-6
# A learning rate that has not risen for this many steps is taken to be past its warm-up.
WARM_UP_STEPS = 50
# A weight that began at zero lets the gradient through once its values are about this large.
_ZERO_INIT_GROWN = 1e-3

Signals = dict[str, Array]
_State = TypeVar("_State", bound="State")


class Columns:
    """The rows of one kind. Each stored statistic is an attribute, gathered when first used."""

    def __init__(self, rows: Array, where: Rows) -> None:
        self._rows, self._positions = rows, where.positions
        self.logged, self._missing = where.logged, where.missing

    def __getattr__(self, statistic: str) -> Array:
        if statistic not in (self._rows.dtype.names or ()):
            raise AttributeError(statistic)
        if self._missing == len(self.logged):
            column: Array = self._unknown
        else:
            column = self._rows[statistic][self._positions].astype(np.float64, copy=False)
            if self._missing:
                column[~self.logged] = np.nan
        setattr(self, statistic, column)
        return column

    @cached_property
    def _unknown(self) -> Array:
        return np.full(len(self.logged), np.nan)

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

    def __init__(self, network: Network, table: Table, signals: Signals | None = None) -> None:
        self.network, self.table = network, table
        self._signals = table.signals if signals is None else signals
        self._cache: dict[object, Array] = {}
        self.step, self.facts = table.step, table.facts
        self._rows_of = rows_of = network.rows_in(table.index)
        self.weights = Columns(table.rows, rows_of["weights"])
        self.gradients = Columns(table.rows, rows_of["gradients"])
        self.updates = Columns(table.rows, rows_of["updates"])
        self.activations = Columns(table.rows, rows_of["activations"])
        self.units = Columns(table.units, rows_of["activations"])

    @property
    def signal_names(self) -> list[str]:
        return list(self._signals)

    def signal(self, name: str) -> Array:
        """The `step` and `value` of a signal, such as "loss", since the previous judged sample."""
        return self._signals.get(name, np.zeros(0, SIGNAL))

    def cached(self, function: "Callable[[Snapshot], Array]") -> Array:
        """`function(self)`, computed once. It is for statistics that one rule derives."""
        if function not in self._cache:
            self._cache[function] = function(self)
        return self._cache[function]

    def gradient_profiles(self) -> Iterator[tuple[Array, Array, Array]]:
        """By tower: its matrices with gradients, those norms, and those times the weight norms."""
        for tower in self.network.towers:
            if len(matrices := tower[self.gradients.logged[tower]]) > 1:
                norm = self.gradients.norm[matrices]
                yield matrices, norm, norm * self.weights.norm[matrices]

    def silent(self, outputs: Array) -> Array:
        """For each of these outputs, which of its followed units gave no positive value."""
        fired = self.table.units["fired"][self._rows_of["activations"].positions[outputs]]
        followed = followed_count(self.units.units[outputs])
        in_use = np.arange(followed.max()) < followed[:, None]
        silent: Array = in_use & (np.unpackbits(fired, axis=1, count=followed.max()) == 0)
        return silent

    @cached_property
    def inputs_per_unit(self) -> Array:
        """Examples, times the positions of a sequence or an image."""
        inputs: Array = self.activations.count / self.units.units
        return inputs

    @cached_property
    def has_half_weights(self) -> Array:
        return np.asarray((self.weights.dtype == FLOAT16) | (self.weights.dtype == BFLOAT16))

    @property
    def has_plain_loss(self) -> bool:
        """As far as is known. A GAN's or an actor-critic's says little about its progress."""
        return not (self.facts.has_other_optimizers or any(e.is_partial for e in self.facts.losses))

    @property
    def share_of_guess(self) -> float:
        """This batch's loss over that of a constant guess, or NaN if that is not known."""
        terms = [] if self.facts.has_other_optimizers else self.facts.losses
        if len(terms) == 1 and terms[0].is_hard_to_guess and terms[0].guess_on_batch:
            return (terms[0].value or 0) / terms[0].guess_on_batch
        return math.nan

    def rate_note(self, parameter: int) -> str:
        """For advice on a parameter's learning rate: " (now 0.001)", or nothing if unknown."""
        facts, tag = self.facts, self.network.parameters.tags[parameter]
        rates = {each.learning_rate for each in facts.groups if tag in each.parameters}
        if len(facts.groups) < 2 and not facts.has_other_optimizers:
            rates = {each.learning_rate for each in facts.groups} or {facts.learning_rate}
        rate = rates.pop() if len(rates) == 1 else None
        return "" if rate is None else f" (now {rate:.3g})"


class State:
    """What a rule remembers between samples. Its size must not grow with the run."""

    # The attributes that have an entry per parameter or per output. They follow their tensors if
    # the model's layers change. Those per parameter start as NaN; the others are the subclass's.
    per_parameter: tuple[str, ...] = ()
    per_output: tuple[str, ...] = ()

    def __init__(self, network: Network) -> None:
        for name in self.per_parameter:
            setattr(self, name, np.full(len(network.parameters.tags), np.nan))

    def add(self, now: Snapshot) -> None:
        """Take in a sample, before any check judges it."""

    def move_to(self, old: Network, new: Network) -> None:
        """Rearrange the arrays for another description of the model, matching tensors by tag."""
        for names, before, after, fill in (
            (self.per_parameter, old.parameters.tags, new.parameters.tags, np.nan),
            (self.per_output, old.outputs.tags, new.outputs.tags, 0),
        ):
            for name in names:
                setattr(self, name, rearranged(getattr(self, name), before, after, fill))


class Past(State):
    """What several rules need to know of the run so far, the present sample included."""

    per_parameter = ("best_gradient_norm", "best_update_ratio")
    # The largest so far. An update ratio is the norm of an update over that of its weight.
    best_gradient_norm: Array
    best_update_ratio: Array

    def __init__(self, first: Snapshot) -> None:
        super().__init__(first.network)
        self.first = self.previous = self.latest = first
        # The latest one before the present that was no follow-up, and no part of a burst.
        self.previous_regular = first
        self.loss = LossCurve()
        # The rules whose warnings have cleared, and may have left damage.
        self.cleared: list[str] = []
        self._states: dict[type[State], State] = {}

    def state(self, kind: type[_State]) -> _State:
        """A rule's own state, given its class."""
        if kind not in self._states:
            self._states[kind] = kind(self.latest.network)
        return cast(_State, self._states[kind])

    def add(self, now: Snapshot) -> None:
        self.previous, self.latest = self.latest, now
        if not self.previous.facts.follow_up:
            self.previous_regular = self.previous
        self.loss = self.loss.extended(now.signal("loss"))
        ratio = now.updates.norm / now.weights.norm
        np.fmax(self.best_gradient_norm, now.gradients.norm, out=self.best_gradient_norm)
        np.fmax(self.best_update_ratio, ratio, out=self.best_update_ratio)

    def move_to(self, old: Network, new: Network) -> None:
        super().move_to(old, new)
        self.first, self.latest = Snapshot(new, self.first.table), Snapshot(new, self.latest.table)
        self.previous_regular = Snapshot(new, self.previous_regular.table)

    @property
    def is_from_start(self) -> bool:
        """Whether the first sample shows the initial weights."""
        return self.first.step == 0 or self.first.facts.initial

    def final_state(self, kind: type[_State], now: Snapshot) -> _State:
        """With the final weights taken in too, if that is what `now` is. The past is unchanged."""
        state = self.state(kind)
        if now.facts.final:
            (state := copy.deepcopy(state)).add(now)
        return state

    def loss_until(self, now: Snapshot) -> LossCurve:
        """The final weights are not added to the past, but may bring later losses."""
        return self.loss.extended(now.signal("loss")) if now.facts.final else self.loss

    @property
    def first_loss(self) -> float:
        """That of the first sampled step. NaN if it is not known."""
        return self.loss.mean(self.first.step, self.first.step + 1)

    @property
    def recent_loss(self) -> float:
        """The mean since the previous sample. NaN if it is not known."""
        return self.loss.mean(self.previous.step, math.inf)

    def has_loss_halved(self) -> bool:
        return 0 <= self.recent_loss < self.first_loss / 2

    def has_moved(self) -> Array:
        """Which parameters are known to have changed since the previous sample."""
        before, after = self.previous.weights, self.latest.weights
        return np.asarray(np.abs(after.norm - before.norm) + np.abs(after.mean - before.mean) > 0)

    def has_only_zero_gradients(self) -> bool:
        """Whether every gradient has been zero from the start, which convergence cannot explain."""
        return self.is_from_start and not (self.best_gradient_norm > 0).any()

    def has_zero_init_block(self) -> bool:
        """Whether a weight that began at zero is learning, but still blocks the gradient."""
        now = self.latest
        is_small = ~now.network.parameters.is_bias & (now.weights.rms < _ZERO_INIT_GROWN)
        return bool((is_small & (self.first.weights.norm == 0) & (now.gradients.norm > 0)).any())

    def is_warming_up(self) -> bool:
        """Whether the learning rate (if unknown, the update) has risen since the last sample."""
        now, before = self.latest, self.previous
        if now.facts.learning_rate is not None and before.facts.learning_rate is not None:
            return now.facts.learning_rate > before.facts.learning_rate
        return bool(np.nansum(now.updates.norm) > 1.2 * np.nansum(before.updates.norm))


def rearranged(values: Array, old: Sequence[str], new: Sequence[str], fill: float = 0) -> Array:
    """`values`, which go with the names in `old`, arranged for those in `new`."""
    position = {name: at for at, name in enumerate(old)}
    padded = np.concatenate([values, np.full((1, *values.shape[1:]), fill, values.dtype)])
    arranged: Array = padded[[position.get(name, -1) for name in new]]
    return arranged
