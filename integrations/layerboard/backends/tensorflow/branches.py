"""Moving work into a branch, so that the graph outside it is optimized as it was before."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

# TensorFlow regroups a chain of these, which changes its rounding, unless a link has another use.
_ARITHMETIC = frozenset(
    {"Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "Neg", "Cast", "Identity", "Reshape"}
)


def to_copy(tensors: Sequence[Any], needed: Sequence[Any]) -> list[Any]:
    """The arithmetic that ends in these tensors, and what serves only them or that, in order."""
    wanted = {each.op for each in tensors if tf.is_symbolic_tensor(each)}
    kept = {each.op for each in needed if tf.is_symbolic_tensor(each)}
    found: list[Any] = []
    # Those of them that nothing else needs.
    ours: set[Any] = set()
    for op in reversed(tf.compat.v1.get_default_graph().get_operations()):
        if op in wanted and op.inputs and not op.op_def.is_stateful:
            is_call = any(each.type == "func" for each in op.op_def.attr)
            has_other_uses = op in kept or any(
                x not in ours for each in op.outputs for x in each.consumers()
            )
            if op.type in _ARITHMETIC or not (is_call or has_other_uses):
                found.append(op)
                ours.update(() if has_other_uses else [op])
                wanted.update(each.op for each in op.inputs)
    return found[::-1]


def copied(operations: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """The tensors, from copies of these operations. TensorFlow drops the unused originals."""
    graph = tf.compat.v1.get_default_graph()
    copies: dict[Any, Any] = {}
    for op in operations:
        inputs = [copies.get(each.ref(), each) for each in op.inputs]
        types = [each.dtype for each in op.outputs]
        attributes = {name: each for name, each in op.node_def.attr.items() if name[0] != "_"}
        with tf.device(op.device):
            outputs = graph.create_op(op.type, inputs, types, attrs=attributes).outputs
        copies.update(zip((each.ref() for each in op.outputs), outputs, strict=True))
    return [copies.get(each.ref(), each) for each in tensors]
