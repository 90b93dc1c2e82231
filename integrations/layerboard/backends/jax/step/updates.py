"""What a trace shows of the update: each weight's gradient, the optimizers, and what is frozen."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from layerboard.backends.jax.step.evaluation import Node
from layerboard.backends.jax.step.inventory import Inventory, id_of
from layerboard.backends.jax.step.marks import UpdateLabel
from layerboard.backends.jax.step.trace import Tensor, Trace
from layerboard.backends.jax.step.trees import Path
from layerboard.model.names import numbered
from layerboard.model.setup import Group


class Updates:
    """It fills in the `inventory`."""

    def __init__(self, trace: Trace, inventory: Inventory) -> None:
        self._trace, self._inventory = trace, inventory
        # For each call of an optimizer, the gradients that it was given.
        self._given: dict[int, dict[Path, Node]] = defaultdict(dict)
        for label, node in trace.marks(UpdateLabel):
            if label.what == "given":
                self._given[label.update][label.path] = node
        reached = {call: _descendants(trace, x.values()) for call, x in self._given.items()}
        self._prefixes = {x: _prefix_of(self._given[x], trace, reached[x]) for x in reached}
        # What meets no array of the step's arguments only serves a metric, such as a clipped norm.
        arrays = {each for each in trace.graph.inputs if np.shape(each.value)}
        others = (
            x for call, prefix in self._prefixes.items() if prefix is None for x in reached[call]
        )
        self.updates_others = any(not arrays.isdisjoint(each.parents) for each in others)
        trained = {x for x, node in trace.after.items() if any(node in y for y in reached.values())}
        # None stands for a gradient that is a constant zero.
        self.gradients: dict[Path, Node | None] = {}
        for label, path, node in self._of_weights("gradient"):
            if path in trained or not trained:
                is_zero = self._given[label.update][label.path].is_zero
                self.gradients.setdefault(path, None if is_zero else node)
        self._add_others([path for path in trace.after if path not in trained])
        self.tensors = [
            Tensor("optimizer_state", (*id_of(path, trace.shapes), label.detail), node.value)
            for label, path, node in self._of_weights("state")
            if inventory.admits(path[:-1])
        ]
        self.rates = list(self._rates())

    def _of_weights(self, what: str) -> Iterator[tuple[UpdateLabel, Path, Node]]:
        for label, node in self._trace.marks(UpdateLabel):
            if label.what == what and (prefix := self._prefixes.get(label.update)) is not None:
                path = prefix + label.path
                if node.value.shape == self._trace.shapes.get(path):  # not so in a `scan`
                    yield label, path, node

    def _add_others(self, paths: list[Path]) -> None:
        """Weights that no optimizer changes are either updated by hand, or frozen."""
        before, after = self._trace.before, self._trace.after
        by_hand = {x: gradient for x in paths if (gradient := _gradient_behind(after[x]))}
        self.gradients |= by_hand
        if len(paths) == len(after) and not by_hand:
            return  # no update was seen at all
        for path in paths:
            node = after[path]
            if path in by_hand:
                continue
            if self._given or node is before[path]:
                self._inventory.frozen.add(path)
            elif any(each.is_zero for each in node.ancestors(_alike(node))):
                self.gradients[path] = None

    def _rates(self) -> Iterator[Tensor]:
        """Each has the name of its chart, and the place of its optimizer among the `groups`."""
        groups, places, rates = self._inventory.groups, {}, []
        for label, node in self._trace.marks(UpdateLabel):
            prefix = self._prefixes.get(label.update)
            if label.what == "rate" and prefix is not None and node.value.ndim == 1:
                name, decay, is_decoupled = label.detail
                if label.update not in places:
                    places[label.update] = len(groups)
                    paths = [prefix + each for each in self._given[label.update]]
                    groups.append((Group(name, None, decay, is_decoupled), paths))
                rates.append((label.path[0] or name, places[label.update], node.value))
        for name, (_, place, value) in zip(numbered(x[0] for x in rates), rates, strict=True):
            yield Tensor("rate", (name, place), value)


def _descendants(trace: Trace, sources: Collection[Node]) -> dict[Node, int]:
    """The nodes that are computed from these, short of a later gradient. Each has its place."""
    found = dict.fromkeys(sources, 0)
    for at, node in enumerate(trace.graph.nodes):
        if not node.is_backward and any(each in found for each in node.parents):
            found[node] = at
    return found


def _prefix_of(
    gradients: Collection[Path], trace: Trace, reached: Mapping[Node, int]
) -> Path | None:
    """The part of the model that an optimizer's gradients are for. None if it is another model."""
    before, after, first = trace.before, trace.after, next(iter(gradients))
    ends = {x[: len(x) - len(first)] for x in after if x[len(x) - len(first) :] == first}
    starts = [start for start in sorted(ends) if all(start + x in after for x in gradients)]
    changed = [
        (reached[node], start)
        for start in starts
        for path in gradients
        if (node := after[start + path]) in reached
    ]
    if changed:  # of twins, such as a model and its moving average, the one that changes first
        return min(changed)[1]
    # The update may have been thrown away.
    return next((x for x in starts if all(after[x + y] is before[x + y] for y in gradients)), None)


def _alike(node: Node) -> Callable[[Node], bool]:
    shape = np.shape(node.value)
    return lambda each: each.value is not None and np.shape(each.value) == shape


def _gradient_behind(weight: Node) -> Node | None:
    """Of an update that is written by hand: the result of a backward pass that it is made of."""
    is_alike = _alike(weight)
    near = weight.ancestors(lambda each: is_alike(each) and not each.is_backward)
    return next((each for each in near if each.is_backward and is_alike(each)), None)
