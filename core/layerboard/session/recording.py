"""One run's samples, scalars and findings, from its start until the session restarts."""

import math
import time
from collections.abc import Callable, Mapping

from layerboard import children
from layerboard.model import losses
from layerboard.model.arrays import Array
from layerboard.model.tables import Model, Table
from layerboard.notices import Notices
from layerboard.reading.history import History
from layerboard.session.findings import Findings
from layerboard.session.log import RunLog
from layerboard.session.nan_search import NanSearch
from layerboard.session.options import Options
from layerboard.session.output import Output
from layerboard.session.signals import Signals
from layerboard.session.tracker import Tracker
from layerboard.storage.off import Discard
from layerboard.tensors import Scalar
from layerboard.writer import SessionWriter

_MOST_HELD = 10_000
_LONGEST_WAIT_SECONDS = 0.25


class Recording:
    def __init__(self, destination: Output, options: Options, notices: Notices) -> None:
        self.writer = SessionWriter(
            destination if options.enabled else Discard(destination.folder), notices
        )
        self.log = RunLog(destination, options.layer_scalars)
        self.search = NanSearch(options.trace_nan)
        self.signals = Signals()
        self.findings = Findings(notices)
        self.tracker = Tracker(options.on_metrics, notices)
        # Whether any step was sampled, and whether any had something to store.
        self.has_sampled = self.has_stored = False
        self._output, self._notices = destination, notices
        self._loss_tag = self._validation_tag = ""
        # The adapter's own latest losses, with their steps and times, until they are passed on.
        self._own_losses: list[tuple[int, float, Scalar]] = []
        self._passed_on_at, self._signalled = 0.0, 0
        # Whether there has been one at all, and whether they have kept coming.
        self._has_own_loss = self._signals_own_loss = False
        self._last_own_step = self._last_table_step = -1
        self._charts_own_loss: bool | None = None
        self._latest_loss: float | None = None

    def resume(self, history: History, step: int) -> None:
        """Go on from `step` of a stored run."""
        self.findings.recall(history, step)
        if (samples := history.samples) and samples[-1].facts.final and samples[-1].step == step:
            # Such as test scores. They are of the weights that we go on from, yet the mark of the
            # resume hides them.
            ours = self.log.scalars_of(samples[-1])
            for tag in history.scalars.keys() - ours.keys():
                for point in (each for each in history.scalars[tag] if each.step == step):
                    self.log.scalars(step, {tag: point.value})

    def add_scalars(self, step: int, values: Mapping[str, Scalar], once: bool) -> None:
        """Log them, look out for a NaN in the losses, and make the training loss a signal."""
        for name in filter(losses.is_step_loss_or_term, values):
            if (checked := self.search.check(step, values[name])) is not values[name]:
                values = {**values, name: checked}
            if name != self._loss_tag and losses.is_step_loss(name):
                self._loss_tag = losses.loss_tag([self._loss_tag, name]) or name
        if self._loss_tag in values:
            if (
                self._own_losses
                and self._own_losses[0][0] == step
                and self._charts_own_loss is None
            ):
                self._charts_own_loss = False
            if not self._signals_own_loss:
                self.signals.add("loss", step, values[self._loss_tag])
        for name in filter(losses.is_validation_loss, values):
            self._validation_tag = self._validation_tag or name
            if name == self._validation_tag:
                self.signals.add("validation_loss", step, values[name])
        self.log.scalars(step, values, once)

    def add_own_loss(self, step: int, value: Scalar) -> None:
        """They are passed on in bunches, which costs a quick step far less than one by one."""
        if type(value) is not float or value - value:  # on a device, or not finite
            value = self.search.check(step, value)
        now, self._signals_own_loss, self._last_own_step = time.time(), True, step
        # The writing thread must not touch a device unasked, so those wait for the next sample.
        is_held = callable(value) and self._has_own_loss and len(self._own_losses) < _MOST_HELD
        if not (is_held or 0 <= now - self._passed_on_at < _LONGEST_WAIT_SECONDS):
            if not self._has_own_loss and self._loss_tag:
                self._charts_own_loss = False  # it was logged before the update
            self.chart_own_losses()
            children.before_result(self.chart_own_losses)
            # The first is charted a step late, when it is known whether the user logs it too.
            self._has_own_loss, self._passed_on_at = True, now if self._has_own_loss else 0.0
        self._own_losses.append((step, now, value))
        self.tracker.add_loss(step, value)

    def chart_own_losses(self) -> None:
        self._signal_own_losses()
        points, self._own_losses, self._signalled = self._own_losses, [], 0
        if points:
            self._charts_own_loss = self._charts_own_loss is not False
            if self._charts_own_loss:
                self.log.series("layerboard/loss", points)

    def add_table(
        self,
        table: Table,
        measured: Array,
        is_scheduled: bool,
        model: Model,
        graph: Callable[[], bytes] | None,
    ) -> None:
        """Store and judge a table. One that is not scheduled counts only if a NaN begins in it."""
        if not self.log.is_new(table):
            return
        self.has_sampled |= not table.facts.final
        begins_a_fault = self.search.examine(table)
        if not (is_scheduled or begins_a_fault) or not len(table.rows):
            return
        self.has_stored |= not table.facts.final
        with self._notices.guard("read the losses since the last sample"):
            self._add_signals(table)
        self.log.model(table.step, model)
        if graph:
            self.log.graph(table.step, graph)
        scalars = self.log.sample(table, measured)
        with self._notices.guard("diagnose a sampled step"):
            self.findings.judge(model, table, self.log, self._output.folder)
        self.tracker.add_sample(table, scalars, self.findings.all)

    def _signal_own_losses(self) -> None:
        if points := self._own_losses[self._signalled :]:
            self.signals.extend("loss", [(step, value) for step, _, value in points])
            self._signalled += len(points)

    def _add_signals(self, table: Table) -> None:
        self._signals_own_loss &= self._last_own_step >= self._last_table_step
        self._last_table_step = table.step
        self._signal_own_losses()
        table.signals = self.signals.take()
        if self._own_losses and callable(self._own_losses[-1][2]):
            self.chart_own_losses()  # they have just been fetched
        if "loss" in table.signals:
            finite = filter(math.isfinite, reversed(table.signals["loss"]["value"].tolist()))
            self._latest_loss = next(finite, self._latest_loss)
        if table.facts.loss is None:
            table.facts.loss = self._latest_loss
