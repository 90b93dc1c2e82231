"""Following the loss of every step, without waiting for the device."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from layerboard.backends.jax.step import internals, trees
from layerboard.backends.jax.step.norms import keys_of_named_norm
from layerboard.backends.jax.step.trees import number_of
from layerboard.tensors import Pending, Scalar

# Of a float32 total, a smaller part is mostly rounding.
_LEAST_SHARE = 2**-16


class Losses:
    """It is a result of the step, or what an NNX metric gains in it, or else a replay's."""

    def __init__(self) -> None:
        # Where the result has it, and where the arguments have the metric.
        self.keys: trees.Keys | None = None
        self._metric_keys: trees.Keys | None = None
        self._is_scaled = False
        self._totals: Sequence[Any] = ()
        # Of this step's micro-batches.
        self._parts: list[Pending] = []

    def begin(self, arguments: trees.Arguments) -> None:
        self._metric_keys, self._parts = trees.keys_of_loss_metric(arguments), []
        self._is_scaled = bool(trees.nodes_named(arguments, "DynamicScale"))

    def find_by_name(self, scalars: Iterable[trees.Keys]) -> None:
        """Among what the step returns, where no replay has shown which is the loss."""
        self.keys = trees.keys_of_loss([x for x in scalars if keys_of_named_norm([x]) is None])

    def before_call(self, arguments: trees.Arguments) -> None:
        self._totals = self._totals_in(arguments)

    def after_call(self, arguments: trees.Arguments, result: Any, replayed: Any) -> None:
        replayed = None if self._is_scaled else replayed
        if self.keys is not None:
            loss = trees.part_at(result, self.keys)
            self._parts.append(Pending(partial(trees.is_ready, loss), partial(number_of, loss)))
        elif self._totals:
            totals = self._totals_in(arguments)
            gain = partial(_gain, self._totals, totals, replayed)
            self._parts.append(Pending(partial(trees.is_ready, totals[0]), gain))
        elif replayed is not None:
            self._parts.append(Pending(lambda: True, partial(number_of, replayed)))

    def take(self) -> Scalar | None:
        """That of the step which has just ended."""
        parts, self._parts = self._parts, []
        if not parts:
            return None
        fetch = parts[0].fetch if len(parts) == 1 else partial(_mean, parts)
        return fetch() if parts[-1].is_ready() else Pending(parts[-1].is_ready, fetch)

    def _totals_in(self, arguments: trees.Arguments) -> Sequence[Any]:
        if self.keys is not None or self._metric_keys is None:
            return ()
        try:
            metric = trees.part_at(arguments, self._metric_keys)
            return internals.value_of(metric.total), internals.value_of(metric.count)
        except (LookupError, AttributeError):  # this call has none, or passes it another way
            return ()


def _gain(before: Sequence[Any], after: Sequence[Any], replayed: Any) -> float | None:
    if not any(map(trees.is_deleted, (*before, *after))):
        (total, count), (new_total, new_count) = map(number_of, before), map(number_of, after)
        is_rounding = abs(new_total - total) < _LEAST_SHARE * abs(total)
        if new_count > count and np.isfinite(total) and not is_rounding:
            return (new_total - total) / (new_count - count)
    return None if replayed is None else number_of(replayed)


def _mean(parts: Sequence[Pending]) -> float | None:
    known = [number for each in parts if (number := each.fetch()) is not None]
    return sum(known) / len(known) if known else None
