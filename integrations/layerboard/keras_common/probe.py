"""`Probe`: what differs between Keras's backends when a capture looks inside a pass."""

import contextlib
import importlib
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

from layerboard.backends.device.attention import Library
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import TensorGraph

# Takes a gradient, and the ids of the variables that its backward pass was for, if those are known.
Receiver = Callable[[Any, Collection[int] | None], None]
# A module or a class, and the name of a function in it.
Place = tuple[Any, str]

_PROBES = {"jax": "JaxProbe", "tensorflow": "TensorFlowProbe", "torch": "TorchProbe"}


class Probe:
    # Where a layer that does not use `keras.ops` finds these functions.
    softmaxes: Sequence[Place] = ()
    top_ks: Sequence[Place] = ()
    argmaxes: Sequence[Place] = ()
    # Whether layers that are called now are repeated by a backward pass, which needs their outputs.
    is_repeating = False

    def __init__(self, watched: WatchedModel, graph: TensorGraph) -> None:
        self._watched, self._graph = watched, graph

    def library(self, like: Any) -> Library:
        """For tensors on the device of this one."""
        raise NotImplementedError

    def detached(self, value: Any) -> Any:
        """A tensor, number, array or variable as a tensor, through which no gradient flows."""
        raise NotImplementedError

    def following(self) -> AbstractContextManager[object]:
        """Put around the passes in which `follow` is used."""
        return contextlib.nullcontext()

    def follow(self, layer: str, output: Any, receive: Receiver | None) -> None:
        """Have `receive` called with this output's gradient in each backward pass of a loss."""
        raise NotImplementedError


def probe_for(watched: WatchedModel, graph: TensorGraph) -> Probe:
    module = importlib.import_module(f"layerboard.keras_common.{watched.backend}_probe")
    probe: Probe = getattr(module, _PROBES[watched.backend])(watched, graph)
    return probe
