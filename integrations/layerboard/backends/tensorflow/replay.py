"""Undoing what a replayed function wrote to its variables, and finding its other effects."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from layerboard.backends.tensorflow import internals

READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
_SIDE_EFFECT = re.compile(r"Write\w*Summary|Print(V2)?")
_IRREVERSIBLE = re.compile(r"\w*IteratorGetNext\w*|Queue\w+|LookupTable(Insert|Remove)\w*")


class Saver:
    """`save()` returns the variables' values, and `restore(values)` puts them back.

    TensorFlow copies a buffer only if it is written while the values are held.
    """

    def __init__(self, variables: Iterable[Any]) -> None:
        variables = list(variables)

        def restore(values: Sequence[Any]) -> None:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value, read_value=False)

        def save() -> list[Any]:
            return [each.read_value() for each in variables]

        # Traced here, or TensorFlow would warn of retracing once a process has had a few models.
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in variables]
        self.save = tf.function(save, autograph=False).get_concrete_function()
        self.restore = tf.function(restore, autograph=False).get_concrete_function(specs)


def only_read_by(function: Any) -> set[int]:
    """The ids of the variable handles that a function surely does not write through.

    Leaving those out matters for embedding tables, which TensorFlow copies whenever they are read.
    """
    return {
        id(outer)
        for outer, inner in internals.captures_of(function)
        if all(each.type in READS for each in inner.consumers())
    }


def has_side_effects(function: Any) -> bool:
    """Whether a concrete function, or one that it calls, prints or writes a summary."""
    return _has_operation(function, _SIDE_EFFECT)


def uses_up_data(function: Any) -> bool:
    """Whether it reads from an iterator or a queue, or writes to a table. That cannot be undone."""
    return _has_operation(function, _IRREVERSIBLE)


def _has_operation(function: Any, pattern: re.Pattern[str]) -> bool:
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return any(pattern.fullmatch(node.op) for node in nodes)
