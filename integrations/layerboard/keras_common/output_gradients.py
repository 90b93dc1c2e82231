"""The gradient of the loss with respect to each logged output, on one replica."""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from layerboard.keras_common.inventory import Entry, weights_of
from layerboard.keras_common.optimizers import micro_batches_of
from layerboard.keras_common.outputs import Output, Padded
from layerboard.keras_common.probe import Probe, Receiver
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import TensorGraph


@dataclass
class _Followed:
    entry: Entry
    mask: Any
    # What backward passes have given and no update has taken, each with its variables' ids.
    gradients: list[tuple[Any, Collection[int] | None]] = field(default_factory=list)
    is_taken: bool = False
    # Whether that was by the update of its own layer's weights.
    is_final: bool = False


class OutputGradients:
    """Holds each gradient until its update, as only that says which loss scale it carries."""

    def __init__(self, watched: WatchedModel, graph: TensorGraph, probe: Probe) -> None:
        self._watched, self._graph, self._probe = watched, graph, probe
        self._followed: dict[Output, _Followed] = {}

    def receiver(self, entry: Entry, output: Output, mask: Any) -> Receiver:
        key = output._replace(unit_axis=None, kind="activation_gradients")
        self._followed[key] = followed = _Followed(entry, mask)
        return lambda gradient, variables: followed.gradients.append((gradient, variables))

    def take(self, optimizer: Any, variables: Sequence[Any]) -> Iterator[tuple[Output, Any]]:
        """Those of the loss that this update descends, averaged over micro-batches as it is.

        An output that several losses reach, as in a GAN, comes again if its own layer's is later.
        """
        updated, divisor = set(map(id, variables)), self._divisor(optimizer)
        for key, followed in self._followed.items():
            terms, waiting, followed.gradients = [], followed.gradients, []
            for gradient, sources in waiting:
                if sources is None or not updated.isdisjoint(sources):
                    terms.append(gradient)
                else:
                    followed.gradients.append((gradient, sources))
            if not terms or followed.is_final:
                continue
            followed.is_final = not updated.isdisjoint(_nearest_weights(followed.entry))
            if followed.is_final or not followed.is_taken:
                followed.is_taken = True
                yield key, self._finished(terms, divisor, followed.mask)

    def clear(self) -> None:
        self._followed = {}

    def _divisor(self, optimizer: Any) -> Any:
        watched, micro_batches = self._watched, micro_batches_of(optimizer)
        if not watched.optimizers.scales(optimizer):
            return micro_batches if micro_batches > 1 else None
        scale = optimizer.loss_scale if watched.is_keras_2 else optimizer.scale_loss(1.0)
        return scale * micro_batches

    def _finished(self, terms: list[Any], divisor: Any, mask: Any) -> Any:
        terms = [self._probe.detached(each) for each in terms]
        if divisor is not None or len(terms) > 1:
            terms = [self._probe.library(each).widen(each) for each in terms]
        gradient = reduce(operator.add, terms)
        if divisor is not None:
            gradient = self._graph.divide(gradient, divisor)
        return gradient if mask is None else Padded(gradient, mask)


def _nearest_weights(entry: Entry) -> list[int]:
    """The ids of a layer's trainable weights, or else of those of the closest block with any."""
    while not (weights := weights_of(entry.layer, "trainable_weights")) and entry.parent:
        entry = entry.parent
    return list(map(id, weights))
