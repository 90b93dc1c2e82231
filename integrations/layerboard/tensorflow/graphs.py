"""The updates in a `tf.function`, which notes them by itself and calls Python now and then."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from layerboard.backends.tensorflow.gate import Gate, Plan, Row, hold_writes_until
from layerboard.keras_common.bunches import MOST_NOTED, Bunches
from layerboard.keras_common.tape_passes import Tensors, Traced
from layerboard.keras_common.updates import Loop, Site, Update
from layerboard.session.session import Session

# A row has an update's loss, norm and rate.
_WIDTH = 3
_NO_PLAN = Plan(MOST_NOTED, [math.inf] * _WIDTH)


class Graphs:
    """`on_hand_over` is called on TensorFlow's thread, after a graph has ended a bunch."""

    def __init__(
        self,
        loop: Loop,
        bunches: Bunches,
        session: Session,
        device: str,
        on_hand_over: Callable[[], None],
    ) -> None:
        self._loop, self._bunches, self._on_hand_over = loop, bunches, on_hand_over
        self._guard = session.notices.guard("follow a training step")
        self.gate = Gate(_WIDTH, device)
        self.is_closed = self.is_calling = False
        # For each place in a graph: its site, and which of an update's numbers it has.
        self._places: list[tuple[Site, list[bool]]] = []
        # The updates whose tensors have been sent, and whose rows are yet to come.
        self._begun = 0
        # Of the update that is being traced, on all replicas so far.
        self._writes: list[Any] = []
        # Our own would need a branch, which costs more than the budget even if it is never taken.
        loop.norms.own.fits = False
        bunches.graphs, bunches.quiet = self, 0
        bunches.is_on_device = not self.gate.is_on_host
        bunches.plan()

    def begin(self, site: Site, gradients: Any, tensors: Tensors, traced: Traced) -> Any:
        """Call before the optimizer, and give the result to `end`."""
        tensors = tensors._replace(inputs=[tf.convert_to_tensor(x) for x in tensors.inputs])
        return self.gate.send(_weakly(self._receive_tensors, site, traced), tensors, gradients)

    def end(self, sent: Any, site: Site, loss: Any, norm: Any, rate: Any) -> None:
        """The numbers are tensors, or None."""
        self._writes += hold_writes_until(sent)
        numbers = loss, norm, rate
        self._places.append((site, [each is not None for each in numbers]))
        noted = self.gate.note(len(self._places) - 1, [0.0 if x is None else x for x in numbers])
        if site.is_last_replica:
            writes, self._writes = self._writes, []
            self.gate.hand_over(noted, _weakly(self._receive_rows), after=writes)

    def hand_over(self) -> None:
        if rows := self.gate.take_rows():
            self._count(rows)
            self.plan()

    def plan(self) -> None:
        self.gate.set_plan(self._next_plan())

    def _receive_tensors(self, site: Site, traced: Traced, tensors: Tensors) -> None:
        with self._called():
            self._begun += 1
            self._loop.before(site, [(tensors, traced)])

    def _receive_rows(self, rows: list[Row]) -> Plan:
        with self._called():
            self._count(rows)
            self._on_hand_over()
            return self._next_plan()
        return _NO_PLAN

    @contextlib.contextmanager
    def _called(self) -> Iterator[None]:
        self.is_calling = True
        try:
            with self._guard:
                yield
        finally:
            self.is_calling = False

    def _count(self, rows: list[Row]) -> None:
        updates = []
        for place, numbers in rows:
            site, has = self._places[place]
            loss, norm, rate = (x if y else None for x, y in zip(numbers, has, strict=True))
            name = self._loop.rates.names[min(site.optimizers)]
            updates.append(Update(site, loss, norm, {} if rate is None else {name: rate}))
        begun, self._begun = self._begun, 0
        self._bunches.count(updates, begun)

    def _next_plan(self) -> Plan:
        is_due = self._loop.may_be_due()
        return Plan(0 if is_due else self._bunches.room(), self._bunches.bounds, is_due)


def _weakly(method: Any, *first: Any) -> Callable[[Any], Any]:
    """A function may outlive the watcher, and TensorFlow keeps its callbacks for even longer."""
    reference = weakref.WeakMethod(method)

    def call(given: Any) -> Any:
        alive = reference()
        return _NO_PLAN if alive is None or alive.__self__.is_closed else alive(*first, given)

    return call
