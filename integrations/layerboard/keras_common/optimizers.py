"""Finding a model's optimizers, and what their settings mean for the gradients."""

from collections.abc import Sequence
from typing import Any

from layerboard.keras_common.internals import held_by

_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside a loss scaler."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def micro_batches_of(optimizer: Any) -> int:
    return getattr(unwrapped(optimizer), "gradient_accumulation_steps", None) or 1


def optimizers_of(layers: Sequence[Any], has_stock_step: bool, is_keras_2: bool) -> list[Any]:
    """Those that a model holds. `layers` starts with the model."""
    compiled = getattr(layers[0], "optimizer", None)
    held = [compiled] if has_stock_step else [compiled, *(x for y in layers for x in held_by(y))]
    method = "apply_gradients" if is_keras_2 else "stateless_apply"
    found = {id(each): each for each in held if hasattr(type(each), method)}
    listed = list(found.values())
    if len(found) > 1 and type(unwrapped(compiled)).__name__ == "RMSprop":
        # What a bare `super().compile()` leaves, in a model that brings optimizers of its own.
        listed.append(listed.pop(0))
    return listed


class Optimizers:
    def __init__(self, optimizers: Sequence[Any], has_stock_step: bool, is_keras_2: bool) -> None:
        self.all, self._is_keras_2 = list(optimizers), is_keras_2
        # The one whose learning rate, loss scale and accumulation are the run's.
        self.first: Any = self.all[0] if self.all else None
        inner = unwrapped(self.first)
        self.scales_dynamically = inner is not self.first and getattr(self.first, "dynamic", True)
        # A step of the user's own may have clipped before it called the optimizer.
        clips = any(getattr(inner, name, None) for name in _CLIPPING)
        self.clipping = "before" if has_stock_step or clips else "after"

    def gets_scaled_gradients(self, optimizer: Any) -> bool:
        """Keras 2 unscales them before it calls the optimizer."""
        return not self._is_keras_2 and self.scales(optimizer)

    @staticmethod
    def scales(optimizer: Any) -> bool:
        fixed = getattr(optimizer, "loss_scale_factor", None)
        return unwrapped(optimizer) is not optimizer or fixed is not None
