"""Following one compiled model through its executions, and sampling the steps that are due."""

import contextlib
import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from layerboard.keras.error_hooks import error_hooks
from layerboard.keras.interception import Function, Interception, train_function_of
from layerboard.keras.losses import Losses
from layerboard.keras.norms import StepNorms
from layerboard.keras.replays import Replays
from layerboard.keras.speed import Speed
from layerboard.keras.stock import StockOptions
from layerboard.keras.user_summaries import UserSummaries
from layerboard.keras_common.capture import Capture, Captured
from layerboard.keras_common.engine import Arguments, Engine
from layerboard.keras_common.internals import frame_of_fit
from layerboard.keras_common.rates import Rates
from layerboard.keras_common.sampler import Sampler
from layerboard.keras_common.step_counter import StepCounter
from layerboard.keras_common.watched import WatchedModel
from layerboard.notices import Notices
from layerboard.session.sample import SampleBuilder
from layerboard.session.session import RunIdentity, Session
from layerboard.session.unfreezing import Unfreezing

_ENGINES = {"jax": "JaxEngine", "tensorflow": "TensorFlowEngine", "torch": "TorchEngine"}


@dataclass
class _Execution:
    """One call of `train_function`, and what has been gathered about it."""

    arguments: Arguments
    first_step: int
    first_batch: int
    # The most batches that it trains on.
    size: int = 1
    due: Sequence[int] = ()
    # Taken from the data only where they are needed.
    batches: Sequence[Any] | None = None
    capture: Capture | None = None
    captured: Captured | None = None
    replayed: Sequence[SampleBuilder] = ()
    done: bool = False


