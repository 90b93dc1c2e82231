"""Replaying a `tf.function` or a `train_on_batch`, and finding its numbers in its results."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from layerboard.backends.tensorflow import internals
from layerboard.backends.tensorflow.replay import Saver, has_side_effects, uses_up_data
from layerboard.backends.tensorflow.scalars import number_in
from layerboard.keras_common.tape.loop import Call, Site
from layerboard.keras_common.tape.passes import Tensors, Traced
from layerboard.keras_common.tensorflow_base import TensorFlowBase, muting
from layerboard.notices import Notices
from layerboard.tensors import Scalar, as_scalar


class Recorder:
    """While `calls` is a list, updates are only added to it, each with its graph."""

    calls: list[tuple[Call, Any]] | None = None
    wants_tensors = False

    @contextlib.contextmanager
    def recording(self, with_tensors: bool) -> Iterator[list[tuple[Call, Any]]]:
        self.calls, self.wants_tensors = [], with_tensors
        try:
            yield self.calls
        finally:
            self.calls, self.wants_tensors = None, False


def is_replayable(step: Any) -> bool:
    return hasattr(step, "python_function") or getattr(step, "__name__", "") == "train_on_batch"


class Replay:
    def __init__(
        self, step: Any, engine: TensorFlowBase, recorder: Recorder, notices: Notices
    ) -> None:
        self._step, self._engine, self._recorder, self._notices = step, engine, recorder, notices
        self._is_function = hasattr(step, "python_function")
        if self._is_function:
            body, self.is_xla = step.python_function, internals.is_jit_compiled(step)
        else:
            model = step.__self__
            body = functools.partial(_train_on_batch, model)
            self.is_xla = bool(model.jit_compile)
        self._function = tf.function(
            internals.unconverted(lambda *args, **kwargs: self._trace(body, args, kwargs)),
            jit_compile=self.is_xla,
            reduce_retracing=True,
        )
        # By the graph of each trace of the replay.
        self._traced: dict[Any, list[Traced]] = {}
        self._savers: dict[Any, Saver] = {}
        self.site = Site({0: 0})
        # Where the loss is among the step's results. `train_on_batch` gives it first.
        self._loss_at: int | None = None if self._is_function else 0
        self._norm_at: int | None = None

    def trace_real_step(self, args: Any, kwargs: Any) -> Any:
        """It goes first, to make its variables and draw its seeds as it would without us.

        Returns its concrete function, or None for `train_on_batch`.
        """
        if not self._is_function:
            return None
        with self._recorder.recording(with_tensors=False) as recorded:
            function = self._step.get_concrete_function(*args, **kwargs)
        self._note_site([call for call, _ in recorded])
        return function

    def __call__(self, args: Any, kwargs: Any) -> tuple[list[tuple[Tensors, Traced]], Any]:
        """Returns what each update was given, and the loss. All variables are put back."""
        function = self._function.get_concrete_function(*args, **kwargs)
        if function.graph not in self._savers:
            if uses_up_data(function):
                raise ValueError("it reads from an iterator or writes to a table")
            if has_side_effects(function):
                self._notices.warn(
                    "the step has summaries or prints that happen twice on each sampled step, as "
                    "it is replayed. To avoid that, pass replay=False."
                )
            self._savers[function.graph] = self._engine.saver(function)
        saver = self._savers[function.graph]
        values = saver.save()
        try:
            tensors, losses = function(*args, **kwargs)
        finally:
            saver.restore(values)
        seen = list(zip(tensors, self._traced[function.graph], strict=True))
        return seen, sum(map(float, losses)) if losses else None

    def loss_in(self, result: Any, replayed: float | None) -> Scalar | None:
        """One of the step's results, once a replay has shown which. Or else the replay's own."""
        if self._loss_at is not None and isinstance(result, tf.Tensor):
            return number_in(result)
        if isinstance(result, Mapping) and _is_number(result.get("loss")):
            return as_scalar(result["loss"], "loss")
        if self._loss_at is None and replayed is not None:
            for at, each in enumerate(tf.nest.flatten(result)):
                if _is_number(each) and math.isclose(float(each), replayed, rel_tol=1e-4):
                    self._loss_at = at
                    break
        if self._loss_at is None:
            return replayed
        return as_scalar(tf.nest.flatten(result)[self._loss_at], "loss")

    def norm_in(self, result: Any) -> Scalar | None:
        """What the step has clipped by, if it returns that."""
        return None if self._norm_at is None else number_in(tf.nest.flatten(result)[self._norm_at])

    def _trace(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with (
            self._recorder.recording(with_tensors=True) as recorded,
            self._engine.keeping_seeds(),
            muting(in_graphs_too=True),
            _inlining_functions(),
        ):
            result = internals.with_autograph(body)(*args, **kwargs)
        graph = tf.compat.v1.get_default_graph()
        if not recorded:
            raise ValueError("it calls none of the optimizers that were passed to `watch`")
        if any(each is not graph for _, each in recorded):
            raise ValueError("it calls the optimizer inside a branch or a loop")
        calls = [call for call, _ in recorded]
        self._note_site(calls)
        seen = [each.seen for each in calls if each.seen]
        self._traced[graph] = [traced for _, traced in seen]
        losses = [x.loss for x in calls if 0 in x.site.optimizers and x.loss is not None]
        for at, each in enumerate(tf.nest.flatten(result) if self._is_function else ()):
            if len(losses) == 1 and each is losses[0]:
                self._loss_at = at
            elif len(calls) == 1 and calls[0].clipping and each is calls[0].clipping.norm:
                self._norm_at = at
        return [tensors for tensors, _ in seen], losses

    def _note_site(self, calls: list[Call]) -> None:
        if calls:
            self.site = Site({x: y for each in calls for x, y in each.site.optimizers.items()})


def _train_on_batch(
    model: Any, x: Any, y: Any = None, sample_weight: Any = None, **rest: Any
) -> Any:
    if rest.get("class_weight"):
        raise ValueError("class_weight is not supported, but sample_weight is")
    batch = tuple(each for each in (x, y, sample_weight) if each is not None)
    return model.distribute_strategy.run(model.train_step, (batch if len(batch) > 1 else x,))


@contextlib.contextmanager
def _inlining_functions() -> Iterator[None]:
    """A `tf.function` inside the step would show nothing of its own inside."""
    was_on = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(was_on)


def _is_number(value: Any) -> bool:
    if isinstance(value, tf.Tensor):
        return bool(value.dtype.is_floating and not value.shape.rank)
    return isinstance(value, float | np.floating) or getattr(value, "shape", None) == ()
