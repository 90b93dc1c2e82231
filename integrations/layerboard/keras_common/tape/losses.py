"""Finding an update's loss: what a tape was asked to differentiate for its variables."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from layerboard.keras_common.tape.passes import MOST_WAITING, is_visible

_EAGER_TENSOR = tf.__internal__.EagerTensor


class Losses(threading.local):
    """Each replica has a thread, and so losses of its own."""

    def __init__(self, has_several_optimizers: bool) -> None:
        self._has_several_optimizers = has_several_optimizers
        # Each with the first of the variables that it was differentiated for.
        self._waiting: deque[tuple[Any, Any]] = deque(maxlen=MOST_WAITING)
        # The latest losses that were scaled, each with the result.
        self._scaled: deque[tuple[Any, Any]] = deque(maxlen=4)

    def note_scaled(self, loss: Any, scaled: Any) -> None:
        if tf.is_tensor(loss):
            self._scaled.append((loss, scaled))

    def note_gradient(self, target: Any, sources: Any) -> bool:
        """Returns whether it is for variables."""
        first = sources[0] if type(sources) is list and sources else sources
        if not hasattr(first, "assign"):
            first = next(iter(tf.nest.flatten(sources)), None)
            if not hasattr(first, "assign"):
                return False
        if isinstance(target, tf.Tensor):
            for loss, scaled in self._scaled:
                target = loss if scaled is target else target
            self._waiting.append((first, target))
        return True

    def take(self, variables: Sequence[Any]) -> Any:
        """The sum of the losses that were differentiated for these variables, or None."""
        waiting, total = self._waiting, None
        for _ in range(len(waiting)):
            source, loss = pair = waiting.popleft()
            if id(source) not in map(id, variables):
                if self._has_several_optimizers:
                    waiting.append(pair)
            elif tf.executing_eagerly() if type(loss) is _EAGER_TENSOR else is_visible(loss.graph):
                loss = loss if loss.ndim == 0 else tf.reduce_sum(loss)
                total = loss if total is None else total + tf.cast(loss, total.dtype)
        return total
