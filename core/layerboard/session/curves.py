"""The numbers that are followed at every step: the loss, the rates and the gradient's norm."""

import math
import time
from collections.abc import Callable, Mapping

from layerboard import children
from layerboard.diagnosis import jumps
from layerboard.model import losses
from layerboard.model.names import valid
from layerboard.model.tables import Table
from layerboard.session.log import Point, RunLog
from layerboard.session.signals import Signals

_LOSS, _RATE, _NORM = "layerboard/loss", "layerboard/learning_rate", "layerboard/gradient_norm"
_LONGEST_WAIT_SECONDS = 0.25


class Curves:
    """Charts them, passes them on to the diagnosis, and reports each jump to `on_jump`."""

    def __init__(self, log: RunLog) -> None:
        self.signals = Signals()
        # Whether the adapter's norm has been the true one at every sample. None before the first.
        self.is_norm_true: bool | None = None
        self.on_jump: Callable[[str, int], None] = lambda signal, step: None
        self._log = log
        self._levels = {name: jumps.Level(name) for name in (jumps.LOSS, jumps.NORM)}
        # They are charted in bunches, which costs a quick step far less than one by one.
        self._points: list[Point] = []
        self._charted_at = 0.0
        self._loss_tag = self._validation_tag = ""
        # Whether the adapter's own losses have kept coming.
        self._signals_own_loss = False
        self._last_own_step = self._last_table_step = -1
        self._charts_own_loss: bool | None = None
        self._latest_loss: float | None = None
        self._sampled_norm: tuple[int, float] | None = None
        # The latest rates as they were given, and their step.
        self._rates: Mapping[str, float] = {}
        self._rates_step = self._last_point_of_rates = -1
        self._has_several_rates = self._needs_rates = False

    def add_logged(self, step: int, values: Mapping[str, float]) -> None:
        """Pick the signals out of what the user or a trainer logs."""
        for name, value in values.items():
            if losses.is_validation_loss(name):
                self._validation_tag = self._validation_tag or name
                if name == self._validation_tag:
                    self.signals.add("validation_loss", step, value)
            elif name != self._loss_tag and losses.is_step_loss(name):
                self._loss_tag = losses.loss_tag([self._loss_tag, name]) or name
            elif not self.is_norm_true and losses.is_gradient_norm(name):
                self.signal(jumps.NORM, step, value)
        if self._loss_tag in values:
            if self._charts_own_loss is None and step == self._last_own_step:
                self._charts_own_loss = False
            if not self._signals_own_loss:
                self.signal(jumps.LOSS, step, values[self._loss_tag])

    def add_loss(self, step: int, at: float, value: float) -> None:
        if self._charts_own_loss is None and (self._loss_tag or self._last_own_step >= 0):
            # Either the user logged it before the first update, or has had a step to do so.
            self._charts_own_loss = self._last_own_step >= 0
        self._signals_own_loss, self._last_own_step = True, step
        self.signal(jumps.LOSS, step, value)
        if self._charts_own_loss is not False:
            self._add_point(step, at, {_LOSS: value})

    def add_norm(self, step: int, at: float, value: float) -> None:
        """It may be of another model, or another kind of norm, so each sample checks it."""
        if self._sampled_norm and self._sampled_norm[0] == step:
            is_same = math.isclose(value, self._sampled_norm[1], rel_tol=0.02)
            self.is_norm_true = is_same and self.is_norm_true is not False
        if self.is_norm_true:
            self.signal(jumps.NORM, step, value)
            self._add_point(step, at, {_NORM: value})

    def add_rates(self, step: int, at: float, rates: Mapping[str, float]) -> None:
        """A rate that stays as it is gets a point only at each end, and at samples."""
        before, before_step, self._rates_step = self._rates, self._rates_step, step
        if rates == before and not self._needs_rates:
            return
        self._rates, self._needs_rates = rates, False
        if not self._has_several_rates and len(set(rates.values())) > 1:
            self._has_several_rates = True
        if before and rates != before and before_step > self._last_point_of_rates:
            self._add_point(before_step, at, self._tagged(before))
        if before or self._has_several_rates:
            self._add_point(step, at, self._tagged(rates))
            self._last_point_of_rates = step
        for number, (name, rate) in enumerate(rates.items()):
            if rate != before.get(name) and (self._has_several_rates or not number):
                self.signals.add(f"{jumps.RATE}/{name}", step, rate)
                if jumps.is_rate_jump(before.get(name, 0), rate):
                    self.on_jump(jumps.RATE, step)

    def signal(self, name: str, step: int, value: float) -> None:
        self.signals.add(name, step, value)
        if (level := self._levels.get(name)) is not None and level.follow(value):
            self.on_jump(name, step)

    def add_to(self, table: Table) -> None:
        """Give a table the signals since the last one."""
        facts = table.facts
        self._signals_own_loss &= self._last_own_step >= self._last_table_step
        self._last_table_step, self._needs_rates = table.step, self._has_several_rates
        table.signals = self.signals.take()
        if jumps.LOSS in table.signals:
            finite = filter(math.isfinite, reversed(table.signals[jumps.LOSS]["value"].tolist()))
            self._latest_loss = next(finite, self._latest_loss)
        if facts.loss is None:
            facts.loss = self._latest_loss
        if not facts.skipped and 0 < (norm := facts.gradient_norm or 0) < math.inf:
            self._sampled_norm = table.step, norm
        if self._charts_own_loss is not None or self._last_own_step < 0:
            self.chart()  # the table's own points come after these

    def chart(self) -> None:
        points, self._points = self._points, []
        if self._charts_own_loss is False:
            points = [each for each in points if _LOSS not in each[2]]
        if points:
            self._log.series(points)

    def _add_point(self, step: int, at: float, values: dict[str, float]) -> None:
        if not self._points:
            children.before_result(self.chart)
        self._points.append((step, at, values))
        # The first loss is held until it is known whether the user logs it too.
        is_held = self._charts_own_loss is None and step == self._last_own_step
        if not (is_held or 0 <= at - self._charted_at < _LONGEST_WAIT_SECONDS):
            self._charted_at = time.time()
            self.chart()

    def _tagged(self, rates: Mapping[str, float]) -> dict[str, float]:
        tagged = {_RATE: next(iter(rates.values()))}
        if self._has_several_rates:
            tagged |= {f"{_RATE}/{valid(name)}": rate for name, rate in rates.items()}
        return tagged
