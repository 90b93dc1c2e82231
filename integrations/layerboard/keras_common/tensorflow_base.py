"""What every engine on TensorFlow does alike: reading variables, and undoing a replay."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from layerboard.backends.tensorflow.graph import OperationGraph
from layerboard.backends.tensorflow.meter import Meter, sliceable, to_numpy, total_norm
from layerboard.backends.tensorflow.ranks import StrategyRanks
from layerboard.backends.tensorflow.replay import Saver, only_read_by
from layerboard.backends.tensorflow.scalars import is_host, start_copy
from layerboard.keras_common import internals, taps
from layerboard.keras_common.engine import Arriving, Engine, Totals
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import TensorGraph
from layerboard.tensors import Scalar

# The bare operation takes a fraction of the time that the variables' own methods do.
_read = tf.raw_ops.ReadVariableOp
_STEPS = tf.TensorSpec([None], tf.int64)
_print, _record_if = tf.print, tf.summary.record_if


class TensorFlowBase(Engine):
    def __init__(self, watched: WatchedModel, strategy: Any) -> None:
        super().__init__(watched)
        if isinstance(strategy, tf.distribute.ParameterServerStrategy):
            raise NotImplementedError("under ParameterServerStrategy, steps run in other processes")
        self._strategy, self.replicas = strategy, strategy.num_replicas_in_sync
        self.meter, self.ranks = Meter(), StrategyRanks(strategy)

    def untraced(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = tf.init_scope()
        return scope

    def graph(self) -> TensorGraph:
        return OperationGraph()

    def value(self, variable: Any) -> Any:
        if (plain := self._plain(variable)) is None:
            return self._converted(variable)
        return _read(resource=plain.handle, dtype=plain.dtype)

    def readable(self, value: Any) -> Any:
        if isinstance(value, tf.distribute.DistributedValues):
            value = self._strategy.experimental_local_results(value)[0]
        if not isinstance(value, tf.Tensor) or not (value.dtype.is_numeric or value.dtype.is_bool):
            return value if isinstance(value, np.ndarray) else None
        return sliceable(value)

    def totals_reader(self, variables: Sequence[Any]) -> Callable[[], Totals]:
        plain = [self._plain(each) for each in variables]
        if any(x is None or not is_host(x.device) for x in plain):
            return partial(self._copy_of, variables)
        handles = [(each.handle, each.dtype) for each in plain]
        latest: list[float] = []

        def totals() -> Totals:
            nonlocal latest
            values = (float(_read(resource=each, dtype=dtype)) for each, dtype in handles)
            # Reads are slow. If the first mean is in use and has not moved, no other has.
            first = list(itertools.islice(values, 2))
            if not first[-1] or first != latest[:2]:
                latest = [*first, *values]
            return latest.copy

        return totals

    def scalar_reader(self, variable: Any) -> Callable[[], Scalar]:
        if (plain := self._plain(variable)) is None or not is_host(plain.device):
            return super().scalar_reader(variable)
        handle, dtype = plain.handle, plain.dtype
        return lambda: float(_read(resource=handle, dtype=dtype))

    def _copy_of(self, variables: Sequence[Any]) -> Totals:
        tensors = list(map(self.value, variables))
        if all(is_host(each.backing_device) for each in tensors):
            return list(map(float, tensors)).copy
        return Arriving(*start_copy(tensors))

    def total_norm(self, gradients: Sequence[Any]) -> Any:
        return total_norm(gradients)

    def with_rows_summed(self, norm: Any, sparse: Sequence[Any]) -> Any:
        counted, true = total_norm([each.values for each in sparse]), total_norm(sparse)
        return tf.sqrt(tf.maximum(tf.cast(norm, tf.float32) ** 2 - counted**2, 0.0) + true**2)

    def has_value(self, tensor: Any) -> bool:
        is_sparse = isinstance(tensor, tf.IndexedSlices)
        return not tf.is_symbolic_tensor(tensor.values if is_sparse else tensor)

    def saver(self, function: Any, owners: Sequence[Any] = ()) -> Saver:
        """Of all that a function may write. An eager one does not say, so it needs `owners`."""
        held = [each for owner in owners for each in _variables_of(owner)]
        # Keras 2 lists a vocabulary among them.
        held = [each for each in map(_stored, held) if isinstance(each, tf.Variable)]
        # A function's own list has those that nothing holds, such as a global generator's.
        known = [*held, *getattr(function, "variables", ())]
        parts = (y for x in known for y in self._strategy.experimental_local_results(x))
        untouched = only_read_by(function) if hasattr(function, "graph") else set()
        return Saver(
            {id(each): each for each in parts if id(each.handle) not in untouched}.values()
        )

    @contextlib.contextmanager
    def keeping_seeds(self) -> Iterator[None]:
        """A context for a replay, after which Keras 2 draws the seeds that it would have."""
        watched = self._watched
        with contextlib.ExitStack() as stack:
            if watched.is_keras_2:
                layers = watched.inventory.layers
                stack.enter_context(internals.keeping_seeds_of_keras_2(watched.library, layers))
                # `backend.random_normal` and its like draw a seed from NumPy as they are traced.
                # Putting its state back would repeat what a data loader has drawn meanwhile.
                spare = np.random.RandomState(0)
                stack.enter_context(taps.replaced(np.random, "randint", spare.randint))
            yield

    def number(self, value: Any) -> float:
        return float(self._converted(value).numpy())

    def may_communicate(self) -> bool:
        return self._all_take_part

    def _converted(self, value: Any) -> Any:
        """Reading a metric or a running statistic takes a collective, if all are there for it."""
        stored = _stored(value)
        is_summed = getattr(stored, "synchronization", None) == tf.VariableSynchronization.ON_READ
        if is_summed and not self._all_take_part:
            value = self._strategy.experimental_local_results(stored)[0]
        return tf.convert_to_tensor(value)

    @cached_property
    def _all_take_part(self) -> bool:
        return self.ranks.all_agree(True)

    def tabulator(self, schedule: Callable[[Any], Any]) -> Callable[[range], list[float]]:
        def mapped(steps: Any) -> Any:
            with tf.device("/cpu:0"), tf.summary.record_if(False):
                rate = lambda step: tf.cast(schedule(step), tf.float32)  # noqa: E731
                return tf.map_fn(rate, steps, fn_output_signature=tf.float32)

        # Traced by hand, or TensorFlow would warn of retracing once a process has had a few models.
        traced = cache(lambda: tf.function(mapped).get_concrete_function(_STEPS))
        return lambda steps: traced()(tf.constant(list(steps), tf.int64)).numpy().tolist()

    def _selected(self, tensor: Any, mask: Any) -> Any:
        return (
            tensor[to_numpy(mask)] if type(tensor) is np.ndarray else tf.boolean_mask(tensor, mask)
        )

    def _plain(self, variable: Any) -> Any:
        """TensorFlow's own variable, if the bare operation can read it."""
        stored = _stored(variable)
        is_distributed = isinstance(stored, tf.distribute.DistributedValues)
        return None if is_distributed or not hasattr(stored, "handle") else stored


@contextlib.contextmanager
def muting(in_graphs_too: bool) -> Iterator[None]:
    """A context in which `tf.summary` and `tf.print` do nothing in eager code, or in any."""
    if not (in_graphs_too or tf.executing_eagerly()):
        yield
        return

    def is_muted() -> bool:
        return bool(in_graphs_too or tf.executing_eagerly())

    def print_(*args: Any, **kwargs: Any) -> Any:
        return tf.no_op() if is_muted() else _print(*args, **kwargs)

    def record_if(condition: Any) -> Any:
        return _record_if(False if is_muted() else condition)

    with (
        _record_if(lambda: not is_muted()),
        taps.replaced(tf.summary, "record_if", record_if),
        taps.replaced(tf, "print", print_),
    ):
        yield


def _variables_of(owner: Any) -> Any:
    variables = owner.variables
    return variables() if callable(variables) else variables  # a method, on old optimizers


def _stored(variable: Any) -> Any:
    """What a variable of Keras 3 wraps, or else the variable itself."""
    return variable if isinstance(variable, tf.Variable) else getattr(variable, "value", None)
