"""Hearing of tapes and updates. The wrappers are on the classes, so no user's object has any."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import tensorflow as tf

from layerboard.keras_common import taps
from layerboard.keras_common.taps import Method

_FUNCTION = type(tf.function(lambda: None))
# Of Keras 3, and of Keras 2.
_UPDATES, _SCALING = ("apply", "apply_gradients"), ("scale_loss", "get_scaled_loss")


class Listener(Protocol):
    # By the `id` of each optimizer that it follows.
    indexes: dict[int, int]

    def enter_tape(self, tape: Any) -> bool:
        """Returns whether `leave_tape` is to be called."""

    def leave_tape(self) -> None: ...

    def around_gradient(self, function: Method, tape: Any, target: Any, sources: Any) -> Method: ...

    def note_scaled(self, loss: Any, scaled: Any) -> None: ...

    def around_update(
        self, run: Callable[[], Any], optimizer: Any, given: Callable[[], taps.Update]
    ) -> Any: ...

    def between_calls(self) -> None: ...

    def close(self, interrupted: bool) -> None: ...


class _Thread(threading.local):
    is_in_optimizer = False


_thread = _Thread()
_references: list[weakref.ref[Listener]] = []
# By the `id` of an open tape: those that are to hear of its end.
_entered: dict[int, list[Listener]] = {}


def listeners() -> list[Listener]:
    return [each for reference in tuple(_references) if (each := reference())]


@contextlib.contextmanager
def listening(reference: weakref.ref[Any], optimizers: Sequence[type]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, wrap in (("__enter__", _enter), ("__exit__", _exit), ("gradient", _gradient)):
            stack.enter_context(taps.patched(tf.GradientTape, name, wrap))
        for each in set(optimizers):
            name = next(name for name in _UPDATES if hasattr(each, name))
            stack.enter_context(taps.patched(each, name, functools.partial(_update, name=name)))
            for name in _SCALING:
                if hasattr(each, name):
                    stack.enter_context(taps.patched(each, name, _scale))
        _references.append(reference)
        stack.callback(_references.remove, reference)
        yield


def before_functions() -> AbstractContextManager[None]:
    """A context in which the listeners get control before each call of a `tf.function`.

    A graph calls us on a thread of TensorFlow's, where what is raised loses its type.
    """

    def wrap(original: Method) -> Method:
        def call(*args: Any, **kwargs: Any) -> Any:
            for each in listeners() if tf.executing_eagerly() else ():
                each.between_calls()
            return original(*args, **kwargs)

        return call

    return taps.patched(_FUNCTION, "__call__", wrap)


def _enter(original: Method) -> Method:
    def enter(tape: Any) -> Any:
        for reference in tuple(_references):
            if (each := reference()) and each.enter_tape(tape):
                _entered.setdefault(id(tape), []).insert(0, each)
        return original(tape)

    return enter


def _exit(original: Method) -> Method:
    def leave(tape: Any, *error: Any) -> Any:
        for each in _entered.pop(id(tape), ()):
            each.leave_tape()
        return original(tape, *error)

    return leave


def _gradient(original: Method) -> Method:
    def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        function = taps.handled(tf.GradientTape, "gradient", original)
        for reference in tuple(_references):
            if each := reference():
                function = each.around_gradient(function, tape, target, sources)
        return function(tape, target, sources, *args, **kwargs)

    return gradient


def _scale(original: Method) -> Method:
    def scale(optimizer: Any, loss: Any) -> Any:
        scaled = original(optimizer, loss)
        for each in listeners() if scaled is not loss else ():
            each.note_scaled(loss, scaled)
        return scaled

    return scale


def _update(original: Method, name: str) -> Method:
    def update(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        for reference in () if _thread.is_in_optimizer else tuple(_references):
            if (listener := reference()) and id(optimizer) in listener.indexes:
                # The usual way, without the cost of a signature.
                if name == "apply" and len(args) == 2 and type(args[1]) in (list, tuple):
                    given = functools.partial(taps.Update, *args)
                else:
                    args, kwargs = taps.rereadable(args, kwargs)
                    method = functools.partial(original, optimizer)
                    given = functools.partial(taps.update_in, name, method, args, kwargs)
                _thread.is_in_optimizer = True
                try:
                    run = functools.partial(original, optimizer, *args, **kwargs)
                    return listener.around_update(run, optimizer, given)
                finally:
                    _thread.is_in_optimizer = False
        return original(optimizer, *args, **kwargs)

    return update
