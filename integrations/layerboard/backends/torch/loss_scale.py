"""Finding the loss scale of a step, without which the gradient's norm would be far too large."""

import gc
import math
import weakref
from collections.abc import Callable
from functools import cached_property

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from layerboard.backends.torch import internals
from layerboard.backends.torch.backward import gradient_norms
from layerboard.backends.torch.inventory import Weight
from layerboard.notices import Notices

# Averaging micro-batches by hand seldom divides a gradient by this much. Loss scalers do.
_LARGE_DIVISOR = 64


class LossScale:
    """`scaler` is a trainer's own. In a user's loop, the call stack shows it."""

    def __init__(self, notices: Notices, scaler: GradScaler | None = None) -> None:
        self.was_seen = False
        self._notices, self._scaler = notices, scaler
        # False if the latest look found no scaler, and True if one seems at work all the same.
        self.may_exist, self.is_unknown = True, False
        self._found: Callable[[], GradScaler | None] | None = None

    def of(self, optimizer: Optimizer) -> float | None:
        """Call from inside the optimizer's step."""
        scaler = self._find()
        scale = scaler.get_scale() if scaler and scaler.is_enabled() else None
        if scale is None and (fused := getattr(optimizer, "grad_scale", None)) is not None:
            scale = float(fused)
        self.was_seen |= scale is not None
        return scale

    def without_waiting(self) -> Tensor | None:
        """As `of`, for a step that is not sampled."""
        scaler = self._found() if self._found else self._find()
        return internals.scale_of(scaler) if scaler else None

    def is_hidden(self, early: dict[int, Tensor], weights: list[Weight]) -> bool:
        """Whether the norms from the end of the backward pass carry a scale that `of` missed.

        Clipping shrinks a gradient too, but not by a power of two, and it needs no `GradScaler`.
        """
        if self.is_unknown:
            return True
        last = next(each for each in reversed(weights) if id(each.tensor) in early)
        now = float(gradient_norms([last]).get(id(last.tensor), 0.0))
        divisor = float(early[id(last.tensor)]) / now if now > 0 else 1.0
        if not 1.5 < divisor < math.inf:
            return False
        is_power = math.isclose(divisor, 2 ** round(math.log2(divisor)), rel_tol=1e-5)
        is_large = divisor > 0.99 * _LARGE_DIVISOR
        if (is_power and is_large) or ((is_power or is_large) and self._a_scaler_exists):
            self.is_unknown = self.was_seen = True
            self._notices.warn(
                f"the gradients shrank {divisor:,.0f} times between backward() and the update, as "
                "under a loss scaler, but none was found. So layerboard/gradient_norm is read at "
                "the update, after any clipping, and any activation_gradients are left out. With a "
                "GradScaler, call scaler.step(optimizer)."
            )
        return self.is_unknown

    def _find(self) -> GradScaler | None:
        scaler = self._scaler or internals.stepping_scaler()
        self.may_exist = scaler is not None and scaler.is_enabled()
        self._found = weakref.ref(scaler) if scaler else None
        return scaler

    @cached_property
    def _a_scaler_exists(self) -> bool:
        """Slow, as it goes through every object, so it is asked once and only on suspicion."""
        users = gc.get_referrers(GradScaler, *GradScaler.__subclasses__())
        return any(issubclass(type(each), GradScaler) and each.is_enabled() for each in users)
