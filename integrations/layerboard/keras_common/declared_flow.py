"""The data flow that a functional or sequential model declares, for when no step is captured."""

from typing import Any

from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import MOST_SOURCES, DataFlow, Source, nearest
from layerboard.model.layers import Call


def declared_flow(watched: WatchedModel) -> DataFlow:
    flow = DataFlow()

    def follow(block: Any, inputs: tuple[Source, ...]) -> tuple[Source, ...] | None:
        """Add a model's calls. Returns the sources of its output, or None for any other layer."""
        sources_of: dict[int, tuple[Source, ...]] = {}
        sources = None
        for node in watched.internals.nodes(block):
            read = (each for parent in node.parents for each in sources_of.get(parent, ()))
            sources = nearest(read, max(MOST_SOURCES, len(node.parents)))
            entry = watched.inventory.entries.get(id(node.layer))
            if node.is_input:
                sources = inputs or (node.layer.name,)
            elif entry and (nested := follow(node.layer, sources)) is not None:
                sources = nested
            elif entry:
                flow.calls.append(Call(entry.name, sources))
                sources = (len(flow.calls) - 1,)
                output = node.outputs[0] if isinstance(node.outputs, list | tuple) else node.outputs
                flow.shapes.setdefault(entry.name, tuple(getattr(output, "shape", ())))
            sources_of[node.key] = sources
        return sources

    follow(watched.model, ())
    return flow
