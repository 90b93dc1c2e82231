"""Finding an update's loss: what a tape was asked to differentiate for its variables."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layerboard.keras_common.norms import first_of
from layerboard.keras_common.tape.passes import MOST_WAITING, is_visible


class Backward:
    """A call of `tape.gradient` for variables, of which `source` is the first."""

    # That of its forward pass, if that was captured.
    capture: Any = None
    result: weakref.ref[Any] | None = None

    def __init__(self, source: Any, loss: Any) -> None:
        self.source, self.loss = source, loss

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        gradients = function(*args, **kwargs)
        self.result = first_of(gradients)
        return gradients


class Losses(threading.local):
    """Each replica has a thread, and so losses of its own."""

    def __init__(self, has_several_optimizers: bool) -> None:
        self._has_several_optimizers = has_several_optimizers
        self._waiting: deque[Backward] = deque(maxlen=MOST_WAITING)
        # The latest losses that were scaled, each with the result.
        self._scaled: deque[tuple[Any, Any]] = deque(maxlen=4)

    def note_scaled(self, loss: Any, scaled: Any) -> None:
        if tf.is_tensor(loss):
            self._scaled.append((loss, scaled))

    def note_gradient(self, target: Any, sources: Any) -> Backward | None:
        """None unless it is for variables."""
        first = sources[0] if type(sources) is list and sources else sources
        if not hasattr(first, "assign"):
            first = next(iter(tf.nest.flatten(sources)), None)
            if not hasattr(first, "assign"):
                return None
        for loss, scaled in self._scaled:
            target = loss if scaled is target else target
        self._waiting.append(backward := Backward(first, target))
        return backward

    def take(
        self, variables: Sequence[Any], first: weakref.ref[Any] | None
    ) -> tuple[Any, set[Any]]:
        """The update's loss or None, and the captures of the passes that it has no use for.

        The losses for these variables add up, as those of accumulated batches. But if the `first`
        gradient is straight from one backward pass, others like it were dropped or only looked at.
        """
        waiting, found, unused = self._waiting, [], set()
        for _ in range(len(waiting)):
            if id((each := waiting.popleft()).source) in map(id, variables):
                found.append(each)
            elif self._has_several_optimizers:
                waiting.append(each)
        if len(found) > 1:
            if used := next((each for each in found if first and each.result is first), None):
                dropped = [x for x in found if x.source is used.source and x is not used]
                found = [each for each in found if each not in dropped]
                unused = {each.capture for each in dropped} - {each.capture for each in found}
            # One loss may be differentiated for each part of the model in turn.
            found = list({id(each.loss): each for each in found}.values())
        total = None
        for loss in (each.loss for each in found if isinstance(each.loss, tf.Tensor)):
            if is_visible(loss.graph if tf.is_symbolic_tensor(loss) else None):
                loss = loss if loss.shape.rank == 0 else tf.reduce_sum(loss)
                total = loss if total is None else total + tf.cast(loss, total.dtype)
        return total, unused
