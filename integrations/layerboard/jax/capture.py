"""From the marks and the graph of a replayed step to the tensors and facts of a sample."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import jax
from layerboard.backends.jax.marks import Evaluation, Node, NodeGraph
from layerboard.jax import trees
from layerboard.jax.inventory import Inventory, id_of, kind_of_module, name_of
from layerboard.jax.taps import ModuleLabel, UpdateLabel
from layerboard.jax.trees import Keys, Path, Shapes
from layerboard.model import flow
from layerboard.model.layers import activation_named
from layerboard.model.tags import MOST_ACTIVATIONS
from layerboard.session.session import Session

# Any other mark in a backward pass is one that `remat` repeats.
_FORWARD, _BACKWARD = ("value", "aside"), ("gradient",)
_INNER = ("taps", "attention")


class Ends(NamedTuple):
    """The weights before and after the step, and the numbers that it returns."""

    before: dict[Path, Any]
    after: dict[Path, Any]
    scalars: list[Any]


class Captured(NamedTuple):
    """The results of a replay, in the order of the `Capture`'s lists."""

    tensors: list[Any]
    gradients: dict[Path, Any]
    rates: list[Any]
    inputs: list[Any]
    targets: list[Any]
    # The predictions and the loss, or nothing.
    loss: list[Any]


