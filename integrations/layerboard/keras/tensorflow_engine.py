"""TensorFlow, under Keras 3 or Keras 2: a second `tf.function` replays the batch."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from layerboard.backends.tensorflow.data import BatchRelay
from layerboard.backends.tensorflow.graph import OperationGraph
from layerboard.backends.tensorflow.internals import unconverted, with_autograph
from layerboard.backends.tensorflow.replay import Saver, has_side_effects
from layerboard.keras_common import internals
from layerboard.keras_common.capture import Capture, Captured
from layerboard.keras_common.engine import Arguments, Replay
from layerboard.keras_common.tensorflow_base import TensorFlowBase, muting
from layerboard.keras_common.watched import WatchedModel


class TensorFlowEngine(TensorFlowBase):
    end_of_data = (StopIteration, tf.errors.OutOfRangeError)
    graph_errors = (tf.errors.OpError,)

    def __init__(self, watched: WatchedModel) -> None:
        super().__init__(watched, watched.model.distribute_strategy)
        self._compiled = not (self._model.run_eagerly or tf.config.functions_run_eagerly())
        # Each replica has a thread of its own, which only a replay can tap.
        self.eager = not self._compiled and self.replicas == 1
        self._replay_steps: dict[tuple[bool, bool], Any] = {}
        # For each trace of a replay step: the function to run, and what undoes it.
        self._prepared: dict[Any, tuple[Any, Saver]] = {}
        self._relay = BatchRelay(self._strategy)
        tuned = getattr(self._model, "autotune_steps_per_execution", False)
        self._single = not tuned and self.number(self._model.steps_per_execution) == 1

    def steps_per_execution(self) -> int:
        # Keras 2 has it in a variable, which it lowers for the end of an epoch.
        return 1 if self._single else int(self.number(self._model.steps_per_execution))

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
                    jit_compile=bool(self._model.jit_compile) and self.replicas == 1,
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
            with capture.tapping(), muting(muted):
                step(data)
            return capture.captured.gradients

        with self.keeping_seeds():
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
        return self.saver(function, [self._model, *self._model.metrics, *optimizers])


def _without_optionals(batch: Any) -> Any:
    return tf.nest.map_structure(
        lambda each: None if isinstance(each, tf.experimental.Optional) else each, batch
    )
