"""JAX: the step is a pure function, so a replay needs no copy and nothing has to be undone."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.extend.core
import numpy as np

from layerboard.backends.jax.graph import JaxprGraph
from layerboard.backends.jax.internals import trace_of
from layerboard.backends.jax.meter import Meter, sliceable
from layerboard.backends.jax.ranks import JaxRanks
from layerboard.backends.jax.replay import without_side_effects
from layerboard.keras_common.capture import Capture, Captured
from layerboard.keras_common.engine import Arguments, Engine, Replay, Totals, when_read
from layerboard.keras_common.internals import synced
from layerboard.keras_common.taps import replaced
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import TensorGraph
from layerboard.tensors import Scalar

# The next step consumes the state's buffers, so what is read later has to be a copy.
_copied = jax.jit(lambda *scalars: jax.numpy.stack(scalars))


class JaxEngine(Engine):
    takes_cheaply = True

    def __init__(self, watched: WatchedModel) -> None:
        super().__init__(watched)
        model = self._model
        self.meter = Meter()
        is_eager = bool(model.run_eagerly or not model.jit_compile)
        # Marking the outputs for their gradients could change how the real step rounds.
        self.eager = is_eager and not watched.wants_output_gradients
        self.ranks = JaxRanks()
        groups = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        )
        # While `fit` runs, the variables are empty and their values are in a tuple of its own.
        self._slots = {
            id(variable): (group, index)
            for group, variables in enumerate(groups)
            for index, variable in enumerate(variables)
        }
        self._state: Any = None
        self._replay_step = (
            self._eager_replay if is_eager else jax.jit(self._traced_replay, static_argnums=2)
        )

    def can_take(self) -> bool:
        single = self.steps_per_execution() == 1
        return single or self._watched.internals.stacks_batches() is not None

    def enter(self, arguments: Arguments) -> None:
        self._state = arguments[0]

    def leave(self, result: Any) -> Any:
        logs, self._state = result
        return logs

    def release(self) -> None:
        self._state = None

    def store_state(self) -> None:
        self._watched.internals.store_jax_state(self._model, self._state)

    def sync_variables(self) -> None:
        synced(self._model, self._watched.library.callbacks.Callback)

    def take(self, arguments: Arguments) -> tuple[list[Any], Arguments]:
        state, iterator = arguments
        stacked = self.steps_per_execution() > 1 and self._watched.internals.stacks_batches()
        items = list(itertools.islice(iterator, 1 if stacked else self.steps_per_execution()))
        batches: Any = _Unstacked(items[0]) if stacked and items else items
        return batches, (state, iter(items))

    def graph(self) -> TensorGraph:
        return JaxprGraph(None)

    @contextlib.contextmanager
    def replaying(self, runs_optimizer: bool) -> Iterator[Replay]:
        def replay(batch: Any) -> Captured:
            captured: Captured
            captured, state = self._replay_step(self._state, batch, runs_optimizer)
            self._state = state or self._state
            return captured

        real = self._state
        try:
            yield replay
        finally:
            self._state = real

    def value(self, variable: Any) -> Any:
        slot = self._slots.get(id(variable))
        return self._state[slot[0]][slot[1]] if slot and self._state else variable.value

    def readable(self, value: Any) -> Any:
        if not isinstance(value, jax.Array):
            return value if isinstance(value, np.ndarray) else None
        if not (value.is_fully_addressable and isinstance(value.dtype, np.dtype)):  # or a key
            return None
        return sliceable(value)

    def totals_reader(self, variables: Sequence[Any]) -> Callable[[], Totals]:
        copied: list[Any] = [None] * len(variables)
        latest: Totals = tuple

        def totals() -> Totals:
            nonlocal copied, latest
            values = [self.value(each) for each in variables]
            if any(map(operator.is_not, values, copied)):
                if isinstance(latest, _Fetched):
                    latest.is_superseded = True
                copied, latest = values, _Fetched(_copied(*values))
            return latest

        return totals

    def tabulator(self, schedule: Callable[[Any], Any]) -> Callable[[range], list[float]]:
        mapped, cpu = jax.jit(jax.vmap(schedule)), jax.local_devices(backend="cpu")[0]
        return lambda steps: np.asarray(
            mapped(jax.device_put(np.array(steps, np.int32), cpu))
        ).tolist()

    @staticmethod
    def number(value: Any) -> float:
        return float(np.asarray(getattr(value, "value", value)))

    def scalar(self, value: Any) -> Scalar:
        # A step's results are not donated, so they need no copy.
        return when_read(value, partial(self.number, value))

    def has_value(self, tensor: Any) -> bool:
        return not isinstance(tensor, jax.core.Tracer)

    def reading(self, optimizer: Any) -> AbstractContextManager[object]:
        scalars = [(each, self.value(each)) for each in optimizer.variables if not each.shape]
        scope: AbstractContextManager[object] = self._watched.library.StatelessScope(scalars)
        return scope

    def _selected(self, tensor: Any, mask: Any) -> Any:
        """On the host, as a device would compile anew for each number of rows."""
        return np.asarray(tensor)[np.asarray(mask)]

    def _eager_replay(self, state: Any, batch: Any, runs_optimizer: bool) -> tuple[Captured, Any]:
        capture = Capture(self._watched, self.graph())
        with capture.tapping(), _without_rematerialization(self._watched.library.Layer):
            _, state = self._model.train_step(state, batch)
        self._watched.flow = self._watched.flow or capture.flow()
        return capture.captured, state if runs_optimizer else None

    def _traced_replay(self, state: Any, batch: Any, runs_optimizer: bool) -> tuple[Captured, Any]:
        """The compiler drops the optimizer, unless the new state is returned."""
        traced: list[tuple[Capture, JaxprGraph]] = []

        def step(state: Any, batch: Any) -> Any:
            graph = JaxprGraph(trace_of(jax.tree.leaves(state)[0]))
            capture = Capture(self._watched, graph)
            traced.append((capture, graph))
            with capture.tapping(), _without_rematerialization(self._watched.library.Layer):
                _, state = self._model.train_step(state, batch)
            return graph.marked, capture.raw_gradients, capture.captured, state

        jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(state, batch)
        as_returned = partial(jax.tree.unflatten, jax.tree.structure(shapes))
        marked, raw, _, _ = as_returned(jaxpr.jaxpr.outvars)
        pure, has_side_effects = without_side_effects(jaxpr)
        if has_side_effects:
            self._warn_of_side_effects("callbacks with a result, or inside a loop, branch or jit")
        results = jax.extend.core.jaxpr_as_fun(pure)(*jax.tree.leaves((state, batch)))
        _, _, captured, state = as_returned(results)

        ((capture, graph),) = traced
        graph.read(jaxpr.jaxpr, marked)
        self._watched.flow = self._watched.flow or capture.flow()
        # JAX gives zeros, not None, for a parameter that the loss does not depend on.
        captured.gradients.update({key: None for key, each in raw.items() if graph.is_zero(each)})
        return captured, state if runs_optimizer else None


def _without_rematerialization(layer_class: type) -> AbstractContextManager[None]:
    """No value can leave `jax.checkpoint`, and a replay keeps every output anyway."""
    if not hasattr(layer_class, "rematerialized_call"):
        return contextlib.nullcontext()
    return replaced(layer_class, "rematerialized_call", lambda layer, call, /, *_, **__: call)


class _Fetched:
    """An array's values, which are fetched once, when they are first asked for."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._values: list[float] | None = None
        self._is_on_host, self.is_superseded = jax.default_backend() == "cpu", False
        if not self._is_on_host:
            array.copy_to_host_async()

    def is_ready(self) -> bool:
        """A CPU is read one step behind, so that its samples do not depend on the clock."""
        return self.is_superseded if self._is_on_host else bool(self._array.is_ready())

    def __call__(self) -> Sequence[float]:
        if self._values is None:
            self._values = np.asarray(self._array).tolist()
        return self._values


class _Unstacked(Sequence[Any]):
    """The batches of one execution, which are cut out of their stack only if they are used."""

    def __init__(self, item: Any) -> None:
        self._item = item
        self._listed = isinstance(item, list) and type(item) is not list

    def __len__(self) -> int:
        return len(self._item if self._listed else jax.tree.leaves(self._item)[0])

    def __getitem__(self, index: Any) -> Any:
        if index >= len(self):
            raise IndexError(index)
        return self._item[index] if self._listed else jax.tree.map(lambda x: x[index], self._item)
