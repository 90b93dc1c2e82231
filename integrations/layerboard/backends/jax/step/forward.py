"""What a trace shows of the forward pass: the layers, their outputs, and the flow between them."""

from collections import Counter
from collections.abc import Hashable, Iterator

from layerboard.backends.jax.step.evaluation import Node, NodeGraph
from layerboard.backends.jax.step.inventory import Inventory, kind_of_module, name_of
from layerboard.backends.jax.step.marks import ModuleLabel
from layerboard.backends.jax.step.trace import Tensor, Trace
from layerboard.backends.jax.step.trees import Path
from layerboard.model import flow
from layerboard.model.layers import activation_named
from layerboard.model.tags import MOST_ACTIVATIONS


class Forward:
    """It fills in the `inventory`."""

    def __init__(self, trace: Trace, inventory: Inventory) -> None:
        self._inventory = inventory
        self.layers = _layers_of(trace)
        self._labels = {node: x for x, node in trace.marks(ModuleLabel) if node in self.layers}
        # Of the model's first call.
        given = self._marked("input")
        self.inputs = [node for label, node in given if label.serial == given[0][0].serial]
        outputs = self._marked("output")
        inventory.modules = {self.layers[node]: (x.source, x.is_block) for x, node in outputs}
        inventory.modes = {
            name_of(self.layers[node]): label.is_training
            for label, node in outputs
            if label.is_training is not None
        }
        outputs = [(label, node) for label, node in outputs if self._computes(label, node)]
        inventory.flow = self._flow([node for _, node in outputs])
        self.tensors = [*self._activations(outputs, trace), *self._inner_values()]

    def origin_of(self, predictions: Node) -> tuple[str, str | None]:
        """The last layer before them, and the function that ends them."""
        leaf = next(filter(_is_leaf_output, (predictions, *predictions.ancestors())), None)
        if leaf is None or leaf not in self.layers:
            return "", None
        last = next(each for each in predictions.ancestors() if not each.mark)
        is_dense = kind_of_module(self._labels[leaf].source, False) == "dense"
        is_linear = is_dense and leaf.parents[0] is last
        function = "linear" if is_linear else activation_named(last.operation)
        return name_of(self.layers[leaf]), function

    def _marked(self, *what: str) -> list[tuple[ModuleLabel, Node]]:
        return [(label, node) for node, label in self._labels.items() if label.what in what]

    def _computes(self, label: ModuleLabel, output: Node) -> bool:
        """False for a block that only passes on its input, or the output of a layer inside it."""
        is_attention = kind_of_module(label.source, True) == "attention" and self.layers[output]
        return bool(is_attention or not (label.is_block and output.parents[0].mark))

    def _flow(self, outputs: list[Node]) -> flow.DataFlow:
        visits = []
        for node in outputs:
            shape = node.value.shape and (None, *node.value.shape[1:])
            visits.append(flow.Visit(name_of(self.layers[node]), node.parents, [node], shape))
        names: dict[Hashable, str] = {
            node: f"{flow.INPUT}_{at}" if at else flow.INPUT for at, node in enumerate(self.inputs)
        }
        observed = flow.observed(visits, names, NodeGraph())
        for node in outputs:  # each is a mark, which follows the layer's own last operation
            if function := activation_named(node.parents[0].operation):
                observed.ends_with.setdefault(name_of(self.layers[node]), function)
        return observed

    def _activations(
        self, outputs: list[tuple[ModuleLabel, Node]], trace: Trace
    ) -> Iterator[Tensor]:
        keys, counts = {}, Counter[Path]()
        for label, node in outputs:
            layer = self.layers[node]
            if self._inventory.admits(layer) and counts[layer] < MOST_ACTIVATIONS:
                keys[label.serial] = name_of(layer), counts[layer]
                counts[layer] += 1
                yield Tensor("activations", keys[label.serial], node.value)
        for label, node in trace.marks(ModuleLabel, backward=True):
            if label.serial in keys:
                yield Tensor("activation_gradients", keys[label.serial], node.value)

    def _inner_values(self) -> Iterator[Tensor]:
        for label, node in self._marked("taps", "attention"):
            if self._inventory.admits(layer := self.layers[node]):
                self._inventory.with_inner_values.add(layer)
                yield Tensor(label.what, (name_of(layer), label.source), node.value)


def _layers_of(trace: Trace) -> dict[Node, Path]:
    """The layer of each mark, unless it is another model's, as a teacher's is.

    A layer is known by the weight that it computes with, and one with none by its neighbours.
    """
    path_of = {node: path for path, node in trace.before.items()}
    marks = list(trace.marks(ModuleLabel))
    prefixes: dict[Node, Path] = {}
    of_root: dict[int | None, Path] = {None: ()}
    for label, node in marks:
        if label.weight is not None:
            end = label.path + label.weight
            near = node.ancestors(lambda each: not _is_leaf_output(each))
            paths = (path_of[each] for each in near if each in path_of)
            if path := next((each for each in paths if each[-len(end) :] == end), None):
                prefixes[node] = path[: -len(end)]
                of_root.setdefault(label.root, prefixes[node])
    layers = {}
    for label, node in marks:
        if node in prefixes:  # one trace of a jitted function may serve several networks
            of_root[label.root] = prefixes[node]
        if label.root in of_root:
            layers[node] = of_root[label.root] + label.path
    return layers


def _is_leaf_output(node: Node) -> bool:
    label = node.mark and node.mark.label
    return type(label) is ModuleLabel and label.what == "output" and not label.is_block