class Capture:
    """What one trace has shown. It holds no array."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.inventory = Inventory(session.selection)
        # The kind and the key of each of the captured tensors.
        self.keys: list[tuple[str, Any]] = []
        # For each call of an optimizer: the label of its rate, and the weights that it is for.
        self.updates: list[tuple[UpdateLabel, list[Path]]] = []
        self.loss_keys: Keys | None = None
        # The layer that gives the predictions, and the function that ends them.
        self.origin: tuple[str, str | None] = ("", None)
        self.returns_gradients = False

    def take(
        self, evaluation: Evaluation, ends: Ends, scalars: Sequence[Keys], shapes: Shapes
    ) -> Captured:
        """`scalars` says where the step returns each number, and `shapes` are the weights'."""
        captured = Captured([], {}, [], [], [], [])
        marks: dict[type, list[tuple[Any, Node]]] = defaultdict(list)
        for node in evaluation.nodes:
            if node.mark and node.mark.role in (_BACKWARD if node.is_backward else _FORWARD):
                marks[type(node.mark.label)].append((node.mark.label, node))
        layers = _layers_of(marks[ModuleLabel], ends.before)
        inputs = self._take_outputs(captured, marks[ModuleLabel], layers)
        self._take_gradients(captured, marks[UpdateLabel], evaluation, ends, shapes)
        losses = _possible_losses(evaluation, ends)
        returned = dict(zip(scalars, ends.scalars, strict=True))
        self.loss_keys = trees.keys_of_loss([x for x in scalars if returned[x] in losses])
        if self._session.wants("data") and inputs:
            captured.inputs.extend(each.value for each in inputs)
            if self.loss_keys is not None:
                self._take_loss(captured, evaluation, ends, returned[self.loss_keys], layers)
        self.returns_gradients = any(each.is_backward for each in ends.after.values())
        self._report_what_is_missing(captured, evaluation)
        return captured

    def _add(self, captured: Captured, kind: str, key: Any, node: Node) -> None:
        if self._session.wants(kind):
            self.keys.append((kind, key))
            captured.tensors.append(node.value)

    def _take_outputs(
        self,
        captured: Captured,
        marks: Sequence[tuple[ModuleLabel, Node]],
        layers: Mapping[Node, Path],
    ) -> list[Node]:
        """Returns the inputs of the model's first call."""
        inventory, counts = self.inventory, Counter[str]()
        forward = [(label, node) for label, node in marks if node in layers]
        outputs = [(label, node) for label, node in forward if label.what == "output"]
        inventory.modules = {layers[node]: (x.source, x.is_block) for x, node in outputs}
        visits, keys = [], {}
        for label, node in outputs:
            name, shape = name_of(layers[node]), node.value.shape
            is_attention = kind_of_module(label.source, True) == "attention" and layers[node]
            if label.is_block and node.parents[0].mark and not is_attention:
                continue  # it only passes on what it was given, or got from a layer inside it
            visits.append(flow.Visit(name, node.parents, [node], shape and (None, *shape[1:])))
            if inventory.admits(layers[node]) and counts[name] < MOST_ACTIVATIONS:
                keys[label.serial] = key = (name, counts[name])
                counts[name] += 1
                self._add(captured, "activations", key, node)
        for label, node in marks:
            if node.is_backward and label.serial in keys:
                self._add(captured, "activation_gradients", keys[label.serial], node)
            elif label.what in _INNER and node in layers and inventory.admits(layers[node]):
                inventory.with_inner_values.add(layers[node])
                self._add(captured, label.what, (name_of(layers[node]), label.source), node)
        given = [(label.serial, node) for label, node in forward if label.what == "input"]
        inputs = [node for serial, node in given if serial == given[0][0]]
        names = {x: f"{flow.INPUT}_{at}" if at else flow.INPUT for at, x in enumerate(inputs)}
        inventory.flow = flow.observed(visits, dict(names.items()), NodeGraph())
        return inputs

    def _take_gradients(
        self,
        captured: Captured,
        marks: Sequence[tuple[UpdateLabel, Node]],
        evaluation: Evaluation,
        ends: Ends,
        shapes: Shapes,
    ) -> None:
        given: dict[int, dict[Path, Node]] = defaultdict(dict)
        for label, node in marks:
            if label.what == "given":
                given[label.update][label.path] = node
        reached_by = _updates_behind(evaluation)
        prefixes = {
            update: _prefix_of(
                gradients, ends, {x: y for x, y in reached_by.items() if update in y}
            )
            for update, gradients in given.items()
        }
        trained = {path for path, node in ends.after.items() if reached_by.get(node)}
        for label, node in marks:
            if (prefix := prefixes.get(label.update)) is None:
                continue
            path = prefix + label.path
            if label.what == "rate" and node.value.ndim == 1:
                self.updates.append((label, [prefix + each for each in given[label.update]]))
                captured.rates.append(node.value)
            elif node.value.shape != shapes.get(path):
                continue
            elif label.what == "gradient" and (path in trained or not trained):
                is_zero = given[label.update][label.path].is_zero
                captured.gradients.setdefault(path, None if is_zero else node.value)
            elif label.what == "state" and self.inventory.admits(path[:-1]):
                self._add(captured, "optimizer_state", (*id_of(path, shapes), label.detail), node)
        for path, node in ends.after.items():
            if path not in trained and (gradient := _gradient_behind(node)):
                trained.add(path)
                captured.gradients[path] = gradient.value
        if trained:
            # A weight that is updated by hand with a gradient of zero is not frozen.
            self.inventory.frozen = {
                path
                for path, node in ends.after.items()
                if path not in trained and (given or node is ends.before[path])
            }
            for path in ends.after.keys() - trained - self.inventory.frozen:
                if any(
                    each.is_zero for each in ends.after[path].ancestors(_alike(ends.after[path]))
                ):
                    captured.gradients[path] = None
        if not self._session.wants("gradients"):
            captured.gradients.clear()

    def _take_loss(
        self,
        captured: Captured,
        evaluation: Evaluation,
        ends: Ends,
        loss: Node,
        layers: Mapping[Node, Path],
    ) -> None:
        """The targets are the arguments that reach the loss other than through the model."""
        near = list(loss.ancestors(lambda each: each not in layers))
        outputs = list(dict.fromkeys(each for each in near if each in layers))
        if not outputs or not (size := outputs[0].value.shape[:1]):
            return
        others = set(near).difference(ends.before.values())
        targets = [x.value for x in evaluation.inputs if x in others and x.value.shape[:1] == size]
        captured.targets.extend(x for x in targets if jax.numpy.issubdtype(x.dtype, np.number))
        if len(outputs) == len(targets) == len(captured.targets) == 1:
            captured.loss.extend((outputs[0].value, loss.value))
            last = next(each for each in outputs[0].ancestors() if not each.mark)
            leaves = (x for x in (outputs[0], *outputs[0].ancestors()) if _is_leaf_output(x))
            if (leaf := next(leaves, None)) in layers:
                is_dense = kind_of_module(leaf.mark.label.source, False) == "dense"  # type: ignore[union-attr]
                is_linear = is_dense and leaf.parents[0] is last  # type: ignore[union-attr]
                function = "linear" if is_linear else activation_named(last.operation)
                self.origin = name_of(layers[leaf]), function  # type: ignore[index]

    def _report_what_is_missing(self, captured: Captured, evaluation: Evaluation) -> None:
        session, warn = self._session, self._session.notices.warn
        if evaluation.repeats_side_effects:
            warn(
                "the step has callbacks with a result, or inside a loop or branch, which happen "
                "twice on each sampled step, as it is replayed. To avoid that, pass replay=False."
            )
        labels = [each.label for each in evaluation.unreachable]
        hidden = {name_of(each.path) for each in labels if type(each) is ModuleLabel}
        if hidden and session.wants("activations"):
            warn(
                f"the output of {', '.join(sorted(hidden)[:8])} cannot be logged, as it is made "
                "inside `cond` or `while_loop`. To silence this, leave activations out of `kinds`."
            )
        if session.wants("gradients") and not captured.gradients and not self.returns_gradients:
            warn(
                "no gradients were seen in a step. They are read where the step makes one update "
                "of the weights in its first argument, outside any `cond` or `scan`. To silence "
                "this, leave gradients out of `kinds`."
            )


