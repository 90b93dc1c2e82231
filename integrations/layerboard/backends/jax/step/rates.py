"""The learning rates between samples."""

import contextlib
from collections.abc import Mapping
from typing import Any

from jax.tree_util import tree_flatten_with_path

from layerboard.backends.jax.meter import to_scalar
from layerboard.backends.jax.step import internals, trees
from layerboard.model.arrays import Array
from layerboard.tensors import Scalar

_INJECTED = ("hyperparams", "learning_rate")


class Rates:
    """A replay works them out ahead. One that the user can set is read from the state."""

    def __init__(self) -> None:
        self._ahead: dict[str, Array] = {}
        self._steps = range(0)
        self._injected_at: trees.Keys | None = None

    def set(self, step: int, ahead: dict[str, Array]) -> None:
        """Each from this step on, as far as it is known."""
        self._ahead, self._injected_at = ahead, None
        self._steps = range(step, step + max(map(len, ahead.values()), default=0))

    def look_into(self, state: Any) -> None:
        """Call after a sampled step, for a lone rate that `inject_hyperparams` holds."""
        if len(self._ahead) == len(self._steps) == 1:
            objects = internals.nnx_types("Variable")
            leaves = tree_flatten_with_path(state, lambda each: isinstance(each, objects))[0]
            found = [keys for keys, _ in leaves if trees.path_of(keys)[-2:] == _INJECTED]
            self._injected_at = found[0] if len(found) == 1 else None

    def ahead(self, step: int) -> dict[str, float]:
        if step not in self._steps:
            return {}
        at = step - self._steps.start
        return {name: each.item(min(at, len(each) - 1)) for name, each in self._ahead.items()}

    def used_by(self, step: int, state: Any) -> Mapping[str, Scalar]:
        """Of the step that has just been called. This does not wait for the device."""
        if self._injected_at is not None:
            with contextlib.suppress(LookupError):  # this call may pass the state another way
                rate = trees.part_at(state, self._injected_at)
                rate = rate if trees.is_array(rate) else internals.value_of(rate)
                if (scalar := to_scalar(rate)) is not None:
                    return dict.fromkeys(self._ahead, scalar)
        return self.ahead(step)
