"""Seeing the gradient of an intermediate array, in a function that is differentiated by others."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class Mark:
    """Calls its `receivers` with the gradient of an array, in the trace of the backward pass."""

    def __init__(self) -> None:
        self.receivers: list[Callable[[Any], None]] = []

    def on(self, array: Any) -> Any:
        """The same values, to be used in the place of `array`."""
        return _identity.bind(array, mark=self)


def _transpose(cotangent: Any, _: object, *, mark: Mark) -> list[Any]:
    for receive in mark.receivers:
        receive(cotangent)
    return [cotangent]


# Unlike a `custom_vjp`, a linear primitive also allows forward mode and higher derivatives.
_identity = Primitive("layerboard_mark")
_identity.def_impl(lambda array, mark: array)
_identity.def_abstract_eval(lambda array, mark: array)
ad.deflinear2(_identity, _transpose)
batching.defvectorized(_identity)
mlir.register_lowering(_identity, lambda _, array, mark: [array])
