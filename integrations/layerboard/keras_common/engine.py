"""`Engine`: how one Keras backend runs a training step, and how to capture one.

One call of Keras's `train_function` is an execution, which trains on `steps_per_execution` batches.
An eager step is tapped as it runs. A compiled one is never touched, as recompiling it would change
its rounding and its random streams: the batch is replayed beforehand, and the replay is undone.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from layerboard.keras_common.capture import Captured
from layerboard.keras_common.inventory import dtype_name
from layerboard.keras_common.outputs import Padded
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import TensorGraph
from layerboard.session.ranks import Ranks
from layerboard.session.sample import Meter
from layerboard.stats.reading import Reading
from layerboard.tensors import Pending, Scalar, as_scalar

Arguments = tuple[Any, ...]
Replay = Callable[[Any], Captured]
# Returns numbers that were copied earlier. Only this call waits for the device, and one that may
# have to wait also has `is_ready`.
Totals = Callable[[], Sequence[float]]


@dataclass
class Arriving:
    """`Totals` that are on their way from a device."""

    is_ready: Callable[[], bool]
    fetch: Totals

    def __call__(self) -> Sequence[float]:
        return self.fetch()


class Engine:
    meter: Meter
    # Whether taps see the real step.
    eager: bool
    ranks = Ranks()
    replicas = 1
    # Whether `take` costs so little that it may be used just to count batches.
    takes_cheaply = False
    # What a step raises when the data has run out, after which `fit` goes on.
    end_of_data: tuple[type[Exception], ...] = (StopIteration,)
    # What a graph raises when it fails, after which the optimizer's counter alone may have moved.
    graph_errors: tuple[type[Exception], ...] = ()

    def __init__(self, watched: WatchedModel) -> None:
        self._watched, self._model = watched, watched.model

    def can_take(self) -> bool:
        """Whether `take` knows how this release of Keras passes batches."""
        return True

    def may_communicate(self) -> bool:
        """False if taking a batch would be a collective that some process does not join."""
        return True

    def split(self, arguments: Arguments) -> Sequence[Arguments]:
        """One execution as several, where that makes no difference to training."""
        return (arguments,)

    def steps_per_execution(self) -> int:
        """The most batches in the next execution."""
        return int(self._model.steps_per_execution)

    def enter(self, arguments: Arguments) -> None:
        """An execution is about to run."""

    def leave(self, result: Any) -> Any:
        """An execution has run. Returns its logs."""
        return result

    def release(self) -> None:
        """Keras is about to get the result, and may change the model's state."""

    def store_state(self) -> None:
        """Put an execution's result in the model's variables, before Keras has that result."""

    def sync_variables(self) -> None:
        """Bring the model's variables up to date, where Keras does so only after an epoch."""

    def untraced(self) -> AbstractContextManager[object]:
        """A context that keeps our work out of any function that is being traced."""
        return contextlib.nullcontext()

    def take(self, arguments: Arguments) -> tuple[list[Any], Arguments]:
        """The batches of an execution, and arguments that give Keras those same batches."""
        raise NotImplementedError

    def build(self, batch: Any, arguments: Arguments) -> None:
        """Have the model make its weights, if it leaves that to the first step."""

    def graph(self) -> TensorGraph:
        """For the tensors of an eager step."""
        raise NotImplementedError

    def replaying(self, runs_optimizer: bool) -> AbstractContextManager[Replay]:
        """A context that replays batches, and undoes it all at its end.

        If `runs_optimizer`, `value` gives the updated weights after each replay.
        """
        raise NotImplementedError

    def value(self, variable: Any) -> Any:
        """A variable's tensor at this point in training."""
        return variable.value

    def readable(self, value: Any) -> Any:
        """A dense tensor, in the form that is cheapest to slice. None for anything else."""
        raise NotImplementedError

    def measure(self, value: Any, unit_axis: int | None = None) -> Reading:
        """Of a tensor, or of what is not padding in a `Padded` one."""
        if type(value) is Padded:
            tensor, mask = map(self.readable, value)
            value = value.tensor
            if tensor is not None and _is_mask_over(mask, tensor):
                rows = self._selected(tensor, mask)
                if rows.shape[0]:
                    value, unit_axis = rows, None if unit_axis is None else len(rows.shape) - 1
        return self.meter.measure(value, unit_axis)

    def totals_reader(self, variables: Sequence[Any]) -> Callable[[], Totals]:
        """A function, cheap enough for every step, that copies these scalar variables' values."""
        raise NotImplementedError

    def scalar_reader(self, variable: Any) -> Callable[[], Scalar]:
        """As `totals_reader`, for one variable."""
        copy = self.totals_reader([variable])

        def read() -> Scalar:
            totals = copy()
            is_arriving = hasattr(totals, "is_ready")
            return when_read(totals, lambda: totals()[0]) if is_arriving else totals()[0]

        return read

    def tabulator(self, schedule: Callable[[Any], Any]) -> Callable[[range], list[float]]:
        """A function that gives a schedule's rates for these iterations, off the accelerator."""
        library = self._watched.library

        def rates(iterations: range) -> list[float]:
            with library.device("cpu"):
                return [self.number(schedule(library.ops.convert_to_tensor(n))) for n in iterations]

        return rates

    def number(self, value: Any) -> float:
        """The value of a scalar tensor or variable."""
        raise NotImplementedError

    def scalar(self, value: Any) -> Scalar:
        """As `number`, but without waiting for a device."""
        return as_scalar(value, "a step's result")

    def total_norm(self, gradients: Sequence[Any]) -> Any:
        raise NotImplementedError

    def with_rows_summed(self, norm: Any, sparse: Sequence[Any]) -> Any:
        """A norm that has taken the values of these sparse gradients as they are, put right."""
        raise NotImplementedError

    def has_value(self, tensor: Any) -> bool:
        """False for one that is only being traced."""
        return True

    def reading(self, optimizer: Any) -> AbstractContextManager[object]:
        """A context in which the optimizer's own properties are up to date."""
        return contextlib.nullcontext()

    def _selected(self, tensor: Any, mask: Any) -> Any:
        return tensor[mask]

    def _warn_of_side_effects(self, which: str) -> None:
        self._watched.notices.warn(
            f"the step has {which}, which happen twice on each sampled step, as it is replayed. "
            "To avoid that, pass replay=False."
        )


def when_read(totals: Totals, fetch: Callable[[], float | None]) -> Pending:
    """A number that follows from totals."""
    return Pending(getattr(totals, "is_ready", lambda: True), fetch)


def _is_mask_over(mask: Any, tensor: Any) -> bool:
    if mask is None or dtype_name(mask.dtype) != "bool":
        return False
    return 0 < len(mask.shape) < len(tensor.shape) and all(
        map(operator.eq, mask.shape, tensor.shape)
    )
