"""Taps: wrappers around layers and optimizers, which are in place for the length of one step."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from layerboard.backends import patches
from layerboard.backends.tensorflow.internals import unconverted

Method = Callable[..., Any]


class Update(NamedTuple):
    """The arguments of an optimizer. `state` holds its variables' values in a stateless call."""

    gradients: Sequence[Any]
    # None stands for those that the optimizer was built for.
    variables: Sequence[Any] | None
    state: Sequence[Any] | None = None


class LossArguments(NamedTuple):
    y_true: Any
    y_pred: Any
    sample_weight: Any = None


class Listener:
    """It ignores what a subclass does not answer."""

    # If not, the optimizer is skipped.
    runs_optimizer = True

    def enter_layer(self, layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Returns whether `leave_layer` is to be called."""
        return False

    def leave_layer(self, outputs: Any) -> None:
        """`outputs` is None if the layer has raised."""

    def after_loss(self, loss: Any, arguments: Callable[[], LossArguments], value: Any) -> None:
        pass

    def before_update(self, optimizer: Any, update: Callable[[], Update]) -> None:
        pass


class _Thread(threading.local):
    """Replicas run in threads of their own. So do data loaders, whose layers are not logged."""

    # Those of every `Board`.
    listeners: tuple[Listener, ...] = ()
    is_in_optimizer = False
    is_in_loss = False
    # By the id of a function's owner and its name.
    handlers: Mapping[tuple[int, str], tuple[Method, ...]] = {}
    replace_outputs: Callable[[Any], Any] | None = None


_thread = _Thread()


@contextlib.contextmanager
def tapping(
    listeners: Sequence[Listener], library: Any, optimizers: Sequence[Any]
) -> Iterator[None]:
    """Tell `listeners` of this thread's calls of layers, of losses and of `optimizers`.

    Layers are tapped on their base class, which reaches those that are made during the step and
    leaves each layer's own attributes, which Keras tracks and saves, alone.
    """
    layer_class = library.layers.Layer
    is_keras_3 = hasattr(layer_class, "stateless_call")
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(layer_class, "__call__", tap_layer))
        stack.enter_context(patched(library.losses.Loss, "__call__", _tap_loss))
        if is_keras_3:
            tap = partial(tap_layer, stateless=True)
            stack.enter_context(patched(layer_class, "stateless_call", tap))
        for optimizer in optimizers:
            for name in ("apply", "stateless_apply") if is_keras_3 else ("apply_gradients",):
                tap = partial(_tap_optimizer, optimizer=optimizer, name=name)
                stack.enter_context(patched(optimizer, name, tap))
        stack.callback(setattr, _thread, "listeners", _thread.listeners)
        _thread.listeners += tuple(listeners)
        yield


def patched(
    owner: Any, name: str, wrap: Callable[[Method], Method]
) -> AbstractContextManager[None]:
    """Wrap a method, in a way that AutoGraph leaves alone."""
    return patches.patched(owner, name, lambda original: unconverted(wrap(original)))


def replaced(owner: Any, name: str, replacement: Method) -> AbstractContextManager[None]:
    """Replace a function, but only for this thread and those that are being tapped."""
    thread = threading.current_thread()

    def wrap(original: Method) -> Method:
        def chosen(*args: Any, **kwargs: Any) -> Any:
            is_ours = _thread.listeners or threading.current_thread() is thread
            return (replacement if is_ours else original)(*args, **kwargs)

        return chosen

    return patched(owner, name, wrap)


@contextlib.contextmanager
def around(owner: Any, name: str, handler: Method) -> Iterator[None]:
    """Have this thread's calls of a function go to `handler(function, *args, **kwargs)`."""
    key, before = (id(owner), name), _thread.handlers

    def wrap(original: Method) -> Method:
        return lambda *args, **kwargs: handled(owner, name, original)(*args, **kwargs)

    with patched(owner, name, wrap):
        _thread.handlers = {**before, key: (*before.get(key, ()), handler)}
        try:
            yield
        finally:
            _thread.handlers = before


def handled(owner: Any, name: str, function: Method) -> Method:
    """With this thread's handlers around it. Any other patch of such a function must call this."""
    for each in _thread.handlers.get((id(owner), name), ()):
        function = partial(each, function)
    return function


@contextlib.contextmanager
def replacing_outputs(library: Any, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Have Keras 3's layers return what `replace` makes of their outputs, in this thread."""

    def call(original: Method, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(operation, *args, **kwargs)
        return replace(outputs) if isinstance(operation, library.Layer) else outputs

    # Below `Layer.__call__`, so that an activity regularizer gets the replacement too.
    with around(library.Operation, "__call__", call):
        _thread.replace_outputs = replace
        try:
            yield
        finally:
            _thread.replace_outputs = None


def tap_layer(original: Method, stateless: bool = False) -> Method:
    def tapped(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A stateless call takes and returns the layer's variables too.
        inputs, outputs = args[2:] if stateless else args, None
        entered = [each for each in _thread.listeners if each.enter_layer(layer, inputs, kwargs)]
        try:
            result = original(layer, *args, **kwargs)
            if stateless and _thread.replace_outputs:
                result = (_thread.replace_outputs(result[0]), *result[1:])
            outputs = result[0] if stateless else result
            return result
        finally:
            for listener in entered:
                listener.leave_layer(outputs)

    return tapped


def _tap_loss(original: Method) -> Method:
    def tapped(loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_in_loss:  # the outer loss may mask or weigh this one in any way
            return original(loss, *args, **kwargs)
        _thread.is_in_loss = True
        try:
            value = original(loss, *args, **kwargs)
        finally:
            _thread.is_in_loss = False
        for listener in _thread.listeners:
            listener.after_loss(loss, partial(LossArguments, *args, **kwargs), value)
        return value

    return tapped


def _tap_optimizer(original: Method, optimizer: Any, name: str) -> Method:
    def tapped(*args: Any, **kwargs: Any) -> Any:
        if _thread.is_in_optimizer:  # one of its methods has called another
            return original(*args, **kwargs)
        args, kwargs = rereadable(args, kwargs)
        for listener in _thread.listeners:
            listener.before_update(optimizer, partial(update_in, name, original, args, kwargs))
        if not all(listener.runs_optimizer for listener in _thread.listeners):
            return None
        _thread.is_in_optimizer = True
        try:
            return original(*args, **kwargs)
        finally:
            _thread.is_in_optimizer = False

    return tapped


def rereadable(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    return tuple(map(_listed, args)), {key: _listed(each) for key, each in kwargs.items()}


def _listed(argument: Any) -> Any:
    """An iterator, such as a `zip` of gradients and variables, can be read only once."""
    return list(argument) if hasattr(argument, "__next__") else argument


def update_in(name: str, method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Update:
    first, *others = inspect.signature(method).bind(*args, **kwargs).args
    if name == "apply_gradients":
        return Update([pair[0] for pair in first], [pair[1] for pair in first])
    if name == "stateless_apply":
        return Update(others[0], None, first)
    return Update(first, others[0] if others else kwargs.get("trainable_variables"))
