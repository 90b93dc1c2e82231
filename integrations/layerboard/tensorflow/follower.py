"""Bringing each update to the `Loop`. Those far from a sample are only noted, and go in bunches."""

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
from layerboard.backends.tensorflow.gate import Gate
from layerboard.keras_common import taps
from layerboard.keras_common.internals import strategy_of
from layerboard.keras_common.optimizers import unwrapped
from layerboard.keras_common.rates import rate_tensor_of
from layerboard.keras_common.tensorflow_base import TensorFlowBase
from layerboard.keras_common.watched import WatchedModel
from layerboard.session.session import Session
from layerboard.tensorflow import hooks
from layerboard.tensorflow.loop import Loop, Site, Update
from layerboard.tensorflow.passes import Passes, Tensors, Traced

# A bunch has at most so many updates. It ends at a loss that is so many times the recent ones.
_MOST_NOTED, _LEAP = 64, 1.5
_NO_LIMITS = _MOST_NOTED, math.inf
_WRAP = "Write train_step = watcher.wrap(train_step), or wrap model.train_on_batch."
_XLA = f"a step with jit_compile=True cannot be seen into, so no sample is taken. {_WRAP}"
_UNSEEN = (
    "the optimizer makes updates that cannot be seen, as in a tf.function that was traced before "
    f"`watch`, so no sample is taken. Call `watch` before the first step. Or else: {_WRAP}"
)
_NOTHING = contextlib.nullcontext()


class Recorded(NamedTuple):
    """An update in the trace of a wrapped step."""

    site: Site
    loss: Any
    seen: tuple[Tensors, Traced] | None
    graph: Any


