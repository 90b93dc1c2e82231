"""Answering the hooks for one model, for as long as it is watched."""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf
from layerboard.backends.tensorflow import internals
from layerboard.keras_common import taps
from layerboard.keras_common.internals import strategy_of
from layerboard.keras_common.optimizers import unwrapped
from layerboard.keras_common.rates import rate_tensor_of
from layerboard.keras_common.tensorflow_base import TensorFlowBase
from layerboard.keras_common.watched import WatchedModel
from layerboard.session.session import Session
from layerboard.tensorflow import hooks
from layerboard.tensorflow.bunches import Bunches
from layerboard.tensorflow.loop import Loop, Site, Update
from layerboard.tensorflow.passes import Passes, Tensors, Traced

_ATTRIBUTE = "_layerboard_follower"
_WRAP = "Write train_step = watcher.wrap(train_step), or wrap model.train_on_batch."
_XLA = f"a step with jit_compile=True cannot be seen into, so no sample is taken. {_WRAP}"
_UNSEEN = (
    "the optimizer makes updates that cannot be seen, as in a tf.function that was traced before "
    f"`watch`, so no sample is taken. Call `watch` before the first step. Or else: {_WRAP}"
)


class Recorded(NamedTuple):
    """An update in the trace of a wrapped step."""

    site: Site
    loss: Any
    seen: tuple[Tensors, Traced] | None
    graph: Any


