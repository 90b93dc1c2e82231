"""Telling the forward passes of a training step from all the others.

A pass belongs to the step if a backward pass reaches it, and the gradients of that backward pass
are not thrown away. This leaves out validation, failed passes, and steps skipped for overflow.
"""

from collections import Counter, deque
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from layerboard.backends.torch.forward import Forward
from layerboard.model.layers import OutputId
from layerboard.model.tags import MOST_ACTIVATIONS
from layerboard.stats.reading import Reading

# Outermost calls kept for one step. A loop that never steps keeps only the latest.
_MOST_KEPT = 4096

Activations = dict[OutputId, list[Reading]]
_Value = TypeVar("_Value")


class Passes:
    """The outermost calls of a model's modules since the last update."""

    def __init__(self) -> None:
        self._reached: dict[int, Forward] = {}
        # Frozen parts, which no backward pass can reach, go with the next call that one can.
        self._frozen: deque[Forward] = deque(maxlen=_MOST_KEPT)
        # The latest call of each module, for a loop that turns out to have no backward pass.
        self._latest: dict[int, Forward] = {}
        self._calls_without_graph: Counter[tuple[int, bool]] = Counter()

    def has_enough_of(self, module: nn.Module) -> bool:
        """Whether more calls without gradients would be measured in vain, as in a rollout."""
        return self._calls_without_graph[id(module), module.training] >= MOST_ACTIVATIONS

    def add_latest(self, module: nn.Module, forward: Forward) -> None:
        known = self._latest.get(id(module))
        if known is None or forward.training or not known.training:
            self._latest[id(module)] = forward

    def add_without_graph(self, module: nn.Module, forward: Forward, is_frozen: bool) -> None:
        self._calls_without_graph[id(module), module.training] += 1
        if is_frozen:
            self._frozen.append(forward)

    def with_frozen(self, forward: Forward) -> list[Forward]:
        """A call that a backward pass can reach, after the frozen ones that led up to it."""
        forwards = [*self._frozen, forward]
        if self._frozen:
            self._frozen.clear()
            self._calls_without_graph.clear()
        return forwards

    def add_reached(self, forwards: list[Forward]) -> None:
        self._reached.update((each.order, each) for each in forwards)
        # Only the first micro-batch's inputs are wanted, and the others' must not be kept.
        first = next((each for each in self._reached.values() if each.inputs), None)
        for each in forwards:
            if first and each.batch > first.batch:
                each.inputs = []
        while len(self._reached) > _MOST_KEPT:
            del self._reached[next(iter(self._reached))]

    def take(self, may_lack_backward: bool, without_effect: set[int]) -> list[Forward]:
        """The calls that belong to the step, in the order in which they ran."""
        reached = list(self._reached.values())
        # A pass that only `autograd.grad` went through counts if the loop has no other kind.
        taken = [e for e in reached if not e.reached_by or e.reached_by - without_effect] or reached
        if not taken and may_lack_backward:
            latest = list(self._latest.values())
            taken = [each for each in latest if each.is_root] or latest
        if any(each.is_root and each.training for each in taken):
            taken = [each for each in taken if each.training or not each.is_root]
        for calls in (self._reached, self._frozen, self._latest, self._calls_without_graph):
            calls.clear()
        return sorted(taken, key=lambda each: each.order)


def activations_of(forwards: list[Forward]) -> Activations:
    return _by_output(forwards, lambda each: each.readings)


def output_gradients_of(forwards: list[Forward], without_effect: set[int]) -> Activations:
    """Passes without effect, such as a gradient penalty's, count only if there are no others."""
    found = _by_output(forwards, lambda each: each.gradients)
    passes = {number for outputs in found.values() for each in outputs for number, _ in each}
    counted = passes - without_effect or passes
    return {
        key: [reading for each in outputs for number, reading in each if number in counted]
        for key, outputs in found.items()
    }


def _by_output(
    forwards: list[Forward], values_of: Callable[[Forward], dict[str, list[_Value]]]
) -> dict[OutputId, list[_Value]]:
    """Number each layer's outputs within a pass: a call of the root, or all up to a backward."""
    numbered: dict[OutputId, list[_Value]] = {}
    counts: dict[str, int] = {}
    batch = None
    for forward in forwards:
        if forward.is_root or forward.batch != batch:
            counts, batch = {}, forward.batch
        for name, values in values_of(forward).items():
            for value in values:
                counts[name] = number = counts.get(name, -1) + 1
                if number < MOST_ACTIVATIONS:
                    numbered.setdefault((name, number), []).append(value)
    return numbered
