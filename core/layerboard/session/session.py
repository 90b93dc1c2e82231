"""`Session`: all that an adapter needs from the core.

An adapter calls `start` once it knows the first step, and `describe` once it knows the layers. At
each step that `is_due`, it fills and commits a `sample`. It calls `end_step` after each step and
`finish` after the last, outside any guard: what the user's `on_finding` raises must stop the run.
If the session is not `enabled`, the adapter attaches nothing; the session then opens no file.
"""

import contextlib
import math
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from layerboard.diagnosis.finding import Finding
from layerboard.format.graph import encode_graph
from layerboard.format.hparams import flatten_hparams
from layerboard.format.stretches import Stretch
from layerboard.model.kinds import KINDS
from layerboard.model.layers import Call, Layer
from layerboard.model.names import valid
from layerboard.model.tables import Model
from layerboard.notices import Notices
from layerboard.reading.history import History
from layerboard.session import resuming
from layerboard.session.findings import Findings
from layerboard.session.options import Options
from layerboard.session.output import Output
from layerboard.session.planner import Planner
from layerboard.session.ranks import Ranks
from layerboard.session.recording import Recording
from layerboard.session.resuming import Choice, StoredRun
from layerboard.session.sample import Meter, SampleBuilder
from layerboard.session.selection import Selection
from layerboard.session.tabulate import Tabulator
from layerboard.stats.meter import HostMeter
from layerboard.storage import stalls
from layerboard.tensors import Scalar
from layerboard.writer import Writer

_FIND_RUN = "look for the run to resume"


class RunIdentity(NamedTuple):
    """What tells one run from another, as far as the adapter knows it."""

    # The framework's own object, which is not kept.
    model: object = None
    # The shapes of its weights, and the kinds and activations of its layers, in any order. Names
    # are left out, as Keras numbers its layers anew each time that a model is built.
    structure: Sequence[object] = ()
    # The trainer's hyperparameters, to which the option's are added.
    hparams: Mapping[str, Any] | None = None
    # False if the first step is only an estimate.
    may_hide_steps: bool = True


