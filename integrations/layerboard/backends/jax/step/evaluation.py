"""Getting values out from inside a traced function, through any `grad`, `jit`, `scan` or `vmap`.

An `Evaluation` runs a jaxpr, and has the marked values as results, with the graph of what was
computed from what.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import PartitionSpec

from layerboard.backends.jax import internals
from layerboard.backends.jax.graph import is_literal, operation_of
from layerboard.backends.jax.replay import has_side_effect
from layerboard.backends.jax.step.marks import PRIMITIVE, Mark
from layerboard.model.flow import TensorGraph
from layerboard.model.layers import activation_named

_CALLS = frozenset({"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"})
_WRITES = frozenset({"WriteEffect", "AccumEffect"})


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One value. That of a mark inside a `scan` has all the iterations, on a new first axis."""

    # None if it is local to a loop.
    value: Any
    parents: Sequence["Node"] = ()
    operation: str = ""
    is_backward: bool = False
    mark: Mark | None = None
    is_real: bool = field(init=False)

    def __post_init__(self) -> None:
        dtype = getattr(self.value, "dtype", int)
        self.is_real = jax.numpy.issubdtype(dtype, jax.numpy.floating)

    def ancestors(self, goes_on: Callable[["Node"], object] = bool) -> Iterator["Node"]:
        """The nearest first. The search passes only those for which it `goes_on`."""
        seen, pending = set(self.parents), deque(self.parents)
        while pending:
            yield (node := pending.popleft())
            if goes_on(node):
                pending += (new := [each for each in node.parents if each not in seen])
                seen.update(new)

    @property
    def is_zero(self) -> bool:
        """Whether it is a constant zero, as JAX gives for a gradient where there is none."""
        node = self
        while node.mark or node.operation in ("broadcast_in_dim", "convert_element_type"):
            node = node.parents[0]
        return node.operation == "zero"


class NodeGraph(TensorGraph):
    def parents(self, node: Any) -> Iterable[Hashable]:
        return list(node.parents)

    def operation(self, node: Any) -> str:
        return str(node.operation)


class Evaluation:
    """Runs a closed jaxpr, without the prints and callbacks that have no result."""

    def __init__(self, closed: Any, arguments: Sequence[Any]) -> None:
        if any(type(each).__name__ in _WRITES for each in closed.effects):
            raise ValueError("the step writes to a `jax.Ref`, which a replay would change")
        self.inputs = [Node(each) for each in arguments]
        # In the order in which they were computed.
        self.nodes = list(self.inputs)
        # The marks that lie in a branch or a `while_loop`, whose values cannot leave it.
        self.unreachable: list[Mark] = []
        self.repeats_side_effects = False
        self.outputs = self._run(closed, self.inputs, False, "")

    def _run(self, closed: Any, inputs: Sequence[Node], backward: bool, within: str) -> list[Node]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known.update(zip(jaxpr.constvars, map(Node, getattr(closed, "consts", ())), strict=True))

        def read(variable: Any) -> Node:
            if is_literal(variable):
                return Node(variable.val, operation="zero" if variable.val == 0 else "")
            return known[variable]

        for equation in jaxpr.eqns:
            if equation.outvars or not has_side_effect(equation):
                given = list(map(read, equation.invars))
                is_backward = backward or internals.is_backward(equation)
                results = self._apply(equation, given, is_backward, within)
                known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, given: list[Node], backward: bool, within: str) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        operation = within or _operation(equation, given)
        if name in _CALLS:
            within = operation if activation_named(operation) else ""
            return self._run(params.get("jaxpr") or params["call_jaxpr"], given, backward, within)
        if equation.primitive is PRIMITIVE:
            return [self._add(Node(given[0].value, given, "", backward, params["mark"]))]
        marks = list(_marks_in(equation))
        if marks and name in ("scan", "shard_map"):
            return self._nested(equation, given, backward)
        self.unreachable += marks
        self.repeats_side_effects |= has_side_effect(equation) and not marks
        values = internals.apply(equation, [each.value for each in given])
        return [self._add(Node(each, given, operation, backward)) for each in values]

    def _nested(self, equation: Any, given: list[Node], backward: bool) -> list[Node]:
        """Build the loop or map anew, with its marks as further results."""
        first = len(self.nodes)
        outputs: list[Node] = []

        def body(values: Sequence[Any]) -> tuple[list[Any], dict[int, Node]]:
            del self.nodes[first:]  # it may be traced twice
            inputs = [self._add(Node(x, [y])) for x, y in zip(values, given, strict=True)]
            outputs[:] = self._run(equation.params["jaxpr"], inputs, backward, "")
            inner = enumerate(self.nodes[first:], first)
            return [each.value for each in outputs], {at: each for at, each in inner if each.mark}

        rebuild = _scan if equation.primitive.name == "scan" else _shard_map
        values, marked = rebuild(equation.params, [each.value for each in given], body)
        for at, node in enumerate(self.nodes[first:], first):
            node.value = marked.get(at)
        pairs = zip(values, outputs, strict=True)
        return [self._add(Node(x, [y], "", backward or y.is_backward)) for x, y in pairs]

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node


def _scan(params: Any, values: list[Any], body: Any) -> tuple[list[Any], dict[int, Any]]:
    constants, carried = params["num_consts"], params["num_carry"]

    def iteration(carry: list[Any], sliced: list[Any]) -> Any:
        results, marks = body([*values[:constants], *carry, *sliced])
        return results[:carried], (results[carried:], {at: x.value for at, x in marks.items()})

    initial, sliced = values[constants : constants + carried], values[constants + carried :]
    last, (stacked, marked) = jax.lax.scan(
        iteration, initial, sliced, params["length"], params["reverse"]
    )
    return [*last, *stacked], marked


def _shard_map(params: Any, values: list[Any], body: Any) -> tuple[list[Any], dict[int, Any]]:
    def on_device(*shards: Any) -> Any:
        results, marks = body(shards)
        own, shared = {}, {}
        for at, each in marks.items():
            if each.mark.is_per_example or internals.varies_by_device(each.value):
                own[at] = jax.numpy.atleast_1d(each.value)
            else:
                shared[at] = each.value
        return tuple(results), own, shared

    axes = internals.mapped_axes(params)
    results, own, shared = jax.shard_map(
        on_device,
        mesh=params["mesh"],
        in_specs=params["in_specs"],
        out_specs=(params["out_specs"], PartitionSpec(tuple(sorted(axes))), PartitionSpec()),
        axis_names=axes,
        check_vma=params["check_vma"],
    )(*values)
    return list(results), own | shared


def _operation(equation: Any, given: Sequence[Node]) -> str:
    is_relu = equation.primitive.name == "max" and any(each.is_zero for each in given)
    return internals.function_of_nn(equation) or ("relu" if is_relu else operation_of(equation))


def _marks_in(equation: Any) -> Iterator[Mark]:
    if equation.primitive is PRIMITIVE:
        yield equation.params["mark"]
    for jaxpr in internals.jaxprs_in(equation):
        for each in jaxpr.eqns:
            yield from _marks_in(each)
