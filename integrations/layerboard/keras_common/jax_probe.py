"""On JAX, a replay replaces each output with a marked one, whose gradient is then seen."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from layerboard.backends.device.attention import Library
from layerboard.backends.jax.cotangents import Mark
from layerboard.backends.jax.internals import primal
from layerboard.backends.jax.ops import LIBRARY
from layerboard.keras_common import taps
from layerboard.keras_common.probe import Probe, Receiver
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import TensorGraph


class JaxProbe(Probe):
    softmaxes = ((jax.nn, "softmax"),)
    top_ks = ((jax.lax, "top_k"),)
    argmaxes = ((jnp, "argmax"),)

    def __init__(self, watched: WatchedModel, graph: TensorGraph) -> None:
        super().__init__(watched, graph)
        # By the `id` of each marked array, which is held so that no other gets that id.
        self._marks: dict[int, tuple[Any, Mark]] = {}

    def library(self, like: Any) -> Library:
        return LIBRARY

    def detached(self, value: Any) -> Any:
        if not isinstance(value, jax.Array):
            value = self._watched.library.ops.convert_to_tensor(value)
        return primal(value)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        try:
            with taps.replacing_outputs(self._watched.library, self._marked):
                yield
        finally:
            for _, mark in self._marks.values():
                mark.receivers.clear()  # JAX's caches keep the marks
            self._marks.clear()

    def follow(self, layer: str, output: Any, receive: Receiver | None) -> None:
        def on_gradient(gradient: Any) -> None:
            # One that is differentiated again, as for a gradient penalty, is a part of the loss.
            if receive and self._graph.reach(gradient) is gradient:
                receive(gradient, None)

        if id(output) in self._marks:
            self._marks[id(output)][1].receivers.append(on_gradient)

    def _marked(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self._marked(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._marked, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self._marked, value))
        if not isinstance(value, jax.core.Tracer) or id(value) in self._marks:
            return value
        reached = self._graph.reach(value)
        if reached is None or reached is value or not jnp.issubdtype(value.dtype, jnp.floating):
            return value
        marked = (mark := Mark()).on(value)
        self._watched.internals.copy_mask(value, marked)
        self._marks[id(marked)] = marked, mark
        return marked
