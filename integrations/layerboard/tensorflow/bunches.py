"""Bringing each update to the `Loop`. Those far from a sample are only noted, and go in bunches."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from layerboard.backends.tensorflow.gate import Gate
from layerboard.session.session import Session
from layerboard.tensorflow.loop import Loop, Site, Update
from layerboard.tensorflow.passes import Tensors, Traced

# A bunch has at most so many updates. It ends at a loss that is so many times the recent ones.
_MOST_NOTED, _LEAP = 64, 1.5
_NO_LIMITS = _MOST_NOTED, math.inf


class Bunches:
    """`on_call_by_graph` is called on TensorFlow's thread, after a graph has ended a bunch."""

    def __init__(self, loop: Loop, session: Session, on_call_by_graph: Callable[[], None]) -> None:
        self._loop, self._session, self._on_call_by_graph = loop, session, on_call_by_graph
        self._guard = session.notices.guard("follow a training step")
        self.is_closed = self.is_called_by_graph = False
        # How many more updates Python may only note, and those that it has.
        self._quiet = 0
        self._noted: list[Update] = []
        self._largest_loss = 0.0
        # A graph notes them by itself. For each place in one: its site, and whether it has a loss.
        self._gate: Gate | None = None
        self._places: list[tuple[Site, bool]] = []
        self._first_operation = 0

    def hand_over(self) -> None:
        """Count the updates that have only been noted. Call it while no graph is running."""
        if (rows := self._gate.take_rows() if self._gate else []) or self._noted:
            self._count(rows)
            self.plan()

    def plan(self) -> None:
        """Settle how many updates may only be noted. Call it when all so far have been counted."""
        if self._session.started and self._gate:
            self._gate.set_limits(*self._limits())
        elif self._session.started:
            self._quiet = self._limits()[0] - 1

    # ---- An update in Python ----

    def may_be_due(self) -> bool:
        """Whether the next one may be sampled."""
        if self._quiet <= 0:
            self.hand_over()
        # The counter is read only with the first update, so that one is always captured.
        return self._quiet <= 0 and (not self._session.started or self._loop.may_be_due())

    def note(self, update: Update) -> bool:
        """False if a sample is too near for that. Then it goes to `before` and `after`."""
        if self._quiet <= 0:
            return False
        self._noted.append(update)
        is_usual = update.loss is None or abs(update.loss) < _LEAP * self._largest_loss
        self._quiet = self._quiet - 1 if is_usual else 0
        return True

    def before(
        self, update: Update, seen: Sequence[tuple[Tensors, Traced]] | None, replayed: bool = False
    ) -> None:
        if self._quiet <= 0:
            self._loop.before(update, seen, replayed)

    def after(self, update: Update, replayed: bool = False) -> None:
        self._loop.after(update, replayed)
        self._follow_losses([update])
        self._loop.report()
        self.plan()

    # ---- An update in a graph ----

    @contextlib.contextmanager
    def in_graph(
        self, update: Update, gradients: Any, tensors: Tensors, traced: Traced
    ) -> Iterator[None]:
        """A context for the optimizer's operations. The loss and the rate are tensors."""
        site, graph, is_open = update.site, tf.compat.v1.get_default_graph(), None
        first: list[Any] = []
        with self._guard:
            gate = self._gate = self._gate or Gate()
            self._quiet = 0
            self._places.append((site, update.loss is not None))
            loss = 0.0 if update.loss is None else update.loss
            is_open = gate.note(len(self._places) - 1, loss, update.rate)
            tensors = tensors._replace(inputs=[tf.convert_to_tensor(x) for x in tensors.inputs])
            on_open = _weakly(self._before_in_graph, traced)
            first.append(gate.call(is_open, on_open, tensors, needed=gradients))
            if site.is_first_replica:
                self._first_operation = len(graph.get_operations())
        with tf.control_dependencies(first):
            yield
        if first and site.is_last_replica:
            with self._guard:
                made = graph.get_operations()[self._first_operation :]
                writes = [each for each in made if each.op_def.is_stateful]
                gate.call(is_open, _weakly(self._after_in_graph, site), after=writes)

    def _before_in_graph(self, traced: Traced, rows: list[list[float]], tensors: Tensors) -> Any:
        with self._called_by_graph():
            self._count(rows[:-1])
            update = self._update_of(rows[-1])
            self._loop.before(update, [(tensors, traced)])
            self._loop.add_loss(update)
            self._follow_losses([update])
        return 0, 0.0

    def _after_in_graph(self, site: Site, rows: list[list[float]], _: Any) -> Any:
        with self._called_by_graph():
            self._loop.after(Update(site))
            self._loop.report()
            self._on_call_by_graph()
            return self._limits()
        return _NO_LIMITS

    @contextlib.contextmanager
    def _called_by_graph(self) -> Iterator[None]:
        self.is_called_by_graph = True
        try:
            with self._guard:
                yield
        finally:
            self.is_called_by_graph = False

    def _update_of(self, row: Sequence[float]) -> Update:
        place, loss, rate = row
        site, has_loss = self._places[int(place)]
        return Update(site, loss if has_loss else None, rate)

    # ---- Either ----

    def _limits(self) -> tuple[int, float]:
        """The update at which the loop is next to be asked, and a loss at which that is sooner."""
        bound = _LEAP * self._largest_loss or math.ulp(1.0)
        return min(self._loop.steps_until_due(), _MOST_NOTED), bound

    def _count(self, rows: Sequence[Sequence[float]]) -> None:
        if updates := [*self._noted, *map(self._update_of, rows)]:
            self._noted = []
            self._loop.count(updates)
            self._follow_losses(updates)

    def _follow_losses(self, updates: Sequence[Update]) -> None:
        """The bound follows them down, so that it takes a leap to pass it."""
        finite = [abs(x.loss) for x in updates if x.loss is not None and math.isfinite(x.loss)]
        self._largest_loss = max([*finite, self._largest_loss * 0.99 ** len(updates)])


def _weakly(method: Any, *first: Any) -> Callable[[Any, Any], Any]:
    """A function may outlive the watcher, and TensorFlow keeps its callbacks for even longer."""
    reference = weakref.WeakMethod(method)

    def call(rows: Any, tensors: Any) -> Any:
        alive = reference()
        if alive is None or alive.__self__.is_closed:
            return _NO_LIMITS
        return alive(*first, rows, tensors)

    return call
