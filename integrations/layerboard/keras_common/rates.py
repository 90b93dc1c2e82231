"""The learning rates of every step, mostly without asking the device."""

from collections.abc import Callable
from typing import Any

from layerboard.keras_common.engine import Engine
from layerboard.keras_common.optimizers import micro_batches_of, unwrapped
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.names import numbered
from layerboard.tensors import Scalar

# A schedule is worked out for so many iterations at a time.
_AHEAD = 256


def rate_of(optimizer: Any, watched: WatchedModel, engine: Engine) -> float | None:
    """That of its next update. This waits for the device."""
    with engine.reading(optimizer):
        rate = rate_tensor_of(optimizer, watched)
        return None if rate is None else engine.number(rate)


def rate_tensor_of(optimizer: Any, watched: WatchedModel) -> Any:
    if not watched.is_keras_2:
        return optimizer.learning_rate
    rate = watched.internals.learning_rate_of(optimizer)
    return rate(optimizer.iterations) if callable(rate) else rate


class Rates:
    """Variables are copied, and a lone optimizer's schedule is worked out ahead.

    Any other rate is known only at samples: a function may give anything, and one of several
    optimizers may be applied any number of times in a step.
    """

    def __init__(self, watched: WatchedModel, engine: Engine) -> None:
        self._watched, self._engine = watched, engine
        self._optimizers = list(map(unwrapped, watched.optimizers.all))
        self.names = numbered(type(each).__name__ for each in self._optimizers)
        self._sources: list[Any] = []
        self._copiers: dict[str, Callable[[], Scalar]] = {}
        self._tabulate: Callable[[range], list[float]] | None = None
        self._table: dict[int, float] = {}
        # How far the schedule's iterations are ahead of the batches.
        self._lead = 0
        self._latest: dict[str, Scalar] = {}

    @property
    def are_known_ahead(self) -> bool:
        return self._tabulate is not None

    def read(self, batch: int, is_sampled: bool) -> None:
        """Call before an execution, which begins with this batch of the run."""
        engine, internals = self._engine, self._watched.internals
        sources = [internals.learning_rate_of(each) for each in self._optimizers]
        if list(map(id, sources)) != list(map(id, self._sources)):
            self._follow(sources)
            is_sampled = True
        if self._copiers:
            self._latest = self.copied()
        elif self._tabulate and is_sampled:
            optimizer = self._optimizers[0]
            with engine.reading(optimizer):
                counter = None
                if micro_batches_of(optimizer) > 1:
                    counter = internals.micro_batch_counter(optimizer)
                done = engine.number(optimizer.iterations if counter is None else counter)
            self._lead = int(done) - batch
        elif not self._tabulate:
            read = self._optimizers if is_sampled else ()
            rates = zip(self.names, (rate_of(e, self._watched, engine) for e in read), strict=False)
            self._latest = {name: rate for name, rate in rates if rate is not None}

    def copied(self) -> dict[str, Scalar]:
        """The rates as they are now, if they are variables, which anyone may assign to."""
        return {name: copy() for name, copy in self._copiers.items()}

    def used_by(self, batch: int) -> dict[str, Scalar]:
        """For a batch of the execution that has just run."""
        if self._tabulate is None:
            return self._latest
        if (iteration := batch + self._lead) not in self._table:
            ahead = range(iteration, iteration + _AHEAD)
            try:
                self._table = dict(zip(ahead, self._tabulate(ahead), strict=True))
            except Exception:  # it cannot be traced, so it is left to the samples
                self._tabulate = None
                return {}
        return {self.names[0]: self._table[iteration]}

    def _follow(self, sources: list[Any]) -> None:
        self._sources, self._table, self._copiers, self._tabulate = sources, {}, {}, None
        schedule = self._watched.library.optimizers.schedules.LearningRateSchedule
        if all(hasattr(each, "assign") for each in sources):
            self._copiers = dict(
                zip(self.names, map(self._engine.scalar_reader, sources), strict=True)
            )
        elif len(sources) == 1 and isinstance(sources[0], schedule):
            self._tabulate = self._engine.tabulator(sources[0])
