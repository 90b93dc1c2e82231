"""The updates in a `tf.function`, which notes them by itself and calls Python now and then."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from layerboard.backends.tensorflow.gate import Gate, Plan, Row, hold_writes_until
from layerboard.keras_common.engine import Engine
from layerboard.keras_common.optimizers import unwrapped
from layerboard.keras_common.rates import rate_tensor_of
from layerboard.keras_common.tape.bunches import MOST_NOTED, Bunches
from layerboard.keras_common.tape.loop import Call, Loop, Site, Update
from layerboard.keras_common.tape.passes import Tensors, Traced
from layerboard.keras_common.watched import WatchedModel

# A row has an update's loss, norm and rate.
_WIDTH = 3
_NO_PLAN = Plan(MOST_NOTED, [math.inf] * _WIDTH)


class Graphs:
    """`on_hand_over` is called on TensorFlow's thread, after a graph has ended a bunch."""

    def __init__(
        self,
        watched: WatchedModel,
        engine: Engine,
        loop: Loop,
        bunches: Bunches,
        on_hand_over: Callable[[], None],
    ) -> None:
        self._watched, self._loop, self._bunches = watched, loop, bunches
        self._guard = watched.notices.guard("follow a training step")
        self._on_hand_over = on_hand_over
        device = engine.value(watched.optimizers.first.iterations).backing_device
        self._gate = Gate(_WIDTH, MOST_NOTED + engine.replicas, device)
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
        bunches.is_on_device = not self._gate.is_on_host
        bunches.plan()

    def around_update(
        self, run: Callable[[], Any], optimizer: Any, gradients: Sequence[Any], call: Call
    ) -> Any:
        """Trace an update that was captured."""
        norms, site, sent = self._loop.norms, call.site._replace(gives_rate=True), None
        with self._guard:
            rate = rate_tensor_of(unwrapped(optimizer), self._watched)
            rate = None if rate is None else tf.convert_to_tensor(rate)
            norm = norms.before_update(optimizer, gradients, call.clipping)
            sent = self._send(site, gradients, *call.seen or ())
        if sent is None:
            return run()
        # Under a loss scaler or accumulation, the optimizer clips inside a branch.
        with norms.telling(self._gate.put_aside, eager=False):
            result = run()
        with self._guard:
            clipped_by = self._gate.take_back() if norms.optimizers_clip else None
            self._note(sent, site, [call.loss, clipped_by if norm is None else norm, rate])
        return result

    def include(self, function: Any) -> bool:
        """Whether a concrete function is among them."""
        return self._gate.is_in(function)

    def hand_over(self) -> None:
        if rows := self._gate.rows():
            plan = _NO_PLAN
            try:
                self._count(rows)
                plan = self._next_plan()
            finally:
                self._gate.set_plan(plan)

    def plan(self) -> None:
        """Call when all rows have been handed over."""
        self._gate.set_plan(self._next_plan())

    def _send(self, site: Site, gradients: Any, tensors: Tensors, traced: Traced) -> Any:
        tensors = tensors._replace(inputs=[tf.convert_to_tensor(x) for x in tensors.inputs])
        return self._gate.send(_weakly(self._receive_tensors, site, traced), tensors, gradients)

    def _note(self, sent: Any, site: Site, numbers: Sequence[Any]) -> None:
        """The numbers are tensors, or None."""
        self._writes += (writes := hold_writes_until(sent))
        self._places.append((site, [each is not None for each in numbers]))
        row = [0.0 if each is None else each for each in numbers]
        noted = self._gate.note(len(self._places) - 1, row, after=writes)
        if site.is_last_replica:
            writes, self._writes = self._writes, []
            self._gate.hand_over(noted, _weakly(self._receive_rows), after=writes)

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
