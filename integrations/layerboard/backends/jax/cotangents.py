"""Seeing the gradient of an intermediate array, in a function that is differentiated by others."""

from collections.abc import Callable
from typing import Any

from layerboard.backends.jax.internals import identity_primitive


class Mark:
    """Calls its `receivers` with the gradient of an array, in the trace of the backward pass."""

    def __init__(self) -> None:
        self.receivers: list[Callable[[Any], None]] = []

    def on(self, array: Any) -> Any:
        """The same values, to be used in the place of `array`."""
        return _identity.bind(array, mark=self)


def _received(cotangent: Any, mark: Mark) -> Any:
    for receive in mark.receivers:
        receive(cotangent)
    return cotangent


_identity = identity_primitive("layerboard_cotangent", lambda x, mark: mark.on(x), _received)
