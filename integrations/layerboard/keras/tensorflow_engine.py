"""TensorFlow, under Keras 3 or Keras 2: a second `tf.function` replays the batch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from layerboard.backends.tensorflow.data import BatchRelay
from layerboard.backends.tensorflow.graph import OperationGraph
from layerboard.backends.tensorflow.internals import unconverted, with_autograph
from layerboard.backends.tensorflow.meter import Meter, sliceable, to_numpy
from layerboard.backends.tensorflow.ranks import StrategyRanks
from layerboard.backends.tensorflow.replay import Saver, has_side_effects, only_read_by
from layerboard.keras_common import internals, taps
from layerboard.keras_common.capture import Capture, Captured
from layerboard.keras_common.engine import Arguments, Engine, Replay, Totals
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import TensorGraph

# The bare operation takes a fraction of the time that the variables' own methods do.
_read = tf.raw_ops.ReadVariableOp
_print, _record_if = tf.print, tf.summary.record_if


class TensorFlowEngine(Engine):
    end_of_data = (StopIteration, tf.errors.OutOfRangeError)
    graph_errors = (tf.errors.OpError,)

    def __init__(self, watched: WatchedModel) -> None:
        super().__init__(watched)
        self.meter = Meter()
        self._strategy = self._model.distribute_strategy
        if isinstance(self._strategy, tf.distribute.ParameterServerStrategy):
            raise NotImplementedError("under ParameterServerStrategy, steps run in other processes")
        self._replicas = self._strategy.num_replicas_in_sync
        self._compiled = not (self._model.run_eagerly or tf.config.functions_run_eagerly())
        # Each replica has a thread of its own, which only a replay can tap.
        self.eager = not self._compiled and self._replicas == 1
        self.ranks = StrategyRanks(self._strategy)
        self._replay_steps: dict[tuple[bool, bool], Any] = {}
        # For each trace of a replay step: the function to run, and what undoes it.
        self._prepared: dict[Any, tuple[Any, Saver]] = {}
        self._relay = BatchRelay(self._strategy)
        tuned = getattr(self._model, "autotune_steps_per_execution", False)
        self._single = not tuned and self.number(self._model.steps_per_execution) == 1

    def steps_per_execution(self) -> int:
        # Keras 2 has it in a variable, which it lowers for the end of an epoch.
        return 1 if self._single else int(self.number(self._model.steps_per_execution))

    def untraced(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = tf.init_scope()
        return scope

    def take(self, arguments: Arguments) -> tuple[list[Any], Arguments]:
        (iterator,) = arguments
        batches = list(itertools.islice(iterator, self.steps_per_execution()))
        if not batches:
            return batches, arguments
        with self._watched.notices.guard("hand a batch back to Keras as it came"):
            return batches, (self._relay.iterator_like(iterator, batches),)
        return batches, (iter(batches),)

    def build(self, batch: Any, arguments: Arguments) -> None:
        if not self._compiled:
            return
        watched = self._watched
        if watched.is_keras_2:
            # Keras 2 draws its seeds while it traces, so the real step has to go first.
            internals.compiled_step_of_keras_2(self._model).get_concrete_function(*arguments)
        elif not all(each.built for each in watched.inventory.layers[1:] or [self._model]):
            self._replay_step(not watched.has_stock_step).get_concrete_function(
                _without_optionals(batch)
            )
        watched.inventory.scan()

    def graph(self) -> TensorGraph:
        return OperationGraph()

    @contextlib.contextmanager
    def replaying(self, runs_optimizer: bool) -> Iterator[Replay]:
        runs_optimizer = runs_optimizer or not self._watched.has_stock_step

        def replay(batch: Any) -> Captured:
            batch = _without_optionals(batch)
            function, saver = self._prepare(batch, runs_optimizer)
            if saver not in saved:
                saved.add(saver)
                undo.callback(saver.restore, saver.save())
            captured: Captured = function(batch)
            return captured

        saved: set[Saver] = set()
        with contextlib.ExitStack() as undo:
            yield replay

    def value(self, variable: Any) -> Any:
        if (plain := self._plain(variable)) is None:
            return tf.convert_to_tensor(variable)
        return _read(resource=plain.handle, dtype=plain.dtype)

    def readable(self, value: Any) -> Any:
        if isinstance(value, tf.distribute.DistributedValues):
            value = self._strategy.experimental_local_results(value)[0]
        if not isinstance(value, tf.Tensor) or not (value.dtype.is_numeric or value.dtype.is_bool):
            return value if isinstance(value, np.ndarray) else None
        return sliceable(value)

    def totals_reader(self, variables: Sequence[Any]) -> Callable[[], Totals]:
        plain = [self._plain(each) for each in variables]
        if any(each is None for each in plain):
            return lambda: [self.number(each) for each in variables].copy
        handles = [(each.handle, each.dtype) for each in plain]
        return lambda: [float(_read(resource=each, dtype=dtype)) for each, dtype in handles].copy

    @staticmethod
    def number(value: Any) -> float:
        return float(tf.convert_to_tensor(value).numpy())

    def _selected(self, tensor: Any, mask: Any) -> Any:
        return (
            tensor[to_numpy(mask)] if type(tensor) is np.ndarray else tf.boolean_mask(tensor, mask)
        )

    def _plain(self, variable: Any) -> Any:
        """TensorFlow's own variable, if the bare operation can read it."""
        stored = variable if self._watched.is_keras_2 else variable.value
        is_distributed = isinstance(stored, tf.distribute.DistributedValues)
        return None if is_distributed or not hasattr(stored, "handle") else stored

    def _prepare(self, batch: Any, runs_optimizer: bool) -> tuple[Any, Saver]:
        """The function that replays this batch, and the saver of all that it may write."""
        function = self._replay_step(runs_optimizer)
        trace = function.get_concrete_function(batch) if self._compiled else function
        if trace not in self._prepared:
            function = trace
            # Only a second trace is muted. The first may have traced a `tf.function` of the
            # user's, which the real step will reuse.
            if self._compiled and has_side_effects(trace):
                function = self._replay_step(runs_optimizer, muted=True).get_concrete_function(
                    batch
                )
                if has_side_effects(function):
                    self._warn_of_side_effects("summaries or prints in a `tf.function` of its own")
            self._prepared[trace] = function, self._saver_for(function, runs_optimizer)
        return self._prepared[trace]

    def _replay_step(self, runs_optimizer: bool, muted: bool = False) -> Any:
        if (key := (runs_optimizer, muted)) not in self._replay_steps:
            replay_step = unconverted(lambda batch: self._on_all_replicas(batch, *key))
            if self._compiled:
                replay_step = tf.function(
                    replay_step,
                    autograph=self._watched.is_keras_2,
                    jit_compile=bool(self._model.jit_compile) and self._replicas == 1,
                    reduce_retracing=True,
                )
            self._replay_steps[key] = replay_step
        return self._replay_steps[key]

    def _on_all_replicas(self, batch: Any, runs_optimizer: bool, muted: bool) -> Captured:
        watched, strategy = self._watched, self._strategy
        watched.inventory.scan()
        # A `train_step` that is a `tf.function` itself would show nothing of its inside.
        step = self._model.train_step
        step = with_autograph(getattr(step, "python_function", step))
        captures: list[Capture] = []

        @unconverted
        def on_replica(data: Any) -> dict[Any, Any]:
            capture = Capture(watched, OperationGraph(), runs_optimizer=runs_optimizer)
            captures.append(capture)
            with capture.tapping(), _muted(muted):
                step(data)
            return capture.captured.gradients

        with contextlib.ExitStack() as stack:
            if watched.is_keras_2:
                layers = watched.inventory.layers
                stack.enter_context(internals.keeping_seeds_of_keras_2(watched.library, layers))
                # `backend.random_normal` and its like draw a seed from NumPy as they are traced.
                # Putting its state back would repeat what a data loader has drawn meanwhile.
                spare = np.random.RandomState(0)
                stack.enter_context(taps.replaced(np.random, "randint", spare.randint))
            gradients = strategy.run(on_replica, args=(batch,))
        watched.flow = captures[0].flow()
        outputs = [each.captured.activations for each in captures]
        return Captured(
            {key: [each[key][0] for each in outputs if key in each] for key in outputs[0]},
            {
                key: None if each is None else strategy.reduce("SUM", each, axis=None)
                for key, each in gradients.items()
            },
            captures[0].captured.seen,
        )

    def _saver_for(self, function: Any, runs_optimizer: bool) -> Saver:
        optimizers = self._watched.optimizers.all if runs_optimizer else ()
        owners = [self._model, *self._model.metrics, *optimizers]
        held = [each for owner in owners for each in _variables_of(owner)]
        if self._watched.is_keras_2:  # which lists a vocabulary among them
            held = [each for each in held if isinstance(each, tf.Variable)]
        else:
            held = [each.value for each in held]
        # A function's own list has those that nothing holds, such as a global generator's.
        known = [*held, *getattr(function, "variables", ())]
        parts = (y for x in known for y in self._strategy.experimental_local_results(x))
        untouched = only_read_by(function) if self._compiled else set()
        return Saver(
            {id(each): each for each in parts if id(each.handle) not in untouched}.values()
        )


@contextlib.contextmanager
def _muted(in_graphs_too: bool) -> Iterator[None]:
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


def _without_optionals(batch: Any) -> Any:
    return tf.nest.map_structure(
        lambda each: None if isinstance(each, tf.experimental.Optional) else each, batch
    )
