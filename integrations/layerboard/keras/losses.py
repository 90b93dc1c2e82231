"""Each step's own loss and metrics, taken from the epoch's running means that Keras reports."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from layerboard.keras_common.engine import Engine, Totals, when_read
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.losses import is_gradient_norm
from layerboard.session.session import Session
from layerboard.tensors import Pending, Scalar


class _Part(NamedTuple):
    """One execution. `before` and `after` hold each running mean's total and count, in turn."""

    before: Totals
    after: Totals
    logs: Mapping[str, Any]


class Losses:
    def __init__(self, watched: WatchedModel, engine: Engine, session: Session, every: int) -> None:
        """The metrics and the loss's parts are logged on each `every`th step, or with 0 on none."""
        self._watched, self._engine, self._session = watched, engine, session
        self._every, self._next_due = every, 0
        self._others: set[str] = set()
        # For each number in the logs, where its running means are among the totals.
        self._positions: dict[str, list[int]] | None = None
        # Those that have no running mean of their name, and may be one of another.
        self._renamed: set[str] = set()
        self._read_totals: Callable[[], Totals] = lambda: tuple
        self._before: Totals = tuple
        # By the `id` of each mean, its total and count before the first execution.
        self._initial: dict[int, list[float]] = {}
        self._parts: list[_Part] = []

    def before_execution(self) -> None:
        # Read anew each time, as a callback's `evaluate` resets the means.
        self._before = self._read_totals()
        if self._positions is None:
            self._initial = {id(each): self._read(each) for each in self._means()}

    def after_execution(self, logs: Mapping[str, Any]) -> None:
        if self._positions is None:
            self._find(logs)  # Keras 2 makes its metrics during the first step
        self._parts.append(_Part(self._before, self._read_totals(), logs))

    def log(self, step: int) -> None:
        """Log the executions since the last call as `step`. They may still be running."""
        parts, self._parts = self._parts, []
        if is_due := bool(self._every) and step >= self._next_due:
            self._next_due = step + self._every - step % self._every
        values = {
            name: self._value(name, positions, parts)
            for name, positions in (self._positions or {}).items()
            if name not in self._others or (is_due and all(name in each.logs for each in parts))
        }
        self._session.log(step, values, once=True)

    def _value(self, name: str, positions: Sequence[int], parts: Sequence[_Part]) -> Pending:
        engine, is_renamed = self._engine, name in self._renamed
        if positions and not is_renamed:  # what the step returns is then hardly ever needed
            shown = [partial(engine.number, each.logs[name]) for each in parts]
            return when_read(parts[-1].after, partial(_loss, positions, parts, shown, False))
        pending = [_as_pending(engine.scalar(each.logs[name])) for each in parts]
        fetch = partial(_loss, positions, parts, [each.fetch for each in pending], is_renamed)
        totals = when_read(parts[-1].after if positions else tuple, fetch)
        return Pending(lambda: totals.is_ready() and pending[-1].is_ready(), fetch)

    def _find(self, logs: Mapping[str, Any]) -> None:
        names = ["loss"] if "loss" in logs else [each for each in logs if "loss" in each.lower()]
        names += [each for each in logs if is_gradient_norm(each)]
        others = [each for each in logs if self._every and each not in names]
        self._positions = {name: [] for name in names + others if _is_number(logs[name])}
        self._others = self._positions.keys() & others
        means = self._means()
        # Keras 3 has a mean called "loss" even where the step leaves it unused.
        used = {each.name for each in means if self._read(each)[1]}
        # A metric may be a mean that shows something else, as a perplexity does.
        self._renamed = (self._positions.keys() - used) | self._others
        variables: list[Any] = []
        before: list[float] = []
        for name, positions in self._positions.items():
            shown = self._engine.number(logs[name]) if name in self._renamed else math.nan
            for each in means:
                is_named = each.name == name and name not in self._others
                if is_named or _is_mean(shown, *self._read(each)):
                    positions.append(len(variables))
                    variables += [each.total, each.count]
                    before += self._initial.get(id(each), (0.0, 0.0))
        self._before = before.copy
        self._read_totals = self._engine.totals_reader(variables) if variables else lambda: tuple

    def _means(self) -> list[Any]:
        metrics, mean = list(self._watched.model.metrics), self._watched.library.metrics.Mean
        # Keras 3 keeps those that were given to `compile` in one container.
        metrics += [inner for each in metrics for inner in getattr(each, "metrics", ())]
        return list({id(each): each for each in metrics if isinstance(each, mean)}.values())

    def _read(self, mean: Any) -> list[float]:
        engine = self._engine
        return [engine.number(engine.value(each)) for each in (mean.total, mean.count)]


def _as_pending(scalar: Scalar) -> Pending:
    return scalar if isinstance(scalar, Pending) else Pending(lambda: True, lambda: scalar)


def _loss(
    positions: Sequence[int],
    parts: Sequence[_Part],
    shown: Sequence[Callable[[], Any]],
    is_renamed: bool,
) -> float | None:
    """The mean loss of these executions, each of which has `shown` a number in its logs."""
    # A total that is NaN or infinite stays so all epoch, and says nothing of later steps.
    if not all(math.isfinite(parts[0].before()[at]) for at in positions):
        return None
    total = count = 0.0
    for (before, after, _), number in zip(parts, shown, strict=True):
        starts, ends = before(), after()
        if is_renamed:  # two means that started out equal may differ by now
            positions = [at for at in positions if _is_mean(number(), *ends[at : at + 2])]
        if weight := sum(ends[at + 1] - starts[at + 1] for at in positions):
            total += sum(ends[at] - starts[at] for at in positions)
            count += weight
        else:  # the step returns its loss as it is
            total += number()
            count += 1
    return total / count


def _is_mean(value: float, total: float, count: float) -> bool:
    return count > 0 and math.isclose(value, total / count, rel_tol=1e-6)


def _is_number(value: Any) -> bool:
    is_text = "str" in str(getattr(value, "dtype", ""))
    return isinstance(value, Real) or (tuple(getattr(value, "shape", [None])) == () and not is_text)
