"""`tap`, and the list of backends that want to hear of its calls."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Value = TypeVar("_Value")

# It is called on whichever thread taps, with whatever was tapped, and must not raise.
Listener = Callable[[str, Any], None]

_listeners: list[Listener] = []
# A compiler that reads Python code must not come to depend on `_listeners`. Its backend sets this.
is_compiling: Callable[[], bool] = bool


def tap(name: str, tensor: _Value) -> _Value:
    """Log a value from inside a forward pass as `<layer>/<name>`, and return it unchanged.

    The layer is the innermost one that is running. Outside a sampled step it does nothing.

    Example:
        scores = layerboard.tap("scores", queries @ keys.T)

    Raises:
        TypeError: `name` is not a string, or is empty.
    """
    if not isinstance(name, str) or not name:
        raise TypeError('tap takes a name and then a tensor, as in tap("scores", scores)')
    if not is_compiling() and _listeners:
        for listener in tuple(_listeners):
            listener(name, tensor)
    return tensor


def _in_torchscript(name: str, tensor):  # type: ignore[no-untyped-def]
    return tensor


# TorchScript compiles this in its place, and takes what has no annotation for a tensor.
tap.__prepare_scriptable__ = lambda: _in_torchscript  # type: ignore[attr-defined]


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Put around a forward pass that is sampled."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
