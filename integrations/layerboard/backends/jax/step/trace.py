"""One trace of a step: its graph, the taps' marks in it, and what goes in and comes out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax

from layerboard.backends.jax.step.evaluation import Evaluation, Node
from layerboard.backends.jax.step.trees import Keys, Path, Shapes

_Label = TypeVar("_Label")


@jax.tree_util.register_dataclass
@dataclass
class Tensor:
    """A result of the replay, with its place in a sample."""

    kind: str = field(metadata={"static": True})
    key: Any = field(metadata={"static": True})
    value: Any


class Trace(NamedTuple):
    graph: Evaluation
    # The weights before and after the step, if it returns them, and their shapes on one replica.
    before: dict[Path, Node]
    after: dict[Path, Node]
    shapes: Shapes
    # The real numbers that the step returns.
    scalars: dict[Keys, Node]

    def marks(self, kind: type[_Label], backward: bool = False) -> Iterator[tuple[_Label, Node]]:
        """Those of the forward pass, or their gradients. What `remat` repeats is neither."""
        roles = ("gradient",) if backward else ("value", "aside")
        for node in self.graph.nodes:
            is_wanted = node.mark and node.is_backward == backward and node.mark.role in roles
            if is_wanted and node.mark and isinstance(node.mark.label, kind):
                yield node.mark.label, node