class Follower:
    def __init__(self, model: Any, optimizers: Sequence[Any], session: Session) -> None:
        self.session, self.guard = session, session.notices.guard("follow a training step")
        self._watched = watched = WatchedModel(model, session, optimizers)
        strategy = strategy_of(unwrapped(optimizers[0])) or tf.distribute.get_strategy()
        self.engine = TensorFlowBase(watched, strategy)
        self._loop, self._passes = Loop(watched, self.engine, session), Passes(watched, self.engine)
        self.bunches = Bunches(self._loop, session, self._deliver_soon)
        self._indexes = {id(each): at for at, each in enumerate(optimizers)}
        self._has_replicas = strategy.num_replicas_in_sync > 1
        self._recorded: list[Recorded] | None = None
        self._records_tensors = self._is_blind = False
        # The optimizer's latest count, and what it was before it first moved.
        self._counted = self._loop.counter()
        self._moved_from: int | None = None
        self._thread = threading.current_thread()
        self._hooks, self._waiting = contextlib.ExitStack(), contextlib.ExitStack()
        self._hooks.enter_context(hooks.listening(weakref.ref(self), [*map(type, optimizers)]))
        self._hooks.push(self._waiting)
        self._waiting.enter_context(hooks.before_functions())
        # This keeps it alive when the caller drops the watcher. Keras tracks what is assigned.
        vars(optimizers[0])[_ATTRIBUTE] = self
        self._hooks.callback(vars(optimizers[0]).pop, _ATTRIBUTE, None)
        if not self.engine.ranks.is_alone and session.wants("gradients"):
            session.notices.warn(
                "with several workers, the gradients that are logged are the first worker's share "
                "of the sum. The weights and updates are whole."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        # The optimizer holds it, and a copy of that must log nothing.
        return type(None), ()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            # The collector may run on the very thread that a flush would wait for.
            if threading.current_thread() is self._thread and self.session.started:
                self.close()
            self._hooks.close()

    @property
    def is_closed(self) -> bool:
        return self.bunches.is_closed

    def close(self, interrupted: bool = False) -> None:
        if self.is_closed:
            self.session.flush()
            return
        self.bunches.is_closed = True
        self._hooks.close()
        with self.engine.untraced():
            with self.guard:
                self.bunches.hand_over()
                self._look_at_counter(is_last=True)
            # If no step could be seen, the user has already been told why.
            self._loop.end(interrupted or self._is_blind)

    def catch_up(self) -> None:
        """Count the updates that have only been noted. Call it on the user's thread."""
        if not (self.is_closed or self.bunches.is_called_by_graph) and tf.executing_eagerly():
            with self.guard:
                self.bunches.hand_over()
                self._look_at_counter(is_last=False)
            self.session.deliver()

    def request_sample(self) -> None:
        self.catch_up()
        self.session.request_sample(self._loop.next_step if self.session.started else None)
        self.bunches.plan()

    def record(self, into: list[Recorded] | None, with_tensors: bool = False) -> None:
        """While a wrapped step runs, its updates are only listed. None ends that."""
        self._recorded, self._records_tensors = into, with_tensors

    # ---- Hooks ----

    def between_calls(self) -> None:
        if threading.current_thread() is not self._thread:
            return
        is_free = self._recorded is None and not self.bunches.is_called_by_graph
        if self._loop.has_seen_an_update or (is_free and self._is_blind):
            self._waiting.close()
            self.session.deliver()
        elif is_free:
            self.catch_up()

    def follows(self, optimizer: Any) -> bool:
        return id(optimizer) in self._indexes

    def enter_tape(self, tape: Any) -> None:
        with self.guard:
            self._passes.enter_tape(tape, self._wants_pass)

    def leave_tape(self) -> None:
        with self.guard:
            self._passes.leave_tape()

    def around_gradient(self, function: Any, tape: Any, target: Any, sources: Any) -> Any:
        with self.guard:
            made = self._passes.note_gradient(tape, target, sources)
            if made and self._watched.wants_output_gradients:
                return partial(made.probe.gradient, function)  # type: ignore[attr-defined]
        return function

    def note_scaled(self, loss: Any, scaled: Any) -> None:
        self._passes.note_scaled(loss, scaled)

    def updating(
        self, optimizer: Any, given: Callable[[], taps.Update]
    ) -> AbstractContextManager[object]:
        with self.guard:
            arguments = given()
            if (variables := arguments.variables) is None:
                variables = self._watched.internals.variables_of(unwrapped(optimizer))
            site = self._site({self._indexes[id(optimizer)]: len(variables)})
            loss, seen = self._passes.take_loss(variables), None
            if self._wants_pass():
                seen = self._passes.take(optimizer, arguments)
            else:
                self._passes.drop()
            if self._recorded is not None:
                self._recorded.append(Recorded(site, loss, seen, tf.compat.v1.get_default_graph()))
            elif tf.executing_eagerly():
                update = Update(site, None if loss is None else float(loss))
                if not self.bunches.note(update):
                    self.bunches.before(update, seen and [seen])
                    return self._in_python(update)
            elif seen:
                rate = rate_tensor_of(unwrapped(optimizer), self._watched)
                update = Update(
                    site, loss, math.nan if rate is None else tf.convert_to_tensor(rate)
                )
                return self.bunches.in_graph(update, arguments.gradients, *seen)
            elif internals.is_traced_for_xla():
                self._tell_of_blindness(_XLA)
        return contextlib.nullcontext()

    # ---- Updates ----

    def _site(self, optimizers: dict[int, int]) -> Site:
        if not self._has_replicas or not (context := tf.distribute.get_replica_context()):
            return Site(optimizers)
        replicas = len(context.strategy.extended.worker_devices)
        replica = int(tf.get_static_value(context.replica_id_in_sync_group) or 0) % replicas
        return Site(optimizers, replica == 0, replica == replicas - 1)

    def _wants_pass(self) -> bool:
        if self._recorded is not None:
            return self._records_tensors
        if tf.executing_eagerly():
            return self.bunches.may_be_due()
        return not (internals.is_traced_for_xla() or internals.is_traced_for_saving())

    @contextlib.contextmanager
    def _in_python(self, update: Update) -> Iterator[None]:
        yield
        with self.guard:
            self.bunches.after(update)
        self.session.deliver()

    def _deliver_soon(self) -> None:
        if self.session.options.on_finding or self.session.options.on_metrics:
            self._waiting.close()
            self._waiting.enter_context(hooks.before_functions())

    def _look_at_counter(self, is_last: bool) -> None:
        """For updates that cannot be seen."""
        if self._loop.has_seen_an_update:
            return
        before, now = self._counted, self._loop.counter()
        self._counted = now
        if now == before and not (is_last and self._moved_from is not None):
            return
        if self._is_blind or self._moved_from is not None or is_last:
            self._tell_of_blindness(_UNSEEN)
            self._loop.start(self._moved_from if now == before else before)
            self._loop.skip(now - self._loop.step)
        else:  # the first time, a checkpoint may have been restored
            self._moved_from, self.session.step = before, max(now - 1, 0)

    def _tell_of_blindness(self, message: str) -> None:
        self._is_blind = True
        self.session.notices.warn(message, key="no sample")
