"""Answering the hooks for one model, for as long as it is watched."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf
from layerboard.backends.tensorflow import internals
from layerboard.backends.tensorflow.scalars import number_in
from layerboard.keras_common import taps
from layerboard.keras_common.bunches import Bunches
from layerboard.keras_common.internals import strategy_of
from layerboard.keras_common.norms import Clipping
from layerboard.keras_common.optimizers import unwrapped
from layerboard.keras_common.rates import rate_tensor_of
from layerboard.keras_common.tape_passes import Passes, Tensors, Traced
from layerboard.keras_common.tensorflow_base import TensorFlowBase
from layerboard.keras_common.updates import Loop, Site, Update
from layerboard.keras_common.watched import WatchedModel
from layerboard.session.session import Session
from layerboard.tensorflow import hooks
from layerboard.tensorflow.graphs import Graphs

_ATTRIBUTE = "_layerboard_follower"
_WRAP = "Write train_step = watcher.wrap(train_step), or wrap model.train_on_batch."
_XLA = f"a step with jit_compile=True cannot be seen into, so no sample is taken. {_WRAP}"
_UNSEEN = (
    "the optimizer makes updates that cannot be seen, as in a tf.function that was traced before "
    f"`watch`, so no sample is taken. Call `watch` before the first step. Or else: {_WRAP}"
)


class Call(NamedTuple):
    """Of an optimizer, with the step's own tensors."""

    site: Site
    gradients: Sequence[Any]
    loss: Any
    clipping: Clipping | None
    seen: tuple[Tensors, Traced] | None


class Recorded(NamedTuple):
    """An update in the trace of a wrapped step."""

    call: Call
    graph: Any


class Follower:
    def __init__(self, model: Any, optimizers: Sequence[Any], session: Session) -> None:
        self.session, self.guard = session, session.notices.guard("follow a training step")
        self._watched = watched = WatchedModel(model, session, optimizers)
        strategy = strategy_of(unwrapped(optimizers[0])) or tf.distribute.get_strategy()
        self.engine = TensorFlowBase(watched, strategy)
        self._loop, self._passes = Loop(watched, self.engine, session), Passes(watched, self.engine)
        self.bunches = Bunches(self._loop, session)
        self._norms, self.is_closed = self._loop.norms, False
        self._graphs: Graphs | None = None
        self._indexes = {id(each): at for at, each in enumerate(optimizers)}
        self._recorded: list[Recorded] | None = None
        self._records_tensors = self._is_blind = False
        # The optimizer's latest count, and what it was before it first moved.
        self._counted = self._loop.counter()
        self._moved_from: int | None = None
        self._thread = threading.current_thread()
        self._hooks, self._waiting = contextlib.ExitStack(), contextlib.ExitStack()
        self._hooks.enter_context(hooks.listening(weakref.ref(self), [*map(type, optimizers)]))
        self._hooks.enter_context(self._norms.hearing())
        self._hooks.push(self._waiting)
        self._waiting.enter_context(hooks.before_functions())
        # This keeps it alive when the caller drops the watcher. Keras tracks what is assigned.
        vars(optimizers[0])[_ATTRIBUTE] = self
        self._hooks.callback(vars(optimizers[0]).pop, _ATTRIBUTE, None)
        if not self.engine.ranks.is_alone and self.engine.ranks.is_first:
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

    @property
    def _is_called_by_graph(self) -> bool:
        return self._graphs is not None and self._graphs.is_calling

    def close(self, interrupted: bool = False) -> None:
        if self.is_closed:
            self.session.flush()
            return
        self.is_closed = True
        if self._graphs:
            self._graphs.is_closed = True
        self._hooks.close()
        with self.engine.untraced():
            with self.guard:
                self.bunches.hand_over()
                self._look_at_counter(is_last=True)
            # If no step could be seen, the user has already been told why.
            self._loop.end(interrupted or self._is_blind)

    def catch_up(self) -> None:
        """Count the updates that have only been noted. Call it on the user's thread."""
        if not (self.is_closed or self._is_called_by_graph) and tf.executing_eagerly():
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
        is_free = self._recorded is None and not self._is_called_by_graph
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

    def around_update(
        self, run: Callable[[], Any], optimizer: Any, given: Callable[[], taps.Update]
    ) -> Any:
        follow = None
        with self.guard:
            call = self._call_of(optimizer, given())
            if self._recorded is not None:
                self._recorded.append(Recorded(call, tf.compat.v1.get_default_graph()))
            elif tf.executing_eagerly():
                follow = self._in_python
            elif call.seen:
                follow = self._in_graph
            elif internals.is_traced_for_xla():
                self._tell_of_blindness(_XLA)
        return follow(run, optimizer, call) if follow else run()

    # ---- Updates ----

    def _call_of(self, optimizer: Any, given: taps.Update) -> Call:
        if (variables := given.variables) is None:
            variables = self._watched.internals.variables_of(unwrapped(optimizer))
        site = self._site({self._indexes[id(optimizer)]: len(variables)})
        loss, seen = self._passes.take_loss(variables), None
        clipping = self._norms.clipping_behind(given.gradients)
        if self._wants_pass():
            tensors, traced = self._passes.take(optimizer, given)
            clipped_by = clipping and (clipping.norm, tf.convert_to_tensor(clipping.limit))
            seen = tensors._replace(clipping=clipped_by), traced
        else:
            self._passes.drop()
        return Call(site, given.gradients, loss, clipping, seen)

    def _in_python(self, run: Callable[[], Any], optimizer: Any, call: Call) -> Any:
        norms, norm, is_begun = self._norms, None, False
        with self.guard:
            is_begun = self.bunches.before(call.site, call.seen and [call.seen])
            norm = norms.before_update(optimizer, call.gradients, call.clipping)
        found = [] if norm is None else [norm]
        if norms.optimizers_clip:
            with norms.telling(found.append, eager=True):
                result = run()
        else:
            result = run()
        with self.guard:
            loss = None if call.loss is None else number_in(call.loss)
            update = Update(call.site, loss, number_in(found[0]) if found else None)
            self.bunches.after(update, is_begun)
        if is_begun:
            self.session.deliver()
        return result

    def _in_graph(self, run: Callable[[], Any], optimizer: Any, call: Call) -> Any:
        norms, site, sent = self._norms, call.site._replace(gives_rate=True), None
        with self.guard:
            graphs = self._graphs = self._graphs or self._new_graphs()
            rate = rate_tensor_of(unwrapped(optimizer), self._watched)
            rate = None if rate is None else tf.convert_to_tensor(rate)
            norm = norms.before_update(optimizer, call.gradients, call.clipping)
            sent = graphs.begin(site, call.gradients, *call.seen or ())
        if sent is None:
            return run()
        # Under a loss scaler or accumulation, the optimizer clips inside a branch.
        with norms.telling(graphs.gate.put_aside, eager=False):
            result = run()
        with self.guard:
            clipped_by = graphs.gate.take_back() if norms.optimizers_clip else None
            graphs.end(sent, site, call.loss, clipped_by if norm is None else norm, rate)
        return result

    def _new_graphs(self) -> Graphs:
        with self.engine.untraced():
            self.bunches.hand_over()
            device = self.engine.value(self._watched.optimizers.first.iterations).backing_device
            return Graphs(self._loop, self.bunches, self.session, device, self._deliver_soon)

    def _site(self, optimizers: dict[int, int]) -> Site:
        if self.engine.replicas == 1 or not (context := tf.distribute.get_replica_context()):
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
