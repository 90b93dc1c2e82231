"""One run's samples, scalars and findings, from its start until the session restarts."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from layerboard import children
from layerboard.model import losses
from layerboard.model.arrays import Array
from layerboard.model.tables import Model, Table
from layerboard.notices import Notices
from layerboard.reading.history import History
from layerboard.session.backlog import Backlog
from layerboard.session.curves import Curves
from layerboard.session.findings import Findings
from layerboard.session.log import RunLog
from layerboard.session.nan_search import NanSearch
from layerboard.session.options import Options
from layerboard.session.output import Output
from layerboard.session.tracker import Tracker
from layerboard.tensors import Pending, Scalar
from layerboard.writer import SessionWriter

# Takes a step, its time and its numbers.
_Taker = Callable[[int, float, Mapping[str, float]], None]


class Recording:
    """Numbers that are still on a device take the same way as others, once they have arrived."""

    def __init__(self, destination: Output, options: Options, notices: Notices) -> None:
        self.writer = SessionWriter(destination, notices)
        self.log = RunLog(destination, options.layer_scalars)
        self.search = NanSearch(options.trace_nan)
        self.backlog = Backlog(notices)
        self.curves = Curves(self.log)
        self.findings = Findings(notices)
        self.tracker = Tracker(options.on_metrics, notices)
        # Whether any step was sampled, and whether any had something to store.
        self.has_sampled = self.has_stored = False
        self._output, self._notices = destination, notices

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
        self._pass(step, values, self._take_once if once else self._take_logged)

    def add_loss(self, step: int, value: Scalar) -> None:
        self._pass(step, {"": value}, self._take_loss)

    def add_norm(self, step: int, value: Scalar) -> None:
        self._pass(step, {"": value}, self._take_norm)

    def add_rates(self, step: int, rates: Mapping[str, Scalar]) -> None:
        self._pass(step, rates, self.curves.add_rates)

    def check_loss(self, step: int, value: Scalar) -> None:
        self._pass(step, {"loss": value}, self._check)

    def write_out(self) -> None:
        """All that was added. This waits for the device."""
        self.backlog.poll(wait=True)
        self.curves.chart()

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
        self.backlog.poll(wait=True)  # the sample has waited for the device anyway
        self.has_sampled |= not table.facts.final
        begins_a_fault = self.search.examine(table)
        if not (is_scheduled or begins_a_fault) or not len(table.rows):
            return
        self.has_stored |= not table.facts.final
        with self._notices.guard("read the losses since the last sample"):
            self.curves.add_to(table)
        self.log.model(table.step, model)
        if graph:
            self.log.graph(table.step, graph)
        scalars = self.log.sample(table, measured)
        with self._notices.guard("diagnose a sampled step"):
            self.findings.judge(model, table, self.log, self._output.folder)
        self.tracker.add_sample(table, scalars, self.findings.all)

    def _pass(self, step: int, values: Mapping[str, Scalar], take: _Taker) -> None:
        if self.backlog.waiting or Pending in map(type, values.values()):
            children.before_result(self.write_out)
            self.backlog.add(values, partial(take, step, time.time()))
        else:
            take(step, time.time(), values)  # type: ignore[arg-type]

    def _take_logged(
        self, step: int, at: float, values: Mapping[str, float], once: bool = False
    ) -> None:
        self._check(step, at, values)
        self.curves.add_logged(step, values)
        self.log.scalars(step, values, once, at)

    def _take_once(self, step: int, at: float, values: Mapping[str, float]) -> None:
        self._take_logged(step, at, values, once=True)

    def _take_loss(self, step: int, at: float, values: Mapping[str, float]) -> None:
        for value in values.values():
            if value - value:  # not finite
                self.search.check(step, value)
            self.curves.add_loss(step, at, value)
            self.tracker.add_loss(step, value)

    def _take_norm(self, step: int, at: float, values: Mapping[str, float]) -> None:
        for value in values.values():
            self.curves.add_norm(step, at, value)

    def _check(self, step: int, at: float, values: Mapping[str, float]) -> None:
        for name in filter(losses.is_step_loss_or_term, values):
            self.search.check(step, values[name])
