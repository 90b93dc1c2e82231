"""Capturing what runs under a `GradientTape`, and handing it to the update that it is for."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from layerboard.backends.tensorflow.graph import EagerGraph, OperationGraph
from layerboard.keras_common import modules, taps
from layerboard.keras_common.capture import Capture, Captured
from layerboard.keras_common.engine import Engine
from layerboard.keras_common.surroundings import dense_tensor
from layerboard.keras_common.watched import StepFacts, WatchedModel
from layerboard.model.flow import DataFlow

# Of the passes and the losses that wait for an update.
MOST_WAITING = 256


class Tensors(NamedTuple):
    """What one replica has for one update. The last pass has the gradients."""

    passes: list[Captured]
    inputs: list[Any]
    # The norm and the limit by which the user has clipped them.
    clipping: tuple[Any, Any] | None = None


class Traced(NamedTuple):
    """What the Python of an update has shown, which in a graph runs only once."""

    facts: StepFacts
    flows: list[DataFlow]


class _Pass(taps.Listener):
    """The calls of layers under a tape, and under those inside it."""

    def __init__(self, watched: WatchedModel, engine: Engine) -> None:
        self.graph = _current_graph()
        is_eager = self.graph is None
        self._tensors = EagerGraph() if is_eager else OperationGraph()

        def keep(tensor: Any, unit_axis: int | None) -> Any:
            """An eager output is measured at once, so that it can be freed."""
            return engine.measure(tensor, unit_axis) if is_eager and unit_axis else tensor

        self.capture = Capture(watched, self._tensors, keep)
        self.inputs: list[Any] | None = None if watched.wants("data") else []
        self.is_used = False
        self._watched = watched

    @contextlib.contextmanager
    def tapping(self) -> Iterator[None]:
        watched = self._watched
        plain = filter(modules.is_plain_module, watched.inventory.layers)
        classes = {base for each in plain for base in type(each).__mro__}
        with contextlib.ExitStack() as stack:
            stack.enter_context(taps.tapping((*self.capture.listeners, self), watched.library, ()))
            stack.enter_context(self.capture.inside(backward=False))
            if isinstance(self._tensors, EagerGraph):
                with watched.notices.guard("follow the data flow of an eager step"):
                    stack.enter_context(self._tensors.recording())
            for each in classes:
                if "__call__" in vars(each):
                    stack.enter_context(taps.patched(each, "__call__", taps.tap_layer))
            yield

    def enter_layer(self, layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if self.inputs is None and id(layer) in self._watched.inventory.entries:
            self.inputs = []
            with self._watched.notices.guard("describe a batch"):
                leaves = tf.nest.flatten(args[:1])
                dense = (
                    x if type(x) is np.ndarray else dense_tensor(self._tensors, x) for x in leaves
                )
                self.inputs = [each for each in dense if each is not None]
        return False


class _Thread(threading.local):
    """Each replica has a thread."""

    def __init__(self) -> None:
        self.open: _Pass | None = None
        self.untap = contextlib.ExitStack()
        self.used: deque[_Pass] = deque(maxlen=MOST_WAITING)


class Passes:
    """A pass counts once its tape has given gradients for variables, unlike one for an input's."""

    def __init__(self, watched: WatchedModel, engine: Engine) -> None:
        self._watched, self._engine = watched, engine
        self._thread = _Thread()
        self._of_tape: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()

    def enter_tape(self, tape: Any, is_wanted: Callable[[], bool]) -> bool:
        """Returns whether the tape has opened a pass, which `leave_tape` must then close."""
        thread, opens = self._thread, False
        if thread.open is None and tape not in self._of_tape and (opens := is_wanted()):
            self._watched.inventory.scan()
            made = _Pass(self._watched, self._engine)
            thread.untap.enter_context(made.tapping())
            thread.open = made
        if thread.open:
            self._of_tape.setdefault(tape, thread.open)
        return opens

    def leave_tape(self) -> None:
        self._thread.open = None
        self._thread.untap.close()

    def use(self, tape: Any) -> Capture | None:
        """Count the tape's pass, if it has one."""
        if (made := self._of_tape.get(tape)) and not made.is_used:
            made.is_used = True
            self._thread.used.append(made)
        return made.capture if made else None

    def forget(self, captures: Collection[Any]) -> None:
        used = self._thread.used
        for each in [each for each in used if each.capture in captures]:
            used.remove(each)

    def take(self, optimizer: Any, update: taps.Update) -> tuple[Tensors, Traced]:
        used = self._take_visible()
        if not used or used[-1].graph is not _current_graph():
            used.append(_Pass(self._watched, self._engine))
        for each in used:
            given = update if each is used[-1] else update._replace(gradients=())
            for listener in each.capture.listeners if each.graph is _current_graph() else ():
                listener.before_update(optimizer, partial(taps.Update, *given))
            each.capture.finish()
        inputs = next((each.inputs for each in used if each.inputs), [])
        flows = [each.capture.flow() for each in used]
        tensors = Tensors([each.capture.captured for each in used], inputs)
        return tensors, Traced(self._watched.step_facts, flows)

    def drop(self) -> None:
        if self._thread.used:
            self._take_visible()

    def _take_visible(self) -> list[_Pass]:
        thread = self._thread
        visible = [each for each in thread.used if is_visible(each.graph)]
        if thread.used and not visible and self._watched.wants("activations"):
            self._watched.notices.warn(
                "activations and the loss are not logged, as the GradientTape is in another "
                "tf.function or loop than the call of the optimizer. Put both in one, or leave "
                "activations out of `kinds` to silence this."
            )
        thread.used.clear()
        return visible


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def is_visible(graph: Any) -> bool:
    """Whether the tensors of this graph can be used here. None stands for eager code."""
    current = _current_graph()
    if graph is None:
        return current is None
    while current is not None and current is not graph:
        current = getattr(current, "outer_graph", None)
    return current is graph