class Fit:
    """Serves one `Board` until the model is compiled again, so a second `fit` traces nothing."""

    def __init__(
        self, model: Any, session: Session, stock: StockOptions, summaries: UserSummaries
    ) -> None:
        self._session, self._notices, self._stock = session, session.notices, stock
        self._watched = watched = WatchedModel(model, session)
        module = importlib.import_module(f"layerboard.keras.{watched.backend}_engine")
        self._engine: Engine = getattr(module, _ENGINES[watched.backend])(watched)
        self._counter = StepCounter(watched, self._engine)
        self._losses = Losses(watched, self._engine, session, stock.update_freq)
        self._speed = Speed(session) if stock.write_steps_per_second else None
        self._summaries = summaries
        self._rates = Rates(watched, self._engine)
        self._norms = StepNorms(watched, self._engine, session)
        self._sampler = Sampler(watched, self._engine, session)
        self._replays = Replays(self._engine, self._counter, self._sampler, session)
        self._step_guard = self._notices.guard("follow a training step")
        self._loss_guard = self._notices.guard("log the loss")
        self._is_built = self._has_started = self._has_run = False
        self._rate_guard = self._notices.guard("follow the learning rate")
        self._unfreezing = Unfreezing(attrgetter("trainable"))
        self._train_function = train_function_of(model)
        self._on_end: Callable[[], None] | None = None
        self._patches = contextlib.ExitStack()
        self.interception = Interception(model, self._run)
        # If not, Keras lacks a private name or the loop is the user's own, and they have been told.
        self.follows_steps = (
            (self._train_function is not None or frame_of_fit() is not None)
            and watched.internals.has_train_function(model)
            and self._counter.can_count()
            and self._engine.can_take()
        )

    @property
    def step(self) -> int:
        return self._counter.step

    @property
    def is_current(self) -> bool:
        """Whether the model still trains with the function that this was made for."""
        return train_function_of(self._watched.model) is self._train_function

    def start(
        self, not_before: int, epoch: int, batches: int | None, on_end: Callable[[], None]
    ) -> None:
        """Begin in `epoch`, which has this many `batches`, and call `on_end` when all is logged.

        `not_before` is the step that the Board's last `fit` reached, if that was of this model.
        """
        self._engine.sync_variables()
        self._watched.inventory.scan()
        self._counter.set(not_before)
        model = self._watched.model
        identity = RunIdentity(model, self._watched.inventory.structure() if model.built else ())
        per_epoch = (batches or 0) / self._counter.micro_batches
        if epoch and not not_before and (not self.step or self.step < (epoch - 0.5) * per_epoch):
            identity = identity._replace(may_hide_steps=False)
            self._counter.set(self._step_of_epoch(epoch, per_epoch, identity))
        self._session.start(self.step, self._engine.ranks, identity)
        if not self._has_started:  # the model has been compiled anew
            self._has_started = True
            self._session.training_changed(self.step)
        with self._notices.guard("prepare for a `fit` that ends in an exception"):
            self._patches.enter_context(error_hooks(self._watched, self._end_early, self._end_late))
        self._on_end, self._has_run = on_end, False

    def end_epoch(self, epoch: int, logs: Mapping[str, Any]) -> None:
        with self._loss_guard:
            self._catch_up()
        values = numbers_in(logs, "epoch", self._notices)
        self._session.log(max(self.step - 1, 0), values)
        if charts := {
            name: ["Multiline", [f"epoch/(val_)?{re.escape(name)}$"]]
            for name in logs
            if f"epoch/val_{name}" in values
        }:
            self._session.writer.add_custom_scalars({"Training and validation": charts})
        self._summaries.copy()
        if self._speed:
            self._speed.end_epoch()
        with self._notices.guard("log the weights as images or embeddings"):
            if self._stock.write_images or self._stock.embeddings_freq:
                self._engine.sync_variables()
            self._stock.end_epoch(epoch, self.step, self._watched, self._session)

    def end(self) -> None:
        """Log the final weights."""
        self._unpatch()
        self._engine.sync_variables()
        self._catch_up()
        self._watched.inventory.scan()
        self._sampler.commit(self._sampler.weights_at(self.step, final=True))

    def detach(self) -> None:
        """Leave Keras as it was, and hold nothing of this `fit`."""
        self._unpatch()
        self._sampler.drop()
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end()

    def _step_of_epoch(self, epoch: int, per_epoch: float, identity: RunIdentity) -> int:
        """For an optimizer that has not counted the earlier epochs, as after a recompile."""
        # Only rank 0 can see the stored run, and all must agree.
        end = self._session.end_of_stored_run(identity) if self._engine.ranks.is_alone else None
        # `initial_epoch` is often the last epoch that was trained, and not the one after it.
        if end and (not per_epoch or end <= (epoch + 1) * per_epoch):
            return end
        return int(epoch * per_epoch)

    def _unpatch(self) -> None:
        self.interception.remove()
        self._patches.close()

    def _catch_up(self) -> None:
        if not (self.follows_steps and self._has_run):
            self._counter.set(self.step)

    def _run(self, function: Function, arguments: Arguments) -> Any:
        execution, self._has_run = None, True
        try:
            for each in self._engine.split(arguments):
                execution = _Execution(each, self._counter.step, self._counter.batches)
                result = self._execute(function, execution)
            return result
        except self._engine.end_of_data:
            raise
        except BaseException as error:
            if execution and execution.done:
                self._store_state()
            uncounted = execution is not None and execution.first_batch == self._counter.batches
            may_have_run = self._engine.eager or not isinstance(error, self._engine.graph_errors)
            self._end_early(recount=uncounted and may_have_run)
            raise
        finally:
            self._engine.release()
            self._summaries.step = None

    def _execute(self, function: Function, execution: _Execution) -> Any:
        needs_batches = False
        with self._step_guard:
            self._summaries.copy()
            self._summaries.step = execution.first_step
            if self._speed:
                self._speed.before_execution(execution.first_step)
            needs_batches = self._plan(execution)
        if needs_batches:  # what the data raises is not ours to catch
            execution.batches, execution.arguments = self._engine.take(execution.arguments)
            execution.size = len(execution.batches)
        with self._step_guard:
            if execution.due and execution.size:
                self._before_sampled_step(execution)
        with self._step_guard:
            self._counter.mark(batches_known=execution.size <= 1 or self._engine.takes_cheaply)
        with self._loss_guard:
            self._losses.before_execution()
        with self._rate_guard:
            if self._engine.ranks.is_first:
                self._rates.read(execution.first_batch, bool(execution.due))

        try:
            with contextlib.ExitStack() as stack:
                if execution.capture:
                    with self._step_guard:
                        stack.enter_context(execution.capture.tapping())
                if execution.size == 1 and self._norms.are_wanted(bool(execution.due)):
                    with self._step_guard:
                        stack.enter_context(self._norms.following(bool(execution.due)))
                result = function(*execution.arguments)
        except BaseException:
            self._note_failure(execution)
            raise
        execution.done = True
        with self._step_guard:
            self._conclude(execution, self._engine.leave(result))
        self._replays.report(step_failed=False)
        # Even if the sample has failed here, as the other processes will be waiting.
        if execution.due:
            if self._session.options.on_finding:
                self._store_state()  # it may save the model, or end the fit
            self._session.end_step(execution.due[-1])
        return result

    def _plan(self, execution: _Execution) -> bool:
        """Find the steps that are due, and say whether the batches are needed."""
        engine = self._engine
        engine.enter(execution.arguments)
        execution.size = engine.steps_per_execution()
        if engine.eager and self._unfreezing.has_happened(self._variables):
            self._session.training_changed(execution.first_step)
        upcoming, is_due = self._counter.upcoming(execution.size), self._session.is_due
        execution.due = [step for step in upcoming if is_due(step) or step == self._sampler.step]
        if execution.due and (execution.size > 1 or not engine.eager):
            self._replays.agree(engine.ranks)
        if execution.due and not engine.may_communicate():
            return False
        if execution.size > 1:
            return bool(execution.due) or engine.takes_cheaply
        if not execution.due:
            return False
        if (wants_data := self._watched.wants("data")) or engine.eager:
            return wants_data
        return not self._is_built or (self._replays.enabled and self._needs_capture())

    def _variables(self) -> Iterator[Any]:
        return (each.variable for each in self._watched.inventory.weights.values())

    def _needs_capture(self) -> bool:
        """One step is captured in any case, for the layers' order, shapes and graph."""
        watched = self._watched
        return watched.flow is None or watched.wants_passes

    def _before_sampled_step(self, execution: _Execution) -> None:
        batches = execution.batches
        if batches and not self._is_built:
            self._is_built = True
            self._replays.build(batches[0], execution.arguments)
        if batches and execution.size > 1:
            with self._session.timed():
                execution.replayed = self._replays.sample_execution(batches, execution.due)
            return
        if self._needs_capture():
            if self._engine.eager:
                execution.capture = self._live_capture()
            elif batches and self._replays.enabled:
                execution.captured = self._replays.sample_batch(batches[0])
        self._sampler.begin(execution.first_step)
        if not execution.capture:
            captured = execution.captured
            self._sampler.add_batch(
                batches[0] if batches else (), captured.seen if captured else None
            )
            # The real step needs the memory.
            execution.captured = captured and captured._replace(seen=None)

    def _live_capture(self) -> Capture:
        watched, engine = self._watched, self._engine
        watched.inventory.scan()  # an eager step follows layers that are frozen during a `fit`

        def read_new_weights() -> None:
            if watched.flow is None:  # this very step may have built the model
                watched.inventory.scan()
                self._sampler.read_weights()

        return Capture(watched, engine.graph(), engine.measure, True, read_new_weights)

    def _conclude(self, execution: _Execution, logs: Mapping[str, Any]) -> None:
        counter, sampler = self._counter, self._sampler
        counter.advance(execution.size)
        if has_updated := counter.step > execution.first_step:
            self._session.step = counter.step - 1
        # Replayed steps come before the execution's loss, which is their mean.
        for sample in execution.replayed:
            sampler.commit(sample)
        with self._loss_guard:
            self._losses.after_execution(logs)
            if has_updated:
                self._losses.log(counter.step - 1)
        if capture := execution.capture:
            self._watched.flow = self._watched.flow or capture.flow()
            batches = execution.batches
            sampler.add_batch(batches[0] if batches else (), capture.captured.seen)
            execution.captured = sampler.measured(capture.captured, replayed=False)
        if execution.captured and counter.batches > execution.first_batch:
            sampler.add(execution.captured)
        if has_updated and execution.size == 1 and (ended := sampler.end()):
            sampler.commit(ended)
        if has_updated:
            self._norms.log(counter.step - 1)
        self._summaries.copy()
        if self._speed:
            self._speed.after_execution(counter.step, bool(execution.due))
        with self._rate_guard:
            for step in range(execution.first_step, counter.step):
                last_batch = (step + 1) * counter.micro_batches - 1
                self._session.rates(step, self._rates.used_by(last_batch))

    def _note_failure(self, execution: _Execution) -> None:
        """The data has run out, or the step has raised."""
        self._replays.report(step_failed=True)
        with self._step_guard:
            if self._counter.batches % self._counter.micro_batches == 0:
                self._sampler.drop()
            if execution.size > 1 and not self._engine.takes_cheaply:
                # Some of its batches may have been trained on.
                self._counter.advance(execution.size)

    def _end_early(self, recount: bool = False) -> None:
        """After an exception, write the final weights now: a notebook's process does not exit."""
        self._unpatch()
        # The state may be gone. It is tried again at exit, where a failure is reported.
        with contextlib.suppress(Exception):
            if self._engine.ranks.is_alone:  # the others may not be there to join in
                if recount:
                    self._counter.recount(self._engine.steps_per_execution())
                self.end()
                self.detach()
        with contextlib.suppress(Exception):  # the user's exception comes first
            self._session.finish(interrupted=True)

    def _end_late(self) -> None:
        """The frame of a failed `fit` has been freed, perhaps in the middle of other work."""
        if self.interception.is_same_fit:
            with self._engine.untraced():
                self._end_early()
        else:  # the weights are no longer those that this `fit` left
            self.detach()

    def _store_state(self) -> None:
        with self._notices.guard("give the model its state back"):
            self._engine.store_state()


def numbers_in(logs: Mapping[str, Any], group: str, notices: Notices) -> dict[str, float]:
    """By tag. A metric with a value per class is averaged, as in Keras's progress bar."""
    numbers = {}
    for name, value in logs.items():
        try:
            if value is not None:
                plain = value.tolist() if hasattr(value, "tolist") else value
                numbers[f"{group}/{name}"] = float(np.mean(plain))
        except Exception:  # a callback may add anything
            notices.warn(f"the {group}'s {name!r} is not logged, as it is not a number.")
    return numbers