def _layers_of(
    marks: Sequence[tuple[ModuleLabel, Node]], weights: Mapping[Path, Node]
) -> dict[Node, Path]:
    """The layer of each mark in the forward pass, unless it is another model's, as a teacher's is.

    A layer is known by the weight that it computes with, and one with none by its neighbours.
    """
    path_of = {node: path for path, node in weights.items()}
    forward = [(label, node) for label, node in marks if not node.is_backward]
    prefixes: dict[Node, Path] = {}
    of_root: dict[int | None, Path] = {None: ()}
    for label, node in forward:
        if label.weight is not None:
            end = label.path + label.weight
            near = node.ancestors(lambda each: not _is_leaf_output(each))
            paths = (path_of[each] for each in near if each in path_of)
            if path := next((each for each in paths if each[-len(end) :] == end), None):
                prefixes[node] = path[: -len(end)]
                of_root.setdefault(label.root, prefixes[node])
    layers = {}
    for label, node in forward:
        if node in prefixes:  # one trace of a jitted function may serve several networks
            of_root[label.root] = prefixes[node]
        if label.root in of_root:
            layers[node] = of_root[label.root] + label.path
    return layers


def _is_leaf_output(node: Node) -> bool:
    label = node.mark and node.mark.label
    return type(label) is ModuleLabel and label.what == "output" and not label.is_block


def _updates_behind(evaluation: Evaluation) -> dict[Node, frozenset[int]]:
    """For each node that comes of an optimizer's call, the serials of those calls."""
    behind: dict[Node, frozenset[int]] = {}
    for node in evaluation.nodes:
        if node.mark and type(label := node.mark.label) is UpdateLabel and label.what == "given":
            behind[node] = frozenset({label.update})
        elif sets := [behind[each] for each in node.parents if each in behind]:
            behind[node] = sets[0].union(*sets[1:])
    return behind


def _prefix_of(
    gradients: Mapping[Path, Node], ends: Ends, reached: Mapping[Node, object]
) -> Path | None:
    """The part of the model that an optimizer's gradients are for. Of twins, the nearest."""
    order = {node: at for at, node in enumerate(reached)}
    first = next(iter(gradients))
    starts = {x[: len(x) - len(first)] for x in ends.after if x[len(x) - len(first) :] == first}
    changes = {
        start: [order[node] for x in gradients if (node := ends.after[start + x]) in order]
        for start in sorted(starts)
        if all(start + each in ends.after for each in gradients)
    }
    if not any(each in order for each in ends.after.values()):  # the update was thrown away
        return next(iter(changes), None)
    return min(filter(changes.get, changes), key=lambda start: changes[start][0], default=None)


def _alike(node: Node) -> Any:
    shape = np.shape(node.value)
    return lambda each: each.value is not None and np.shape(each.value) == shape


def _gradient_behind(weight: Node) -> Node | None:
    """Of an update that is written by hand: the result of a backward pass that it is made of."""
    is_alike = _alike(weight)
    near = weight.ancestors(lambda each: is_alike(each) and not each.is_backward)
    return next((each for each in near if each.is_backward and is_alike(each)), None)


def _possible_losses(evaluation: Evaluation, ends: Ends) -> set[Node]:
    """What varies smoothly with the weights, unlike an accuracy, and comes of no gradient."""
    smooth, late = set(ends.before.values()), set[Node]()
    for node in evaluation.nodes:
        if node.is_backward or not late.isdisjoint(node.parents):
            late.add(node)
        elif not smooth.isdisjoint(node.parents) and node.is_real:
            smooth.add(node)
    return smooth