class Follower:
    def __init__(self, model: Any, optimizers: Sequence[Any], session: Session) -> None:
        self.session, self.guard = session, session.notices.guard("follow a training step")
        self.watched = watched = WatchedModel(model, session, optimizers)
        strategy = strategy_of(unwrapped(optimizers[0])) or tf.distribute.get_strategy()
        self.engine = TensorFlowBase(watched, strategy)
        self.loop, self._passes = Loop(watched, self.engine, session), Passes(watched, self.engine)
        self._indexes = {id(each): at for at, each in enumerate(optimizers)}
        self._has_replicas = strategy.num_replicas_in_sync > 1
        # While a wrapped step runs, its updates are only listed here, if they are seen at all.
        self.recorded: list[Recorded] | None = None
        self.records_tensors = self.is_closed = self._is_in_graph = self._is_blind = False
        # How many more updates Python may only note, and those that it has.
        self.quiet_updates = 0
        self._noted: list[Update] = []
        self._largest_loss = 0.0
        # A graph notes them by itself. For each place in one: its site, and whether it has a loss.
        self._gate: Gate | None = None
        self._places: list[tuple[Site, bool]] = []
        self._first_operation = 0
        # The optimizer's count, until an update is seen; and what it was before it first moved.
        self._counted: int | None = self.loop.counter()
        self._moved_from: int | None = None
        self._thread = threading.current_thread()
        self._hooks, self._waiting = contextlib.ExitStack(), contextlib.ExitStack()
        self._hooks.enter_context(hooks.listening(weakref.ref(self), [*map(type, optimizers)]))
        self._hooks.push(self._waiting)
        self._waiting.enter_context(hooks.before_functions())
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

    def close(self, interrupted: bool = False) -> None:
        if self.is_closed:
            self.session.flush()
            return
        self.is_closed = True
        self._hooks.close()
        with self.engine.untraced():
            with self.guard:
                self._hand_over()
                self._look_at_counter(is_last=True)
            # If no step could be seen, the user has already been told why.
            self.loop.end(interrupted or self._is_blind)

    def catch_up(self) -> None:
        """Count the updates that have only been noted. Call it on the user's thread."""
        if not self.is_closed and not self._is_in_graph and tf.executing_eagerly():
            with self.guard:
                self._hand_over()
                self._look_at_counter(is_last=False)
            self.session.deliver()

    def plan(self) -> None:
        """Settle how many updates may only be noted. Call it when all so far have been counted."""
        if self.session.started and self._gate:
            self._gate.set_limits(*self._limits())
        elif self.session.started:
            self.quiet_updates = self._limits()[0] - 1

    def note(self, update: Update) -> None:
        """One of the `quiet_updates`. If its loss has leapt, the next one is not quiet."""
        self._noted.append(update)
        is_usual = update.loss is None or abs(update.loss) < _LEAP * self._largest_loss
        self.quiet_updates = self.quiet_updates - 1 if is_usual else 0

    def may_be_due(self) -> bool:
        """Whether the next update in Python may be sampled."""
        if self.quiet_updates > 0:
            return False
        self._hand_over()
        # The counter is read only with the first update, so that one is always captured.
        return self.quiet_updates <= 0 and (not self.session.started or self.loop.may_be_due())

    def end_update(self, update: Update, replayed: bool = False) -> None:
        """One in Python, of which the loop has heard `before`."""
        self._counted = None
        self.loop.after(update, replayed)
        self._follow_losses([update])
        self.loop.report()
        self.plan()

    # ---- Hooks ----

    def between_calls(self) -> None:
        is_free = self.recorded is None and not self._is_in_graph
        if (is_free or self._counted is None) and threading.current_thread() is self._thread:
            if self._counted is None or self._is_blind:
                self._waiting.close()
                self.session.deliver()
            else:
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
            if made and self.watched.wants_output_gradients:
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
                variables = self.watched.internals.variables_of(unwrapped(optimizer))
            site = self._site({self._indexes[id(optimizer)]: len(variables)})
            loss, seen = self._passes.take_loss(variables), None
            if self._wants_pass():
                seen = self._passes.take(optimizer, arguments)
            else:
                self._passes.drop()
            if self.recorded is not None:
                self.recorded.append(Recorded(site, loss, seen, tf.compat.v1.get_default_graph()))
            elif tf.executing_eagerly():
                update = Update(site, None if loss is None else float(loss))
                if self.quiet_updates > 0:
                    self.note(update)
                    return _NOTHING
                self.loop.before(update, seen and [seen])
                return self._ending(_NOTHING, partial(self.end_update, update))
            elif seen:
                return self._add_to_graph(optimizer, site, loss, arguments.gradients, *seen)
            elif internals.is_traced_for_xla():
                self._tell_of_blindness(_XLA)
        return _NOTHING

    # ---- Updates ----

    def _site(self, optimizers: dict[int, int]) -> Site:
        if not self._has_replicas or not (context := tf.distribute.get_replica_context()):
            return Site(optimizers)
        replicas = len(context.strategy.extended.worker_devices)
        replica = int(tf.get_static_value(context.replica_id_in_sync_group) or 0) % replicas
        return Site(optimizers, replica == 0, replica == replicas - 1)

    def _wants_pass(self) -> bool:
        if self.recorded is not None:
            return self.records_tensors
        if tf.executing_eagerly():
            return self.may_be_due()
        return not (internals.is_traced_for_xla() or internals.is_traced_for_saving())

    @contextlib.contextmanager
    def _ending(self, around: AbstractContextManager[object], end: Any) -> Iterator[None]:
        with around:
            yield
        with self.guard:
            end()
        if tf.executing_eagerly():
            self.session.deliver()

    def _add_to_graph(
        self,
        optimizer: Any,
        site: Site,
        loss: Any,
        gradients: Any,
        tensors: Tensors,
        traced: Traced,
    ) -> AbstractContextManager[object]:
        gate = self._gate = self._gate or Gate()
        self.quiet_updates, graph = 0, tf.compat.v1.get_default_graph()
        self._places.append((site, loss is not None))
        rate = rate_tensor_of(unwrapped(optimizer), self.watched)
        rate = math.nan if rate is None else tf.convert_to_tensor(rate)
        is_open = gate.note(len(self._places) - 1, 0.0 if loss is None else loss, rate)
        tensors = tensors._replace(inputs=[tf.convert_to_tensor(x) for x in tensors.inputs])
        done = gate.call(is_open, _weakly(self._before_in_graph, traced), tensors, needed=gradients)
        if site.is_first_replica:
            self._first_operation = len(graph.get_operations())

        def after() -> None:
            update = graph.get_operations()[self._first_operation :]
            writes = [each for each in update if each.op_def.is_stateful]
            if site.is_last_replica:
                gate.call(is_open, _weakly(self._after_in_graph, site), after=writes)

        return self._ending(tf.control_dependencies([done]), after)

    def _before_in_graph(self, traced: Traced, rows: list[list[float]], tensors: Tensors) -> Any:
        with self._called_by_graph():
            self._count(rows[:-1])
            update = self._update_of(rows[-1])
            self.loop.before(update, [(tensors, traced)])
            self.loop.add_loss(update)
            self._follow_losses([update])
        return 0, 0.0

    def _after_in_graph(self, site: Site, rows: list[list[float]], _: Any) -> Any:
        with self._called_by_graph():
            self._counted = None
            self.loop.after(Update(site))
            self.loop.report()
            if self.session.options.on_finding or self.session.options.on_metrics:
                self._waiting.close()
                self._waiting.enter_context(hooks.before_functions())
            return self._limits()
        return _NO_LIMITS

    @contextlib.contextmanager
    def _called_by_graph(self) -> Iterator[None]:
        self._is_in_graph = True
        try:
            with self.guard:
                yield
        finally:
            self._is_in_graph = False

    def _limits(self) -> tuple[int, float]:
        """The update at which the loop is next to be asked, and a loss at which that is sooner."""
        bound = _LEAP * self._largest_loss or math.ulp(1.0)
        return min(self.loop.steps_until_due(), _MOST_NOTED), bound

    def _update_of(self, row: Sequence[float]) -> Update:
        place, loss, rate = row
        site, has_loss = self._places[int(place)]
        return Update(site, loss if has_loss else None, rate)

    def _hand_over(self) -> None:
        if (rows := self._gate.take_rows() if self._gate else []) or self._noted:
            self._count(rows)
            self.plan()

    def _count(self, rows: Sequence[Sequence[float]]) -> None:
        if updates := [*self._noted, *map(self._update_of, rows)]:
            self._noted, self._counted = [], None
            self.loop.count(updates)
            self._follow_losses(updates)

    def _follow_losses(self, updates: Sequence[Update]) -> None:
        """The bound follows them down, so that it takes a leap to pass it."""
        finite = [abs(x.loss) for x in updates if x.loss is not None and math.isfinite(x.loss)]
        self._largest_loss = max([*finite, self._largest_loss * 0.99 ** len(updates)])

    def _look_at_counter(self, is_last: bool) -> None:
        """For updates that cannot be seen."""
        if (before := self._counted) is None:
            return
        now = self._counted = self.loop.counter()
        if now == before and not (is_last and self._moved_from is not None):
            return
        if self._is_blind or self._moved_from is not None or is_last:
            self._tell_of_blindness(_UNSEEN)
            self.loop.start(self._moved_from if now == before else before)
            self.loop.skip(now - self.loop.step)
        else:  # the first time, a checkpoint may have been restored
            self._moved_from, self.session.step = before, max(now - 1, 0)

    def _tell_of_blindness(self, message: str) -> None:
        self._is_blind = True
        self.session.notices.warn(message, key="no sample")


def _weakly(method: Any, *first: Any) -> Callable[[Any, Any], Any]:
    """A function may outlive the watcher, and TensorFlow keeps its callbacks for even longer."""
    reference = weakref.WeakMethod(method)

    def call(rows: Any, tensors: Any) -> Any:
        alive = reference()
        if alive is None or alive.__self__.is_closed:
            return _NO_LIMITS
        return alive(*first, rows, tensors)

    return call
