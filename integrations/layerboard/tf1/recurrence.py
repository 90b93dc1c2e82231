"""The output of a recurrent cell that runs inside a loop, as under `dynamic_rnn`."""

import re

import tensorflow.compat.v1 as tf

from layerboard.tf1.subgraph import Subgraph, is_inside, scope_of

_LOOP = re.compile(r"(.*?/)??while(_\d+)?(?=/|$)")
_NEW_LOOPS = frozenset({"While", "StatelessWhile"})
# What gathers the steps' outputs into one tensor, with the batch first.
_STACKING = frozenset({"Identity", "TensorArrayGatherV3", "TensorListStack", "Transpose"})


def loop_of(op: tf.Operation) -> str | None:
    """The name of the outermost loop that this op is, or lies in."""
    found = _LOOP.match(op.name)
    return found[0] if found else None


def result_of(loop: str, subgraph: Subgraph) -> tf.Tensor | None:
    """The whole sequence if the loss reads that, and otherwise the final state: an LSTM's `h`."""
    pending = [
        tensor
        for op in subgraph
        if (op.type in _NEW_LOOPS and op.name == loop)
        or (op.type == "Exit" and scope_of(op.name) == loop)
        for tensor in op.outputs
    ]
    results, scope = [], scope_of(loop)
    while pending:
        consumers = subgraph.consumers(tensor := pending.pop())
        stacking = [op for op in consumers if op.type in _STACKING and is_inside(op.name, scope)]
        pending += [op.outputs[0] for op in stacking]
        is_read = len(stacking) < len(consumers)
        if is_read and tensor.dtype.is_floating and (tensor.shape.rank or 0) > 1:
            results.append(tensor)
    return max(
        results,
        key=lambda each: (each.shape.rank, subgraph.position[each.op], each.value_index),
        default=None,
    )
