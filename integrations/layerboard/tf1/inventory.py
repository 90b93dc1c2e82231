"""Finding the layers of a bare graph: their variables, their names and their outputs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import tensorflow.compat.v1 as tf

from layerboard.model.flow import nearest
from layerboard.model.layers import Call
from layerboard.tf1 import internals, recurrence
from layerboard.tf1.patterns import Match, Matcher
from layerboard.tf1.subgraph import SHAPE_OPS, Subgraph, common_scope, is_inside, leaf_of, scope_of

# A variable with one of these names comes from a library, which gives each layer its own scope.
_KERAS_NAMES = frozenset(
    {"kernel", "recurrent_kernel", "depthwise_kernel", "pointwise_kernel", "bias"}
    | {"gamma", "beta", "embeddings"}
)
_LIBRARY_NAMES = _KERAS_NAMES | {"weights", "depthwise_weights", "pointwise_weights", "biases"}
# Scopes that TensorFlow's own functions open around a product.
_INNER_SCOPES = re.compile(r"((^|/)(Tensordot|einsum|conv1d|batchnorm|while|cond)(_\d+)?)+$")
_CELL = re.compile(r"(lstm|gru|rnn)_?cell(_\d+)?$", re.IGNORECASE)
# Of the layers that feed one call, as along a residual stream, only the latest are recorded.
_MOST_INPUTS = 64
# Ops that run a function, whose tensors cannot be reached.
_OPAQUE = re.compile(r"(Stateless|Stateful)?(While|If|Case|PartitionedCall)")


@dataclass(eq=False)
class GraphLayer:
    name: str
    # By the name that the layer gives each.
    variables: dict[str, tf.Variable] = field(default_factory=dict)
    buffers: dict[str, tf.Variable] = field(default_factory=dict)
    kind: str = "other"
    type: str = "Variable"
    # The output of each call. It cannot be read if it is in a loop, a branch, a function or XLA.
    outputs: list[tf.Tensor] = field(default_factory=list)
    is_readable: bool = True
    # Whether the output of the cell around it stands for its own.
    is_part_of_cell: bool = False
    unit_axis: int = -1
    activation: str | None = None
    followed_by: str | None = None
    matches: list[Match] = field(default_factory=list)

    @property
    def lacks_output(self) -> bool:
        """Whether it is a layer, unlike a lone variable, and yet no output was recognized."""
        is_layer = self.kind != "other" or any(map(_is_from_a_library, self.variables.values()))
        return is_layer and not self.outputs

    def add(self, name: str, variable: tf.Variable) -> None:
        self.variables[variable.op.name if name in self.variables else name] = variable


class Inventory:
    """The layers that `loss` depends on, and those of the `trained` variables."""

    def __init__(self, loss: tf.Tensor, trained: Sequence[tf.Variable]) -> None:
        self._subgraph = Subgraph([loss])
        known = (*tf.trainable_variables(), *tf.global_variables())
        self._variables = {
            each.op.name: each
            for each in (*(each for each in known if each.op in self._subgraph), *trained)
            if each.dtype.is_floating
        }
        self._trainable = {each.op.name for each in (*tf.trainable_variables(), *trained)}
        self._uses = {name: self._subgraph.uses(each) for name, each in self._variables.items()}
        self._matcher = Matcher(self._subgraph, self._variables)
        self.layers = self._group()
        statistics: dict[str, dict[str, tf.Variable]] = defaultdict(dict)
        for each in tf.global_variables(".*/moving_(mean|variance):"):
            statistics[scope_of(each.op.name)][leaf_of(each.op.name)] = each
        for layer in self.layers:
            if layer.variables.keys() & {"gamma", "beta"}:
                layer.buffers = statistics[scope_of(next(iter(layer.variables.values())).op.name)]
            _classify(layer)
            self._find_outputs(layer)
        self._read_cells_after_their_loops()

    def calls(self, layers: Iterable[GraphLayer]) -> list[Call]:
        """How data flows between these layers, whatever ops lie between them.

        A layer's first call stands for all of its calls as an input. Otherwise a running sum over
        an unrolled loop would make each call an input of all that follow.
        """
        ends = {self._end_of(tensor): layer.name for layer in layers for tensor in layer.outputs}
        positions = {op: at for at, op in enumerate(op for op in self._subgraph if op in ends)}
        first_calls: dict[str, int] = {}
        # For each op, the calls that its result comes from.
        sources: dict[tf.Operation, tuple[int, ...]] = {}
        calls = {}
        for op in (*self._subgraph, *self._subgraph):  # twice, to go round the loops
            inputs = () if op.type in SHAPE_OPS else op.inputs
            found = nearest(
                (at for each in inputs for at in sources.get(each.op, ())), _MOST_INPUTS
            )
            if (at := positions.get(op)) is not None:
                calls[at] = Call(ends[op], tuple(each for each in found if each < at))
                found = (first_calls.setdefault(ends[op], at),)
            sources[op] = found
        return list(calls.values())

    def _end_of(self, output: tf.Tensor) -> tf.Operation:
        return output.op if output.op in self._subgraph else output.op.inputs[0].op

    def _group(self) -> list[GraphLayer]:
        by_scope: dict[str, GraphLayer] = {}
        by_result: dict[tf.Operation, GraphLayer] = {}
        owners: dict[str, GraphLayer] = {}

        def place(variable: tf.Variable, layer: GraphLayer | None, role: str) -> GraphLayer:
            name = variable.op.name
            if layer is None and _is_from_a_library(variable):
                layer = by_scope.setdefault(scope_of(name), GraphLayer(scope_of(name)))
            owners[name] = layer = layer or GraphLayer("")
            own_name = _is_from_a_library(variable) or role in layer.variables
            layer.add(leaf_of(name) if own_name else role, variable)
            return layer

        for name, variable in self._variables.items():
            match = self._matcher.match(variable, self._uses[name])
            if match and not _is_a_statistic(name, match.kind, self._trainable):
                result = match.calls[0][1].op
                sibling = None if _is_from_a_library(variable) else by_result.get(result)
                by_result[result] = layer = place(variable, sibling, "kernel")
                layer.matches.append(match)
                if match.bias is not None and match.bias.op.name not in owners:
                    place(match.bias, layer, "bias")
        for kernel, bias in self._pairs_in_functions(set(owners)):
            place(bias, place(kernel, None, "kernel"), "bias")
        for name, variable in self._variables.items():
            if name not in owners and (name in self._trainable or _is_from_a_library(variable)):
                place(variable, None, "kernel")
        layers = list(dict.fromkeys(owners[name] for name in self._variables if name in owners))
        _name(layers)
        return layers

    def _pairs_in_functions(self, placed: set[str]) -> Iterable[tuple[tf.Variable, tf.Variable]]:
        """Kernels and their biases that are used inside a function, matched by their shapes."""
        by_scope = defaultdict(list)
        for name, variable in self._variables.items():
            if name not in placed and name in self._trainable and self._opaque_uses(variable):
                by_scope[scope_of(name)].append(variable)
        for variables in by_scope.values():
            if len(variables) == 2:
                bias, kernel = sorted(variables, key=lambda each: each.shape.rank)
                if kernel.shape.rank > 1 and kernel.shape[-1:] == bias.shape:
                    yield kernel, bias

    def _opaque_uses(self, variable: tf.Variable) -> list[tf.Operation]:
        return [op for op, _ in self._uses[variable.op.name] if _OPAQUE.fullmatch(op.type)]

    def _find_outputs(self, layer: GraphLayer) -> None:
        variables = list(layer.variables.values())
        is_keras = _is_from_a_library(variables[0], _KERAS_NAMES)
        match = layer.matches[-1] if layer.matches else None
        if is_keras and layer.kind in ("normalization", "recurrent"):
            layer.outputs = self._exits(layer)
        if match:
            layer.unit_axis = match.unit_axis
        if match and not layer.outputs:
            for _, result in match.calls:
                if is_keras or layer.kind not in ("normalization", "embedding"):
                    scope = _INNER_SCOPES.sub("", scope_of(result.op.name)) if is_keras else None
                    result, layer.activation = self._matcher.activated(result, scope or None)
                layer.outputs.append(result)
        if layer.outputs:
            layer.is_readable = all(map(is_readable, layer.outputs))
            layer.followed_by = self._matcher.activated(layer.outputs[0], None)[1]
        elif ops := [op for each in variables for op in self._opaque_uses(each) if op.outputs]:
            layer.outputs, layer.is_readable = [ops[0].outputs[0]], False

    def _read_cells_after_their_loops(self) -> None:
        """What a loop returns is the output of its last layer, if that is a recurrent cell."""
        last_in: dict[str, GraphLayer] = {}
        for layer in (each for each in self.layers if not each.is_readable):
            uses = (op for each in layer.variables.values() for op, _ in self._uses[each.op.name])
            last_in |= dict.fromkeys(filter(None, map(recurrence.loop_of, uses)), layer)
        for loop, layer in last_in.items():
            result = recurrence.result_of(loop, self._subgraph)
            if result is not None and is_readable(result) and (cell := self._cell_of(layer)):
                cell.outputs = [*(cell.outputs if cell.is_readable else ()), result]
                cell.is_readable, cell.unit_axis, cell.followed_by = True, -1, None

    def _cell_of(self, layer: GraphLayer) -> GraphLayer | None:
        """A `GRUCell` has its variables in two layers inside it, and gets one of its own."""
        name = layer.name.rpartition(".")[0]
        if layer.kind == "recurrent":
            return layer
        if not _CELL.search(name):
            return None
        for each in self.layers:
            if each.name == name:
                return each
            each.is_part_of_cell |= each.name.startswith(f"{name}.")
        cell = GraphLayer(name, kind="recurrent", type="RNNCell")
        self.layers.insert(self.layers.index(layer) + 1, cell)
        return cell

    def _exits(self, layer: GraphLayer) -> list[tf.Tensor]:
        """The tensors that leave the scopes in which a library's layer was called."""
        names = [each.op.name for each in layer.variables.values()]
        stem = re.sub(r"_\d+$", "", leaf_of(scope_of(names[0])))
        pattern = re.compile(rf"(.*/)?{re.escape(stem)}(_\d+)?(?=/)")
        uses = (op for name in names for op, _ in self._uses[name])
        pending = [(op, found[0]) for op in uses if (found := pattern.match(op.name))]
        seen, exits = set(pending), {}
        while pending:
            op, scope = pending.pop()
            for tensor in op.outputs:
                for consumer in self._subgraph.consumers(tensor):
                    if not is_inside(consumer.name, scope):
                        exits[tensor.name] = tensor
                    elif (consumer, scope) not in seen:
                        seen.add((consumer, scope))
                        pending.append((consumer, scope))
        wanted = (e for e in exits.values() if e.dtype.is_floating and e.shape.rank not in (0, 1))
        return sorted(wanted, key=lambda each: (self._subgraph.position[each.op], each.value_index))


