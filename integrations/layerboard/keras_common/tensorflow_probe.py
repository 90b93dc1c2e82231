"""On TensorFlow, the outputs are added to the sources of the step's own `tape.gradient`."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from layerboard.backends.device.attention import Library
from layerboard.backends.tensorflow.internals import is_recorded
from layerboard.keras_common import taps
from layerboard.keras_common.probe import Probe, Receiver
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import TensorGraph


def _swap_axes(tensor: Any, first: int, second: int) -> Any:
    axes = list(range(4))
    axes[first], axes[second] = second, first
    return tf.transpose(tensor, axes)


def _shape(tensor: Any) -> list[Any]:
    # An attention's tensor loses its rank in a slice whose step is a tensor.
    sizes = [None] * 4 if tensor.shape.rank is None else tensor.shape
    return [tf.shape(tensor)[at] if size is None else size for at, size in enumerate(sizes)]


def _widen(tensor: Any) -> Any:
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


_NUMPY_NAMES = SimpleNamespace(
    where=tf.where,
    exp=tf.exp,
    log=tf.math.log,
    sum=tf.reduce_sum,
    amax=tf.reduce_max,
    minimum=tf.minimum,
    maximum=tf.maximum,
    reshape=tf.reshape,
    swapaxes=_swap_axes,
    matmul=tf.matmul,
    stack=tf.stack,
    broadcast_to=tf.broadcast_to,
)
_LIBRARY = Library(_NUMPY_NAMES, _shape, _widen, tf.range)


class TensorFlowProbe(Probe):
    # Keras 2 imports `compat.v2`, whose modules are other objects.
    softmaxes = ((tf.nn, "softmax"), (tf.math, "softmax"), (tf.compat.v2.nn, "softmax"))
    top_ks = ((tf.nn, "top_k"), (tf.math, "top_k"))
    argmaxes = ((tf, "argmax"), (tf.math, "argmax"))

    def __init__(self, watched: WatchedModel, graph: TensorGraph) -> None:
        super().__init__(watched, graph)
        self._followed: list[tuple[Any, Receiver]] = []
        # By layer: the outputs that no tape has seen, and those of calls that repeat them.
        self._unrecorded: dict[str, list[Receiver | None]] = defaultdict(list)
        self._repeated: dict[str, list[Any]] = defaultdict(list)
        # The ids of the variables that the running backward pass is for.
        self._variables: Collection[int] = ()

    def library(self, like: Any) -> Library:
        return _LIBRARY

    def detached(self, value: Any) -> Any:
        return tf.stop_gradient(tf.convert_to_tensor(value))

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with taps.around(tf.GradientTape, "gradient", self.gradient):
            yield
        self._followed = []

    def follow(self, layer: str, output: Any, receive: Receiver | None) -> None:
        tensor = self._graph.reach(output)
        if not tensor.dtype.is_floating:
            return
        if not is_recorded(tensor):
            if not self.is_repeating:
                self._unrecorded[layer].append(receive)
        elif self.is_repeating:
            self._repeated[layer].append(tensor)
        elif receive:
            self._followed.append((tensor, receive))

    def gradient(
        self, original: taps.Method, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        was_repeating, followed = self.is_repeating, []
        with self._watched.notices.guard("capture the gradients of the activations"):
            if was_repeating:  # `tf.recompute_grad` has a tape of its own
                followed = self._take_repeated()
            else:
                # A pass for no weight, as for a gradient penalty, is a part of the loss.
                self._variables = self._weights_among(tf.nest.flatten(sources))
                followed = self._followed if self._variables else []
            # A branch or a function that is traced on its own has no use for outer tensors.
            is_outside = self._graph.reach(tf.nest.flatten(target)[0]) is None
            followed = [] if is_outside else followed
        self.is_repeating = True
        try:
            if not followed:
                return original(tape, target, sources, *args, **kwargs)
            tensors = [tensor for tensor, _ in followed]
            asked, ours = original(tape, target, (sources, tensors), *args, **kwargs)
        finally:
            self.is_repeating = was_repeating
        for (_, receive), gradient in zip(followed, ours, strict=True):
            if gradient is not None:
                receive(gradient, self._variables)
        return asked

    def _take_repeated(self) -> list[tuple[Any, Receiver]]:
        """Blocks are repeated last to first, and the calls within each in their own order."""
        repeated, self._repeated = self._repeated, defaultdict(list)
        followed = []
        for layer, tensors in repeated.items():
            waiting = self._unrecorded[layer]
            for tensor in reversed(tensors):
                if waiting and (receive := waiting.pop()):
                    followed.append((tensor, receive))
        return followed

    def _weights_among(self, sources: Sequence[Any]) -> set[int]:
        """A step may name Keras 3's variables, or TensorFlow's own inside them."""
        given = set(map(id, sources))
        return {
            key
            for key, weight in self._watched.inventory.weights.items()
            if key in given or id(weight.variable.value) in given
        }
