"""The data flow between layers, read from an array library's own record of one forward pass."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from layerboard.model.layers import Call, Shape, activation_named

INPUT = "input"
# A running sum depends on every call before it. Listing them all for each call would be quadratic.
MOST_SOURCES = 32

# The position of an earlier call, or the name of one of the model's inputs.
Source = int | str
_Source = TypeVar("_Source", bound=Source)


class Opaque:
    """A node for a tensor that does not say what it was computed from."""


class TensorGraph:
    """Which tensor was computed from which. This base class knows only their identity."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[weakref.ref[Any], Opaque]] = {}

    def is_tensor(self, value: Any) -> bool:
        """Whether `value` holds data, unlike the placeholders that layers are built with."""
        raise NotImplementedError

    def reach(self, tensor: Any) -> Any:
        """`tensor` in a form that the step can return; None if it is local to a loop or branch."""
        return tensor

    def divide(self, gradient: Any, by: Any) -> Any:
        return gradient / by

    def node(self, tensor: Any) -> Hashable:
        known = self._seen.get(id(tensor))
        if known is None or known[0]() is not tensor:
            self._seen[id(tensor)] = known = (weakref.ref(tensor), Opaque())
        return known[1]

    def parents(self, node: Any) -> Iterable[Hashable]:
        return ()

    def operation(self, node: Any) -> str:
        return ""

    def is_opaque(self, node: Any) -> bool:
        return isinstance(node, Opaque)


class Visit(NamedTuple):
    """One call of a layer. `reads` are its inputs or, for a block of layers, its own outputs."""

    layer: str
    reads: Sequence[Hashable]
    outputs: Sequence[Hashable]
    shape: Shape | None


@dataclass
class DataFlow:
    calls: list[Call] = field(default_factory=list)
    shapes: dict[str, Shape] = field(default_factory=dict)
    # The activation function that the model's code applies to a layer's output.
    followed_by: dict[str, str] = field(default_factory=dict)
    # The one that a layer's own code applies last.
    ends_with: dict[str, str] = field(default_factory=dict)
    # The layers that were called other than with `training=False`, as a teacher is.
    in_training: set[str] = field(default_factory=set)


def nearest(sources: Iterable[_Source], most: int = MOST_SOURCES) -> tuple[_Source, ...]:
    """The distinct sources, in their order. Of more than `most`, the latest calls are kept."""
    distinct = tuple(dict.fromkeys(sources))
    if len(distinct) <= most:
        return distinct
    latest = set(sorted(distinct, key=lambda each: each if isinstance(each, int) else -1)[-most:])
    return tuple(each for each in distinct if each in latest)


def observed(visits: Sequence[Visit], inputs: dict[Hashable, str], graph: TensorGraph) -> DataFlow:
    """Which calls feed which. Each of the graph's nodes is looked at once."""
    flow = DataFlow()
    made_by: dict[Hashable, int] = {}
    sources_of: dict[Hashable, tuple[Source, ...]] = {key: (name,) for key, name in inputs.items()}

    def find_sources(start: Hashable) -> tuple[Source, ...]:
        # Depth first. A node comes up twice: without its parents, and again once they are done.
        stack: list[tuple[Hashable, list[Hashable] | None]] = [(start, None)]
        while stack:
            node, parents = stack.pop()
            if parents:
                sources_of[node] = nearest(x for each in parents for x in sources_of[each])
                if function := activation_named(graph.operation(node)):
                    for each in filter(made_by.__contains__, parents):
                        flow.followed_by.setdefault(visits[made_by[each]].layer, function)
            elif node not in sources_of:
                sources_of[node], parents = (), list(graph.parents(node))
                stack += [(node, parents), *((each, None) for each in reversed(parents))]
        return sources_of[start]

    # Where the graph keeps no record, the likeliest source is the layer before.
    first = next(iter(inputs.values()), INPUT)
    likeliest: Source = first
    for position, visit in enumerate(visits):
        found = (source for node in visit.reads for source in find_sources(node))
        sources = nearest(found, max(MOST_SOURCES, len(visit.reads)))
        flow.calls.append(Call(visit.layer, sources or (likeliest,)))
        for node in visit.outputs:
            is_computed = node not in made_by and any(True for _ in graph.parents(node))
            if is_computed and (function := activation_named(graph.operation(node))):
                flow.ends_with.setdefault(visit.layer, function)
            made_by[node], sources_of[node] = position, (position,)
        likeliest = position if all(map(graph.is_opaque, visit.outputs)) else first
        if visit.shape is not None:
            flow.shapes.setdefault(visit.layer, visit.shape)
    return flow
