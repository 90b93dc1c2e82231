"""Writing the user's own summary ops from the train op.

An op that the train op merely waited for would run on every step. So each summary, and whatever it
needs beyond the training step's own tensors, is copied to behind a gate. Scalars are copied with no
gate, as they are written on every step.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from layerboard.session.session import Session
from layerboard.tf1.gate import Gate
from layerboard.tf1.subgraph import VARIABLE_OPS

_LOOP_EXITS = frozenset({"Exit", "RefExit"})
# Ops with a state, of which a copy changes nothing that the user's graph can see.
_HARMLESS = re.compile(
    r"ReadVariableOp|ResourceGather|VariableShape|Random(Uniform\w*|StandardNormal|Shuffle)"
    r"|TruncatedNormal|CheckNumerics|QueueSizeV2"
)
_PLAIN = frozenset({"ScalarSummary", "HistogramSummary"})


class Copies(NamedTuple):
    """Scalars and histograms come as their values, by tag. The others come serialized."""

    scalars: dict[str, tf.Tensor]
    histograms: dict[str, tf.Tensor]
    others: list[tf.Tensor]


class _CannotCopyError(Exception):
    pass


class Copier:
    def __init__(self, gate: Gate | None, step_ops: set[tf.Operation], taken: set[str]) -> None:
        """The `taken` tags are the layers'."""
        self._admit: Callable[[tf.Tensor], tf.Tensor] = gate.admit if gate else lambda each: each
        self._step_ops, self._taken = step_ops, taken
        self._copies: dict[str, tf.Tensor] = {}
        self._globals = {variable.op for variable in tf.global_variables()}

    def copy(self, summaries: Iterable[tf.Tensor], skip: Callable[[str, str], None]) -> Copies:
        """`skip` gets the name of each summary that cannot be copied, and the reason."""
        copies = Copies({}, {}, [])
        for summary in summaries:
            op = summary.op
            tag = tag_of(op)
            try:
                if not op.graph.is_fetchable(op):
                    raise _CannotCopyError("lies inside a loop or a branch")
                if tag is None or op.type not in _PLAIN:
                    copies.others.append(self._copy_of(summary))
                else:
                    by_tag = copies.scalars if op.type == "ScalarSummary" else copies.histograms
                    while tag in self._taken or tag in by_tag:
                        tag += "_1"
                    by_tag[tag] = self._copy_of(op.inputs[1])
            except _CannotCopyError as error:
                skip(op.name, str(error))
        return copies

    def _copy_of(self, wanted: tf.Tensor) -> tf.Tensor:
        pending = [wanted]  # a stack, as a graph may be deeper than Python's
        while pending:
            tensor = pending[-1]
            if tensor.name in self._copies:
                pending.pop()
            elif (direct := self._without_copying(tensor)) is not None:
                self._copies[tensor.name] = direct
            elif missing := [each for each in _sources(tensor.op) if each.name not in self._copies]:
                pending += missing
            else:
                self._duplicate(tensor.op)
        return self._copies[wanted.name]

    def _without_copying(self, tensor: tf.Tensor) -> tf.Tensor | None:
        op = tensor.op
        is_free = op.type.endswith("QueueV2") or (op.type == "Const" and not _pivots(op))
        if is_free or op in self._step_ops or op in self._globals:
            return self._admit(tensor)
        if op.type in VARIABLE_OPS:
            raise _CannotCopyError(
                f"reads the local variable {op.name}, which may not be initialized"
            )
        if op.type == "PlaceholderWithDefault" and op.inputs[0].op.type == "Const":
            return self._admit(tensor)
        if op.type.startswith("Placeholder"):
            raise _CannotCopyError(f"needs a feed for {op.name}, which the loss does not")
        if op.type in _LOOP_EXITS:
            raise _CannotCopyError(f"needs a loop of its own, at {op.name}")
        has_state = op.op_def.is_stateful or any(each.is_ref for each in op.op_def.input_arg)
        if has_state and not _HARMLESS.fullmatch(op.type):
            raise _CannotCopyError(f"would run {op.name}, which has side effects")
        return None

    def _duplicate(self, op: tf.Operation) -> None:
        """Control inputs other than pivots are left behind: they are assertions, or updates."""
        inputs = [self._copies[each.name] for each in op.inputs]
        if op.type == "CheckNumerics":
            outputs = inputs
        else:
            attributes = {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}
            dtypes = [each.dtype for each in op.outputs]
            pivots = [tf.identity(self._copies[each.name]) for each in _pivots(op)]
            with tf.control_dependencies(pivots):
                outputs = op.graph.create_op(op.type, inputs, dtypes, attrs=attributes).outputs
        self._copies.update(zip((each.name for each in op.outputs), outputs, strict=True))


def _pivots(op: tf.Operation) -> list[tf.Tensor]:
    """The control inputs that keep an op inside its branch of an old-style `tf.cond`."""
    identities = (each for each in op.control_inputs if each.type == "Identity")
    return [each.outputs[0] for each in identities if each.inputs[0].op.type == "Switch"]


def _sources(op: tf.Operation) -> list[tf.Tensor]:
    return [*op.inputs, *_pivots(op)]


def is_one_scalar(summary: tf.Tensor) -> bool:
    return summary.op.type == "ScalarSummary" and tag_of(summary.op) is not None


def write(run: Session, step: int, copies: Copies) -> None:
    for tag, value in copies.scalars.items():
        with run.notices.guard(f"write the summary {tag}"):
            # `log` would also take OptimizeLoss/global_norm/… for a loss, by its name.
            if tag == "loss":
                run.log(step, {tag: float(value)}, once=True)
            else:
                run.writer.add_scalar(tag, value, step)
    for tag, values in copies.histograms.items():
        with run.notices.guard(f"write the summary {tag}"):
            run.writer.add_histogram(tag, values, step)
    for summary in copies.others:
        run.writer.add_summary(summary, step)


def tag_of(op: tf.Operation) -> str | None:
    """The tag of a summary op that writes under exactly one, known in advance."""
    is_tagged = op.type in _PLAIN or op.type == "TensorSummaryV2"
    tag = tf.get_static_value(op.inputs[0]) if is_tagged else None
    if tag is None or np.ndim(tag):
        return None
    return str(np.asarray(tag).item().decode(errors="backslashreplace"))


def merged_with(summary: tf.Tensor) -> list[tf.Tensor]:
    """This summary, and all others that some op merges it with."""
    merges = [op.outputs[0] for op in summary.consumers() if op.type == "MergeSummary"]
    return expanded([summary, *(each for merge in merges for each in merged_with(merge))])


def expanded(summaries: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Each summary once, with merged ones taken apart."""
    found: dict[str, tf.Tensor] = {}
    for summary in summaries:
        merged = summary.op.type == "MergeSummary"
        found |= {
            each.name: each for each in (expanded(summary.op.inputs) if merged else [summary])
        }
    return list(found.values())