class Session:
    """Lasts as long as the user's handle, through any number of fits, restarts and resumes.

    Args:
        options: The user's options, parsed.
        framework: Its name, which is stored with the layers.
        ranks: The job's processes. None if they are not known until `start`.
        origin: The step of a model's first update: 1 for a trainer that counts from there.
        notices: Those of another session, if the two must not give the same warning twice.
    """

    def __init__(
        self,
        options: Options,
        framework: str,
        ranks: Ranks | None = None,
        origin: int = 0,
        notices: Notices | None = None,
    ) -> None:
        self.options = options
        self.notices = notices or Notices(options.strict)
        self.selection = Selection(options)
        self.output = Output(options.logdir, self.notices, ranks, options.enabled)
        # The step at which the user's values are logged by default: that of the latest update.
        self.step = 0
        # The lowest step from which training goes on without replacing what is stored.
        self.reached = origin
        self._arguments = (options, framework, ranks, origin)
        self._origin = origin
        self._tabulator = Tabulator()
        self._model = Model(framework, ignore=options.ignore)
        self._graph: Callable[[], bytes] | None = None
        self._recording = Recording(self.output, self.options, self.notices)
        self._planner: Planner | None = None
        # The one that is under way, or that was cut short.
        self._stretch: Stretch | None = None
        self._has_left_finished_run, self._errors_at_start = False, _errors()
        self._last_model: weakref.ref[object] | None = None
        self._is_requested = self._is_training = self._has_new_sample = False
        self._first_step = origin
        # Steps that all ranks sample, and whose `end_step` is still to come.
        self._shared_steps: set[int] = set()

    @property
    def enabled(self) -> bool:
        return self.options.enabled

    @property
    def started(self) -> bool:
        return self._planner is not None

    @property
    def ranks(self) -> Ranks:
        return self.output.ranks

    @property
    def writer(self) -> Writer:
        return self._recording.writer

    @property
    def logdir(self) -> str:
        self._follow_copy()
        return self.output.folder

    @property
    def findings(self) -> list[Finding]:
        self._follow_copy()
        if self.started or not self.output.run_folder or self.reached == self._origin:
            return self._recording.findings.all
        stored = Findings(self.notices)  # a copy of this session has done the training
        stored.recall(self._history(), math.inf)
        return stored.all

    def wants(self, kind: str) -> bool:
        return (KINDS[kind].goes_with or kind) in self.options.kinds

    # ---- The life of a run ----

    def start(
        self, step: int, ranks: Ranks | None = None, identity: RunIdentity | None = None
    ) -> None:
        """Training starts or goes on at `step`.

        It goes on in the same run if this is the model that the session has been following, at a
        step that it has reached. Otherwise the origin begins a new run, and a later step resumes
        the stored run of this `identity`, replacing what followed that step.
        """
        if not self.enabled:
            return
        self._follow_copy()
        self.output.ranks = ranks or self.ranks
        identity = identity or RunIdentity()
        self.expect(identity.model)
        goes_on = self.started and step >= self.reached
        self._last_model = None if identity.model is None else weakref.ref(identity.model)
        self.step, was_training, self._is_training = max(step - 1, 0), self._is_training, True
        if goes_on and was_training:
            return
        self._stretch = stretch = self._stretch_of(identity, step)
        if goes_on and self._planner:
            self._planner.budget.pause()
        else:
            self._begin_run(stretch, identity.may_hide_steps and not self._has_left_finished_run)
        self._has_left_finished_run, self._errors_at_start = False, _errors()
        self._recording.log.stretch(step, stretch)

    def expect(self, model: object) -> None:
        """What is logged from now on is of this model. If it is a new one, so is the run."""
        self._follow_copy()
        if not self.is_same_model(model):
            self._has_left_finished_run = self._stretch is None
            self.flush()
            self.output.leave()
            self._forget_run()
            self.reached, self._last_model = self._origin, None

    def is_same_model(self, model: object) -> bool:
        """Whether it is the model of the last `start`, as is assumed where that is not known."""
        return model is None or self._last_model is None or self._last_model() is model

    def step_to_go_on_from(self, model: object) -> int:
        """For a trainer that counts from the origin again, though `model` may keep its weights."""
        self._follow_copy()
        return self.reached if self.is_same_model(model) else self._origin

    def end_of_stored_run(self, identity: RunIdentity) -> int | None:
        """The final step of this experiment's stored run, if there is just one and it has ended."""
        with self.notices.guard(_FIND_RUN):
            stretch = self._stretch_of(identity, 0)
            runs = resuming.runs_of_experiment(self.output.stored_runs(), stretch)
            return runs[0].end if len(runs) == 1 else None
        return None

    def open(self) -> None:
        """Have a file now, though training has not started and may never do so."""
        if not self.output.is_open:
            self._follow_copy()
            self.output.open()

    def flush(self) -> None:
        self._recording.write_out()
        self.output.flush()

    def finish(self, hint: str = "", interrupted: bool = False) -> None:
        """End a stretch of training. `hint` says why there may have been no step."""
        self._is_training = False
        if interrupted or not self.started or not self.ranks.is_first:
            self.flush()
            return
        # A script that fails also gets here, at exit or from a `finally`.
        if self._stretch and _errors() <= self._errors_at_start:
            self._recording.log.stretch(self.reached, self._stretch._replace(is_finished=True))
            self._stretch = None
        self._recording.write_out()
        self.output.close()
        self.warn_of_unmatched_patterns()
        if not self._recording.has_stored:
            if self._recording.has_sampled:
                hint = "There was nothing to log: check include=, exclude= and kinds=."
            elif self._first_step < self.reached <= self.next_due(self._first_step):
                hint = "The schedule samples none of the steps that ran: pass a smaller `every`."
            self.notices.warn(f"no training step was captured in {self.logdir}. {hint}".strip())
        self.deliver()

    # ---- Steps ----

    def is_due(self, step: int) -> bool:
        """Whether to sample this step. Every rank must ask about the same steps.

        They all get the same answer wherever a sample needs them. Only rank 0 hears of a loss that
        is not finite, so it looks into that only where it needs no other rank.
        """
        if self._planner and step > self._planner.reached:
            if self._recording.backlog.waiting:
                self._recording.backlog.poll()
            self._planner.reach(step)
            if self._is_requested:
                self._is_requested = False
                self.request_sample(step)
        if self.next_due(step) == step:
            self._shared_steps.add(step)
            if self._planner:
                self._planner.budget.begin_sample()
            return True
        return self._recording.search.is_on and self.ranks.can_sample_alone()

    def next_due(self, step: int) -> int:
        """The first step from `step` on that is planned. Any later step may change that."""
        if self._planner is None:
            if not self.enabled:
                return sys.maxsize
            raise RuntimeError("the session has not started")
        if self.options.trace_nan and (self._recording.search.is_on or not self.ranks.is_alone):
            return step
        return self._planner.schedule.next_due(step)

    def is_scheduled(self, step: int) -> bool:
        """Whether a sample of this step is stored even if it shows no NaN."""
        return self._planner is not None and self._planner.schedule.next_due(step) == step

    def request_sample(self, step: int | None = None) -> None:
        """Add a step to the schedule. By default it is the next new one that is asked about."""
        if step is None or self._planner is None:
            self._is_requested = True
        else:
            self._planner.schedule.add(step)

    def training_changed(self, step: int) -> None:
        """From `step` on, other layers train, or another optimizer. Call it on every rank."""
        if self._planner:
            self._planner.reopen(step)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Around all of a sample's work, where the opening's steps cannot end one by one."""
        began = time.perf_counter()
        yield
        if self._planner:
            self._planner.budget.add_cost(time.perf_counter() - began)

    def describe(
        self,
        layers: Sequence[Layer],
        calls: Sequence[Call] = (),
        graph_def: Callable[[], bytes] | None = None,
    ) -> None:
        """Give the logged layers, and again if they change. They are stored with the next sample.

        `calls` is the data flow of one forward pass, which gives the layers their order and the
        Graphs tab its graph, unless the framework has a `graph_def` of its own.
        """
        with self.notices.guard("describe the model's layers"):
            self._model = replace(self._model, layers=self._tabulator.layers(layers, calls))
            if graph_def or calls:
                self._graph = graph_def or partial(encode_graph, tuple(layers), tuple(calls))

    def sample(self, step: int, meter: Meter | None = None, final: bool = False) -> SampleBuilder:
        """Begin a sample, of NumPy arrays by default. A `final` one has only the weights."""
        kinds = [kind for kind in KINDS if self.wants(kind) and (kind == "weights" or not final)]
        sample = SampleBuilder(step, kinds, meter or HostMeter(), self.notices, self._store)
        sample.is_scheduled = final or self.is_scheduled(step)
        sample.facts.final, sample.facts.initial = final, 0 < step == self._origin
        return sample

    def log(self, step: int, values: Mapping[str, Scalar], once: bool = False) -> None:
        """Log metrics. With `once`, as for those that an adapter derives, no step is repeated."""
        if self.output.writes:
            self._recording.add_scalars(step, values, once)

    def signal(self, name: str, step: int, value: float) -> None:
        """Pass a number of any step on to the diagnosis, without making a chart of it."""
        if self.ranks.is_first:
            self._recording.curves.signal(name, step, value)

    def loss(self, step: int, value: Scalar) -> None:
        """The training loss of a step, as the adapter has seen it without the user's help.

        Call it after the step's sample. It is charted unless the user logs that step's loss too.
        """
        if self.output.writes:
            self._recording.add_loss(step, value)

    def rates(self, step: int, rates: Mapping[str, Scalar]) -> None:
        """The learning rates that a step used, by group, the leading one first. As for `loss`."""
        if rates and self.output.writes:
            self._recording.add_rates(step, rates)

    def gradient_norm(self, step: int, value: Scalar) -> None:
        """As for `loss`. It counts only while it agrees with the samples' norm before clipping."""
        if self.output.writes:
            self._recording.add_norm(step, value)

    def can_afford_norm(self, seconds: float) -> bool | None:
        """Whether to compute it in every step, at this cost. None while that is not known."""
        if not self._planner or self._recording.curves.is_norm_true is False:
            return False
        budget = self._planner.budget
        return budget.allows_every_step(seconds) if budget.step_seconds else None

    def check_loss(self, step: int, value: Scalar) -> None:
        """Look into this loss, or part of one, if it is not finite. It is not logged."""
        if self.ranks.is_first:
            self._recording.check_loss(step, value)

    def note_nan_origin(self, phase: str, layer: str) -> None:
        """Before a loss that is not finite: where that began, as in `Facts.non_finite_origin`."""
        self._recording.search.note_origin(phase, valid(layer))

    def end_step(self, step: int, deliver: bool = True) -> None:
        """Deliver new findings. If all ranks sampled the step, an exception stops them all.

        An adapter that is not on the user's thread leaves that to a later call of `deliver`.
        """
        if self._planner:
            was_sampled, self._has_new_sample = self._has_new_sample, False
            if was_sampled:
                self._recording.backlog.poll(wait=True)  # the device has just been waited for
            self._planner.end_step(max(step, self.step), was_sampled)
        if not deliver:
            self._shared_steps.clear()
            return
        self._recording.tracker.deliver()
        if self._shared_steps and min(self._shared_steps) <= step:
            self._shared_steps = {each for each in self._shared_steps if each > step}
            if self.options.on_finding:
                self.ranks.run_on_first(self.deliver)
        else:
            self.deliver()

    def deliver(self) -> None:
        """Call the user's `on_finding` with each new finding, on this rank alone."""
        self._recording.tracker.deliver()
        if self.options.on_finding:
            self._recording.findings.deliver(self.options.on_finding, self.flush)

    def warn_of_unmatched_patterns(self) -> None:
        for complaint in self.selection.complaints():
            self.notices.warn(complaint)

    # A trainer that spawns processes sends each a copy, which goes on with the same run.
    def __getstate__(self) -> tuple[Any, ...]:
        self._follow_copy()
        self.output.flush(waiting_too=False)
        if not self._is_training:
            self.output.expect_copy()
        return self._arguments, self.reached, self.output.run_folder, self.output.expects_training

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Session.__init__(self, *state[0])
        self.reached, self.output.run_folder, self.output.expects_training = state[1:]

    def _stretch_of(self, identity: RunIdentity, step: int) -> Stretch:
        hparams = {**flatten_hparams(identity.hparams or {}), **self.options.hparams}
        return Stretch(resuming.digest_of(identity.structure), hparams, step)

    def _begin_run(self, stretch: Stretch, may_hide_steps: bool) -> None:
        step, output = stretch.first_step, self.output
        is_resume, has_trained = step > self._origin, self.reached > self._origin
        choice = Choice(None) if has_trained or output.run_folder is None else None
        if choice and is_resume and self.ranks.is_first:
            with self.notices.guard(_FIND_RUN):
                choice = resuming.choose(output.stored_runs(), stretch, output.run_folder)
                if choice.run and not may_hide_steps and choice.run.end != step:
                    choice = Choice(None, f"which did not end at step {step:,}")
        if self.started or (output.is_open and not output.run_folder):
            self._forget_run()
        self._planner = Planner(self.options, step, self._origin, self.ranks, self.notices)
        self._recording.curves.on_jump = self._planner.burst
        self.reached = self._first_step = step
        output.start(step if is_resume else None, choice)
        if choice and choice.run:
            with self.notices.guard("read the run that is resumed"):
                self._recording.resume(choice.run.history, step)
        if self.options.hparams:
            self.writer.add_hparams(self.options.hparams)

    def _follow_copy(self) -> None:
        if self.output.follow_copy():
            self._forget_run()
            steps = [table.step for table in self._history().samples]
            self.reached = max(steps, default=self._origin)

    def _forget_run(self) -> None:
        self._recording = Recording(self.output, self.options, self.notices)
        self._tabulator.forget_targets()
        self._planner, self._shared_steps = None, set()

    def _history(self) -> History:
        stalls.check(self.output.folder)
        return StoredRun(self.output.folder).history

    def _store(self, sample: SampleBuilder) -> None:
        self.reached = max(self.reached, sample.step + (not sample.facts.final))
        if self.ranks.is_first and (sample.is_scheduled or self._recording.search.is_on):
            self.warn_of_unmatched_patterns()  # every layer has been met by now
            planner = None if sample.facts.final else self._planner
            sample.facts.follow_up = planner is not None and sample.step in planner.suspected
            table, measured = self._tabulator.table(sample)
            self._recording.add_table(
                table, measured, sample.is_scheduled, self._model, self._graph
            )
            self._has_new_sample = planner is not None
            if planner:
                planner.budget.values = int(table.rows["count"].sum())
                if self._recording.findings.wants_follow_up(sample.step):
                    planner.follow_up(sample.step)


def _errors() -> set[int]:
    """The ids of the exception that is being handled, and of the last one that nothing caught."""
    errors = sys.exc_info()[1], getattr(sys, "last_value", None)
    return {id(each) for each in errors if each is not None}
