"""The user's graph, for the Graphs tab."""

import tensorflow.compat.v1 as tf

from layerboard.tf1.gate import is_ours

LARGEST_CONSTANT_BYTES = 1024


def stripped(graph: tf.Graph) -> bytes:
    """The graph without our own ops, and without the values of large constants."""
    whole = graph.as_graph_def(add_shapes=True)
    for position in reversed(range(len(whole.node))):
        if is_ours(whole.node[position].name):
            del whole.node[position]
    for nodes in (whole.node, *(function.node_def for function in whole.library.function)):
        for node in nodes:
            node.input[:] = [name for name in node.input if not is_ours(name)]
            if node.op == "Const":
                _strip(node.attr["value"].tensor)
    return bytes(whole.SerializeToString())


def _strip(tensor: "tf.TensorProto") -> None:
    if tensor.ByteSize() > LARGEST_CONSTANT_BYTES:
        for field, _ in tensor.ListFields():
            if field.name not in ("dtype", "tensor_shape"):
                tensor.ClearField(field.name)
