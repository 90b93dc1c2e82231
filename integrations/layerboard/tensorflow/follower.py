"""Answering the hooks for one model, for as long as it is watched."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from layerboard.backends.tensorflow import internals
from layerboard.backends.tensorflow.scalars import number_in
from layerboard.keras_common import taps
from layerboard.keras_common.internals import strategy_of
from layerboard.keras_common.norms import first_of
from layerboard.keras_common.optimizers import unwrapped
from layerboard.keras_common.tape import hooks
from layerboard.keras_common.tape.bunches import Bunches
from layerboard.keras_common.tape.graphs import Graphs
from layerboard.keras_common.tape.loop import Call, Loop, Site, Update
from layerboard.keras_common.tape.losses import Losses
from layerboard.keras_common.tape.passes import Passes
from layerboard.keras_common.tape.replay import Recorder
from layerboard.keras_common.tape.unseen import UnseenUpdates
from layerboard.keras_common.tensorflow_base import TensorFlowBase
from layerboard.keras_common.watched import WatchedModel
from layerboard.session.session import Session

_ATTRIBUTE = "_layerboard_follower"
Run = Callable[[], Any]
Given = Callable[[], taps.Update]


class Follower:
    def __init__(self, model: Any, optimizers: Sequence[Any], session: Session) -> None:
        self.session, self.guard = session, session.notices.guard("follow a training step")
        self._watched = watched = WatchedModel(model, session, optimizers)
        strategy = strategy_of(unwrapped(optimizers[0])) or tf.distribute.get_strategy()
        self.engine = engine = TensorFlowBase(watched, strategy)
        self.loop = loop = Loop(watched, engine, session)
        self.bunches, self.recorder = Bunches(loop, session), Recorder()
        self._passes, self._losses = Passes(watched, engine), Losses(len(optimizers) > 1)
        self._unseen = UnseenUpdates(loop, session)
        self.graphs: Graphs | None = None
        self.indexes = {id(each): at for at, each in enumerate(optimizers)}
        # The one that trains, as far as is known.
        self._thread, self.is_closed = threading.current_thread(), False
        self._hooks, self._waiting = contextlib.ExitStack(), contextlib.ExitStack()
        self._hooks.enter_context(hooks.listening(weakref.ref(self), [*map(type, optimizers)]))
        self._hooks.enter_context(loop.norms.hearing())
        self._hooks.push(self._waiting)
        self._waiting.enter_context(hooks.before_functions())
        # This keeps it alive when the caller drops the watcher. Keras tracks what is assigned.
        vars(optimizers[0])[_ATTRIBUTE] = self
        self._hooks.callback(vars(optimizers[0]).pop, _ATTRIBUTE, None)
        if not engine.ranks.is_alone and engine.ranks.is_first:
            session.notices.warn(
                "with several workers, the loss and the gradients that are logged are the first "
                "worker's share of the sum. The weights and updates are whole."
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

    def close(self, interrupted: bool = False) -> None:
        if self.is_closed:
            self.session.flush()
            return
        self.is_closed = True
        if self.graphs:
            self.graphs.is_closed = True
        self._hooks.close()
        with self.engine.untraced():
            with self.guard:
                self.bunches.hand_over()
                self._unseen.count(is_last=True)
            # If no step could be seen, the user has already been told why.
            self.loop.end(interrupted or self._unseen.are_known)

    def catch_up(self) -> bool:
        """Count the updates that have only been noted. Returns False if now is not the time."""
        if self.is_closed or self._is_called_by_graph() or not tf.executing_eagerly():
            return False
        if threading.current_thread() is not self._thread and self._thread.is_alive():
            return False  # a step may be running
        with self.guard:
            self.bunches.hand_over()
            self._unseen.count()
        self.session.deliver()
        return True

    @contextlib.contextmanager
    def replanning(self) -> Iterator[None]:
        """Around what may call for a sample."""
        is_caught_up = self.catch_up()
        yield
        if is_caught_up and not self.is_closed:
            self.bunches.plan()

    # ---- Hooks ----

    def between_calls(self) -> None:
        if threading.current_thread() is not self._thread:
            return
        is_free = self.recorder.calls is None and not self._is_called_by_graph()
        if self.loop.has_seen_an_update or (is_free and self._unseen.are_known):
            self._waiting.close()
            self.session.deliver()
        elif is_free:
            self.catch_up()

    def enter_tape(self, tape: Any) -> bool:
        if self.bunches.quiet <= 0 or not tf.executing_eagerly():
            with self.guard:
                return self._passes.enter_tape(tape, self._wants_pass)
        return False

    def leave_tape(self) -> None:
        with self.guard:
            self._passes.leave_tape()

    def around_gradient(self, function: Any, tape: Any, target: Any, sources: Any) -> Any:
        with self.guard:
            if backward := self._losses.note_gradient(target, sources):
                made = backward.capture = self._passes.use(tape)
                if made and self._watched.wants_output_gradients:
                    function = partial(made.probe.gradient, function)  # type: ignore[attr-defined]
                return partial(backward.run, function)
        return function

    def note_scaled(self, loss: Any, scaled: Any) -> None:
        self._losses.note_scaled(loss, scaled)

    def around_update(self, run: Run, optimizer: Any, given: Given) -> Any:
        if (recorded := self.recorder.calls) is None and tf.executing_eagerly():
            return self._in_python(run, optimizer, given)
        graphs = None
        with self.guard:
            call = self._call_of(optimizer, update := given(), self._wants_pass())
            if recorded is not None:
                recorded.append((call, tf.compat.v1.get_default_graph()))
            elif call.seen:
                self._note_thread()
                graphs = self._graphs_for_new_trace()
            elif internals.is_traced_for_xla():
                self._unseen.note_xla()
        return graphs.around_update(run, optimizer, update.gradients, call) if graphs else run()

    # ---- Updates ----

    def _in_python(self, run: Run, optimizer: Any, given: Given) -> Any:
        bunches, norms, rates, is_begun = self.bunches, self.loop.norms, {}, False
        call = loss = norm = None
        # The numbers are read first, as the backward pass has left that code in the cache.
        with self.guard:
            is_quiet, arguments = bunches.is_quiet(), given()
            call = self._call_of(optimizer, arguments, not is_quiet and bunches.may_be_due())
            loss = None if call.loss is None else number_in(call.loss)
            if is_quiet:
                rates = self.loop.rates.copied()
            else:
                self._note_thread()
                self.loop.before(call.site, call.seen and [call.seen])
                is_begun = True
            found = norms.before_update(optimizer, arguments.gradients, call.clipping)
            norm = None if found is None else number_in(found)
        if call is None:
            return run()
        if norms.optimizers_clip and norm is None:
            heard: list[Any] = []
            with norms.telling(lambda each: heard.append(number_in(each)), eager=True):
                result = run()
            norm = next(iter(heard), None)
        else:
            result = run()
        update = Update(call.site, loss, norm, rates)
        if is_begun:
            with self.guard:
                bunches.after(update)
            self.session.deliver()
        else:
            bunches.note(update)
        return result

    def _call_of(self, optimizer: Any, given: taps.Update, with_tensors: bool) -> Call:
        if (variables := given.variables) is None:
            variables = self._watched.internals.variables_of(unwrapped(optimizer))
        site = Site({self.indexes[id(optimizer)]: len(variables)})
        if self.engine.replicas > 1 and (context := tf.distribute.get_replica_context()):
            replicas = len(context.strategy.extended.worker_devices)
            replica = int(tf.get_static_value(context.replica_id_in_sync_group) or 0) % replicas
            site = Site(site.optimizers, replica == 0, replica == replicas - 1)
        clipping = self.loop.norms.clipping_behind(given.gradients)
        first = clipping.first_given if clipping else first_of(given.gradients)
        loss, unused = self._losses.take(variables, first)
        if unused:
            self._passes.forget(unused)
        if not with_tensors:
            self._passes.drop()
            return Call(site, loss, clipping, None)
        tensors, traced = self._passes.take(optimizer, given)
        clipped_by = clipping and (clipping.norm, tf.convert_to_tensor(clipping.limit))
        return Call(site, loss, clipping, (tensors._replace(clipping=clipped_by), traced))

    def _graphs_for_new_trace(self) -> Graphs:
        with self.engine.untraced():
            self.bunches.expect_change()
            self.graphs = self.graphs or Graphs(
                self._watched, self.engine, self.loop, self.bunches, self._deliver_soon
            )
        return self.graphs

    def _wants_pass(self) -> bool:
        if self.recorder.calls is not None:
            return self.recorder.wants_tensors
        if tf.executing_eagerly():
            return self.bunches.may_be_due()
        return not (internals.is_traced_for_xla() or internals.is_traced_for_saving())

    def _note_thread(self) -> None:
        if not tf.distribute.has_strategy():  # whose replicas have threads of their own
            self._thread = threading.current_thread()

    def _is_called_by_graph(self) -> bool:
        return self.graphs is not None and self.graphs.is_calling

    def _deliver_soon(self) -> None:
        if self.session.options.on_finding or self.session.options.on_metrics:
            self._waiting.close()
            self._waiting.enter_context(hooks.before_functions())