def _is_from_a_library(variable: tf.Variable, names: frozenset[str] = _LIBRARY_NAMES) -> bool:
    return "/" in variable.op.name and leaf_of(variable.op.name) in names


def _is_a_statistic(name: str, kind: str, trainable: set[str]) -> bool:
    """A running mean is multiplied by the same root as a normalization's scale."""
    return kind == "normalization" and name not in trainable and leaf_of(name) != "gamma"


def is_readable(tensor: tf.Tensor) -> bool:
    return tensor.graph.is_fetchable(tensor.op) and not internals.is_marked_for_xla(tensor.op)


def _name(layers: Sequence[GraphLayer]) -> None:
    """Layers that would share a name, or have none, take their kernels' names."""
    wanted = [layer.name or _scope_by_role(layer) for layer in layers]
    counts, taken = Counter(wanted), set()
    for layer, name in zip(layers, wanted, strict=True):
        if not layer.name and (not name or counts[name] > 1):
            kernel = next(iter(layer.variables.values())).op.name
            name = f"{name}/{kernel}" if name and "/" not in kernel else kernel
        layer.name = name.replace("/", ".")
        while layer.name in taken:
            layer.name += "_"
        taken.add(layer.name)


def _scope_by_role(layer: GraphLayer) -> str:
    """The scope of a hand-written layer: where it computes, unless its variables say more."""
    scopes = {scope_of(each.op.name) for each in layer.variables.values()}
    home = common_scope(scopes)
    if not layer.matches:
        return home if len(layer.variables) > 1 else ""
    product, result = layer.matches[0].calls[0]
    site = _INNER_SCOPES.sub("", common_scope(map(scope_of, (product.name, result.op.name))))
    # The second case is layer/weights/Variable, layer/biases/Variable and layer/sum/MatMul.
    return home if home and (is_inside(home, site) or len(scopes) > 1) else site


def _classify(layer: GraphLayer) -> None:
    names, stem = layer.variables.keys(), layer.name.rpartition(".")[2].lower()
    rank = max(each.shape.rank for each in layer.variables.values())
    if layer.matches:
        layer.kind, layer.type = layer.matches[0].kind, layer.matches[0].type
    elif "embeddings" in names:
        layer.kind, layer.type = "embedding", "Embedding"
    elif len(names) > 1 and rank > 2:
        layer.kind, layer.type = "convolution", f"Conv{rank - 2}D"
    elif len(names) > 1 and rank == 2:
        layer.kind, layer.type = "dense", "Dense"

    if names & {"gamma", "beta"}:
        layer.kind = "normalization"
        layer.type = "BatchNormalization" if layer.buffers else "LayerNormalization"
    elif names & {"pointwise_kernel", "pointwise_weights"}:
        layer.type = f"SeparableConv{rank - 2}D"
    elif "recurrent_kernel" in names or _CELL.search(stem):
        layer.kind, layer.type = "recurrent", "RNNCell"
