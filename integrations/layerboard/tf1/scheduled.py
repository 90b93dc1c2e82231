"""With a `logdir`: the ops by which a train op writes its own run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any

import tensorflow.compat.v1 as tf

from layerboard.model.layers import ParameterId
from layerboard.session.options import Options
from layerboard.session.ranks import Ranks
from layerboard.session.sample import SampleBuilder
from layerboard.session.session import RunIdentity, Session
from layerboard.storage import files
from layerboard.tensors import Scalar
from layerboard.tf1 import internals, user_summaries
from layerboard.tf1.gate import call_python, our_scope
from layerboard.tf1.gradients import norm_of_clipping
from layerboard.tf1.monitor import FOLLOW, Monitor, state_of
from layerboard.tf1.sampler import Sampler, Tensors
from layerboard.tf1.step_gate import Answer, Question, StepGate, known
from layerboard.tf1.subgraph import ancestors
from layerboard.tf1.training_step import TrainingStep

_STEPS_UNASKED_AFTER_A_FAILURE = 1000
_WRITE_SUMMARIES = "write the graph's own summaries"
_NO_STEP, _NEVER = -1, 2**62


class ScheduledMonitor(Monitor):
    """Samples the steps that are due, and writes them and the graph's own summaries to a run."""

    def __init__(self, graph: tf.Graph, options: Options) -> None:
        logdir = _unused_folder(options.logdir or "", state_of(graph).logdirs)
        super().__init__(graph, Session(replace(options, logdir=logdir), "tf1", Ranks()))
        # Why no step has been captured so far. None if a warning has said so already.
        self.cause: str | None = None
        # Writes the final weights. None until the ops have been built.
        self._final: tf.Tensor | None = None
        # The highest step that was made, of those on which the graph has asked.
        self._answered_step = -1
        # The step at which the graph was last told to ask again.
        self._ask_at = 0
        # How many sessions have trained. The run follows the latest.
        self._sessions = 0
        # Samples that wait for their updates, by step.
        self._unfinished: dict[int, SampleBuilder] = {}
        self._is_requested = self._is_followed = self._lacks_final_weights = False
        self._user_logs_loss = False
        self._scalar_tags: set[str] = set()
        self._summaries_seen = 0
        # Fetched beside the train op: ops that write late summaries, and the user's scalars by tag.
        self._fetches: list[tuple[str | None, internals.Fetch]] = []
        # The latest step of each scalar that has been written.
        self._scalar_steps: dict[str, int] = {}

    # ---- While the graph is built ----

    def before(
        self, training: TrainingStep, classic: Sequence[tf.Tensor] = ()
    ) -> list[tf.Operation]:
        ops = super().before(training, classic)
        if self.run.enabled:
            self.cause = (
                "The train op has not been run." if ops else "The earlier warning says why."
            )
        return ops

    def _build(self, training: TrainingStep, classic: Sequence[tf.Tensor]) -> tf.Operation:
        self._sampler = sampler = Sampler(training, self.run)
        self._step_ops = ancestors(training.tensors(), control=True)
        followed = {"rate": training.learning_rate, "norm": norm_of_clipping(self._step_ops)}
        self._followed = {name: each for name, each in followed.items() if _is_scalar(each)}
        self._gate = gate = StepGate(training, self._answer)
        tensors = sampler.tensors(gate.asking.read, gate.asking.admit)
        (measured,) = call_python(self._measure, [gate.answered_step, tensors])
        written = self._write_summaries(self._new_summaries(), classic)
        before = gate.asking.join(measured.op, *written)
        if self._fetches:  # they must not see the update
            before = tf.group(before, *(each for _, each in self._fetches))
        final_weights = sampler.weights(lambda variable: variable.read_value(), "weights")
        (self._final,) = call_python(self._write_final_weights, [gate.now(), final_weights])
        self._follow(lambda ops: before in ops, self)
        return before

    def after(self, update: Sequence[tf.Operation]) -> list[tf.Operation]:
        if self._final is None:
            return []
        guard, gate = self.notices.guard("add the layers' updates to the graph"), self._gate
        with guard, our_scope(self._graph), tf.control_dependencies(update):
            weights = self._sampler.weights(gate.asking.read, "updates")
            (committed,) = call_python(self._commit, [gate.answered_step, weights])
            return [gate.asking.join(committed.op), *gate.count()]
        return []

    # ---- On the user's thread ----

    def before_run(self) -> Sequence[internals.Fetch]:
        if self._is_requested:
            self._is_requested = False
            with self.notices.guard("sample the next step", internals.DRIFT):
                internals.running_session().run(self._gate.ask_again)
        # The train op cannot wait for summaries made after it, so they are fetched beside it.
        with self.notices.guard(_WRITE_SUMMARIES):
            if not self._graph.finalized and (late := self._new_summaries()):
                written = self._write_summaries(late)
                self._fetches += [(None, each) for each in written]
        super().before_run()
        fetches = (each for _, each in self._fetches)
        return [self._gate.step, self._gate.loss, *self._followed.values(), *fetches]

    def after_run(self, results: Sequence[Any]) -> None:
        self._is_followed = self._lacks_final_weights = True
        if (step := known(int(results[0]))) is not None:
            self.run.step = step
            loss, rest = float(results[1]), iter(results[2:])
            followed = {name: float(next(rest)) for name in self._followed}
            # Another thread may have added to the fetches since.
            fetched = zip(self._fetches, rest, strict=False)
            self._add_scalars(step, loss, {tag: v for (tag, _), v in fetched if tag}, followed)
        if not self._sessions:
            self.cause = "Call layerboard before any session has run: this one has the old graph."
            self._warn_if_unused()
        super().after_run(results)

    def log(self, values: Mapping[str, Scalar], step: int | None) -> None:
        self._user_logs_loss |= "loss" in values
        if step is not None or self._knows_each_step():
            with self._lock:
                super().log(values, step)

    def request_sample(self) -> None:
        if self._knows_each_step():
            self._is_requested = True
            super().request_sample()

    def _add_scalars(
        self, step: int, loss: float, scalars: dict[str, Any], followed: dict[str, float]
    ) -> None:
        """Write the user's, and pass the loss on to the diagnosis unless `_answer` has had it."""
        with self._lock:
            if not self.run.started:
                return
            if scalars:
                self._write_once(step, user_summaries.Copies(scalars, {}, []))
            if "rate" in followed:
                self.run.rates(step, {"optimizer": followed["rate"]})
            if "norm" in followed:
                self.run.gradient_norm(step, followed["norm"])
            if step > self._answered_step >= 0 and not (self._user_logs_loss or "loss" in scalars):
                self.run.signal("loss", step, loss)
            # A jump may have brought the next sample forward.
            self._is_requested |= self.run.next_due(step + 1) == step + 1 < self._ask_at

    def _knows_each_step(self) -> bool:
        if self._sessions and not self._is_followed:
            self.notices.warn(
                "sample(), and log() without step=, have no effect, because layerboard sees no "
                "Session.run of the train op, as when it is run through a callable.",
                key=FOLLOW,
            )
        return self._is_followed or not self._sessions

    def finish(self, session: tf.Session | None, interrupted: bool) -> None:
        default = tf.get_default_session()
        session = session or (default if default and default.graph is self._graph else None)
        if session and self._final is not None:
            self._will_deliver, self._lacks_final_weights = True, False
            remedy = "Call finish before the session closes."
            with self.notices.guard("write the final weights", remedy):
                session.run(self._final)
        elif self._lacks_final_weights and not interrupted and self.run.wants("weights"):
            self.notices.warn(
                "the final weights were not written, because close() found no default session "
                "for the graph. Call it inside `with tf.Session()`, or call finish(session)."
            )
        self._commit_unfinished()
        if not interrupted:
            self._warn_if_unused()
        self.run.finish(self.cause or "", interrupted or self.cause is None)
        self._deliver()

    def _at_exit(self) -> None:
        self._commit_unfinished()
        self.run.flush()
        self._warn_if_unused()

    def _warn_if_unused(self) -> None:
        if self.cause and not self.run.started:
            self.notices.warn(f"no training step was captured in {self.run.logdir}. {self.cause}")

    # ---- Called from the graph ----

    def _answer(self, question: Question) -> Answer:
        run, step = self.run, self._step_from(question.step, question.global_step)
        session = question.session or self._sessions + 1
        with self._guard("start a sampled step"):
            if self._is_superseded(session):
                return Answer(_NO_STEP, False, _NEVER, False, session)
            self._sessions = session
            if question.session is None or question.went_back:
                self._start(step)
            elif run.next_due(self._answered_step + 1) < step:
                run.request_sample(step)  # another op has counted the step that was due
            run.step = step
            if question.is_retried:
                self.cause = "The loss scale has overflowed on every step that was due."
                return Answer(_NO_STEP, False, step, True, session)
            self.cause = "No step was due: lower `every`."
            run.is_due(step)  # which gives its step to a sample that the user has asked for
            # A step comes again after one that failed, and when threads share the train op.
            is_scheduled = run.is_scheduled(step) and step > self._answered_step
            self._answered_step = max(self._answered_step, step)
            is_finite = math.isfinite(question.loss)
            if self._user_logs_loss or (is_scheduled and "loss" in self._scalar_tags):
                run.check_loss(step, question.loss)
            elif is_scheduled or not is_finite:
                run.log(step, {"loss": question.loss}, once=True)
            else:
                run.signal("loss", step, question.loss)
            for summary in self._new_summaries():
                self._skip(summary.op.name, "was made after the train op")
            ask_at = step + 1 if run.options.trace_nan else run.next_due(step + 1)
            self._ask_at = ask_at
            return Answer(step, is_scheduled, ask_at, is_finite, session)
        return Answer(step, False, step + _STEPS_UNASKED_AFTER_A_FAILURE, False, session)

    def _is_superseded(self, session: int | None) -> bool:
        """Whether a newer session has trained. One run must not mix two sessions' weights."""
        if session is None or session >= self._sessions:
            return False
        self.notices.warn(
            "a session is no longer logged, because a newer one has run the same train op. To log "
            "sessions that take turns, build a graph for each."
        )
        return True

    def _step_from(self, counted: int | None, global_step: int) -> int:
        if counted is not None:
            return counted
        return self.run.reached if self.run.started else global_step

    def _start(self, step: int) -> None:
        """Start a run or resume one, as the variables were initialized or restored."""
        self._commit_unfinished()
        if step < self.run.reached or step > self._answered_step:
            self._answered_step = step - 1
            self._scalar_steps.clear()
        self.run.start(step, identity=RunIdentity(structure=self._sampler.shapes))

    def _measure(self, answered_step: tf.Tensor, tensors: Tensors) -> None:
        step = int(answered_step)
        with self._guard("measure a sampled step"):
            self._commit_unfinished()
            if step == _NO_STEP or not self.run.is_due(step):
                return
            sample = self._sampler.begin(step, tensors, with_updates=True)
            self._unfinished[step] = sample
            if self._sampler.training.halts_on_nan and not math.isfinite(sample.facts.loss or 0):
                self._commit_unfinished()
                self.run.flush()

    def _commit(self, answered_step: tf.Tensor, weights: dict[ParameterId, tf.Tensor]) -> None:
        with self._guard("measure the updates"):
            if unfinished := self._unfinished.get(int(answered_step)):
                unfinished.after_update(weights.items())
        with self._guard("record a sampled step"):
            self._commit_unfinished()
            if self.run.started and self.run.next_due(self._answered_step + 1) < self._ask_at:
                self._is_requested = True  # the sample has brought the next one forward
        self._end_sample()

    def _commit_unfinished(self) -> None:
        """A step that failed half way is kept too, without its updates."""
        while self._unfinished:
            self._unfinished.popitem()[1].commit()

    def _write_final_weights(
        self, now: Sequence[tf.Tensor], weights: dict[ParameterId, tf.Tensor]
    ) -> None:
        counted, global_step, session = map(int, now)
        with self._guard("write the final weights"):
            self._commit_unfinished()
            if self._is_superseded(known(session)):
                return
            step = self._step_from(known(counted), global_step)
            if not self.run.started:
                self._start(step)
            self._sampler.final(step, weights).commit()

    # ---- The graph's own summaries ----

    def _new_summaries(self) -> list[tf.Tensor]:
        """The user's summaries that were made since the last call."""
        summaries = self._graph.get_collection_ref(tf.GraphKeys.SUMMARIES)
        new, self._summaries_seen = summaries[self._summaries_seen :], len(summaries)
        if not new:
            return []
        claimed = self._state.claimed_summaries
        return [each for each in user_summaries.expanded(new) if each.name not in claimed]

    def _write_summaries(
        self, summaries: Sequence[tf.Tensor], classic: Sequence[tf.Tensor] = ()
    ) -> list[tf.Operation]:
        """The ops that write them on a sampled step. On the others, the scalars are fetched."""
        gate, taken = self._gate.scheduled, self._sampler.tags()
        with self.notices.guard(_WRITE_SUMMARIES), our_scope(self._graph):
            own = list(filter(user_summaries.is_one_scalar, summaries))
            rest = [*classic, *filterfalse(user_summaries.is_one_scalar, summaries)]
            copies = user_summaries.Copier(gate, self._step_ops, taken).copy(rest, self._skip)
            taken = taken | copies.scalars.keys() | self._scalar_tags
            ungated = user_summaries.Copier(None, self._step_ops, taken).copy(own, self._skip)
            for tag, value in ungated.scalars.items():
                number = tf.cast(value, tf.float64) * 1  # a copy, as a variable's value may change
                self._fetches.append((tag, number))
                copies.scalars[tag] = gate.admit(number)
            self._scalar_tags |= copies.scalars.keys()
            if any(copies):
                with tf.device("/cpu:0"):  # serialized summaries are strings
                    (written,) = call_python(self._write, [self._gate.answered_step, copies])
                return [gate.join(written.op)]
        return []

    def _write(self, answered_step: tf.Tensor, copies: user_summaries.Copies) -> None:
        with self._guard(_WRITE_SUMMARIES):
            self._write_once(int(answered_step), copies)

    def _write_once(self, step: int, copies: user_summaries.Copies) -> None:
        """A sampled step's scalars come twice: from the graph, and as fetches."""
        steps = self._scalar_steps
        new = {tag: each for tag, each in copies.scalars.items() if step > steps.get(tag, -1)}
        steps.update(dict.fromkeys(new, step))
        user_summaries.write(self.run, step, copies._replace(scalars=new))

    def _skip(self, name: str, reason: str) -> None:
        self.notices.warn(
            f"the train op does not write the summary {name}, because it {reason}. Fetch it "
            "yourself, and write it with a FileWriter to another folder."
        )


def _is_scalar(tensor: tf.Tensor | None) -> bool:
    return tensor is not None and tensor.shape.rank == 0


def _unused_folder(wanted: str, taken: set[str]) -> str:
    """Two train ops in one folder would each resume the other's run."""
    logdir, number = wanted, 1
    while logdir in taken:
        number += 1
        logdir = files.join(wanted, f"train_op_{number}")
    taken.add(logdir)
    return logdir
