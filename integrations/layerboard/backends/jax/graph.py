"""Which of JAX's arrays was computed from which."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np

from layerboard.backends.jax import internals
from layerboard.model.flow import TensorGraph


class JaxprGraph(TensorGraph):
    """The tracers of `trace`, or plain arrays. Their links are known once the jaxpr is `read`."""

    def __init__(self, trace: Any) -> None:
        super().__init__()
        self._trace = trace
        self.marked: list[Any] = []
        self._marks: dict[Hashable, None] = {}
        self._equations: dict[Hashable, Any] = {}
        self._nodes: dict[Any, Hashable] = {}

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def reach(self, tensor: Any) -> Any:
        tensor = internals.primal(tensor)
        if not isinstance(tensor, jax.core.Tracer):
            return tensor
        if self._trace is not None and internals.trace_of(tensor) is self._trace:
            return tensor
        internals.check_primal()
        return None

    def node(self, tensor: Any) -> Hashable:
        node = super().node(tensor)
        if self._trace is not None and node not in self._marks:
            self._marks[node] = None
            self.marked.append(tensor)
        return node

    def read(self, jaxpr: Any, variables: Sequence[Any]) -> None:
        """`variables` are those of the `marked` tracers."""
        pairs = zip(variables, self._marks, strict=True)
        self._nodes = {each: node for each, node in pairs if not is_literal(each)}
        for equation in jaxpr.eqns:
            for each in equation.outvars:
                self._equations[self._nodes.get(each, each)] = equation

    def parents(self, node: Any) -> Iterable[Hashable]:
        inputs = self._equations[node].invars if node in self._equations else ()
        return [self._nodes.get(each, each) for each in inputs if not is_literal(each)]

    def operation(self, node: Any) -> str:
        return operation_of(self._equations[node])

    def is_opaque(self, node: Any) -> bool:
        return self._trace is None

    def is_zero(self, variable: Any) -> bool:
        """Whether one of the jaxpr's variables is a constant zero."""
        while not is_literal(variable):
            equation = self._equations.get(variable)
            if equation is None or equation.primitive.name != "broadcast_in_dim":
                return False
            variable = equation.invars[0]
        return not np.any(variable.val)


def operation_of(equation: Any) -> str:
    """The name of its primitive, or of the jitted function that it calls."""
    name = str(equation.params.get("name", equation.primitive.name))
    return "sigmoid" if name == "logistic" else name


def is_literal(variable: Any) -> bool:
    return isinstance(variable, jax.extend.core.Literal)
