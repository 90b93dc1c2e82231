"""Capturing what runs under a `GradientTape`, and handing it to the update that it is for."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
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
_MOST_WAITING = 256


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
        self.depth = 0
        self.open: _Pass | None = None
        self.untap = contextlib.ExitStack()
        self.used: deque[_Pass] = deque(maxlen=_MOST_WAITING)
        # Each with the first of the variables that it was differentiated for.
        self.losses: deque[tuple[Any, Any]] = deque(maxlen=_MOST_WAITING)
        # The latest loss that was scaled, and the result.
        self.scaled: deque[tuple[Any, Any]] = deque(maxlen=4)


class Passes:
    """A pass counts once its tape has given gradients for variables, unlike one for an input's."""

    def __init__(self, watched: WatchedModel, engine: Engine) -> None:
        self._watched, self._engine = watched, engine
        self._thread = _Thread()
        self._of_tape: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()

    def enter_tape(self, tape: Any, is_wanted: Callable[[], bool]) -> None:
        thread = self._thread
        thread.depth += 1
        if thread.depth == 1 and tape not in self._of_tape and is_wanted():
            self._watched.inventory.scan()
            thread.open = _Pass(self._watched, self._engine)
            thread.untap.enter_context(thread.open.tapping())
        if thread.open:
            self._of_tape.setdefault(tape, thread.open)

    def leave_tape(self) -> None:
        thread = self._thread
        thread.depth = max(thread.depth - 1, 0)
        if thread.open and not thread.depth:
            thread.open = None
            thread.untap.close()

    def note_scaled(self, loss: Any, scaled: Any) -> None:
        if tf.is_tensor(loss):
            self._thread.scaled.append((loss, scaled))

    def note_gradient(self, tape: Any, target: Any, sources: Any) -> Capture | None:
        """Returns that of the tape's pass, if it counts."""
        thread = self._thread
        sources = sources[0] if type(sources) is list and sources else sources
        if not hasattr(sources, "assign"):
            sources = next(iter(tf.nest.flatten(sources)), None)
        if hasattr(sources, "assign"):
            if isinstance(target, tf.Tensor):
                for loss, scaled in thread.scaled:
                    target = loss if scaled is target else target
                thread.losses.append((sources, target))
            if (made := self._of_tape.get(tape)) and not made.is_used:
                made.is_used = True
                thread.used.append(made)
            return made.capture if made else None
        return None

    def take_loss(self, variables: Sequence[Any]) -> Any:
        """The sum of the losses that were differentiated for these variables, or None."""
        thread, total = self._thread, None
        for _ in range(len(thread.losses)):
            source, loss = pair = thread.losses.popleft()
            if id(source) not in map(id, variables):
                if len(self._watched.optimizers.all) > 1:
                    thread.losses.append(pair)
            elif _is_visible(loss.graph if tf.is_symbolic_tensor(loss) else None):
                loss = loss if loss.shape.rank == 0 else tf.reduce_sum(loss)
                total = loss if total is None else total + tf.cast(loss, total.dtype)
        return total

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
        self._take_visible()

    def _take_visible(self) -> list[_Pass]:
        thread = self._thread
        if not thread.used:
            return []
        visible = [each for each in thread.used if _is_visible(each.graph)]
        if not visible and self._watched.wants("activations"):
            self._watched.notices.warn(
                "activations and the loss are not logged, as the GradientTape is in another "
                "tf.function or loop than the call of the optimizer. Put both in one, or leave "
                "activations out of `kinds` to silence this."
            )
        thread.used.clear()
        return visible


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _is_visible(graph: Any) -> bool:
    """Whether the tensors of this graph can be used here. None stands for eager code."""
    current = _current_graph()
    if graph is None:
        return current is None
    while current is not None and current is not graph:
        current = getattr(current, "outer_graph", None)
    return current is graph
