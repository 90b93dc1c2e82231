"""Writing the user's own summary ops from the train op.

An op that the train op merely waited for would run on every step. So each summary, and whatever it
needs beyond the training step's own tensors, is copied to behind a gate.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from layerboard.recorder.recorder import Recorder
from layerboard.tf1.flow import VARIABLE_OPS
from layerboard.tf1.gate import Gate

_CONTROL_FLOW = frozenset({"Merge", "RefMerge", "Exit", "RefExit"})
# Ops with a state, of which a copy changes nothing that the user's graph can see.
_HARMLESS = re.compile(
    r"ReadVariableOp|ResourceGather|VariableShape|Random(Uniform\w*|StandardNormal|Shuffle)"
    r"|TruncatedNormal|CheckNumerics"
)
_PLAIN = frozenset({"ScalarSummary", "HistogramSummary"})


class Copies(NamedTuple):
    """Scalars and histograms come as their values, by tag. The others come serialized."""

    scalars: dict[str, tf.Tensor]
    histograms: dict[str, tf.Tensor]
    others: list[tf.Tensor]


class _UnfitError(Exception):
    pass


class Copier:
    def __init__(self, gate: Gate, step_ops: set[tf.Operation]) -> None:
        self._gate, self._step_ops = gate, step_ops
        self._copies: dict[str, tf.Tensor] = {}
        self._globals = {variable.op for variable in tf.global_variables()}

    def copy(self, summaries: Iterable[tf.Tensor], skip: Callable[[str, str], None]) -> Copies:
        """`skip` gets the name of each summary that cannot be copied, and the reason."""
        copies = Copies({}, {}, [])
        for summary in summaries:
            op = summary.op
            tag = tf.get_static_value(op.inputs[0]) if op.type in _PLAIN else None
            try:
                if not op.graph.is_fetchable(op):
                    raise _UnfitError("lies inside a loop or a branch")
                if tag is None or np.ndim(tag):
                    copies.others.append(self._copy_of(summary))
                else:
                    by_tag = copies.scalars if op.type == "ScalarSummary" else copies.histograms
                    name = np.asarray(tag).item().decode(errors="backslashreplace")
                    by_tag[name] = self._copy_of(op.inputs[1])
            except _UnfitError as error:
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
            elif missing := [each for each in tensor.op.inputs if each.name not in self._copies]:
                pending += missing
            else:
                self._duplicate(tensor.op)
        return self._copies[wanted.name]

    def _without_copying(self, tensor: tf.Tensor) -> tf.Tensor | None:
        op = tensor.op
        if op in self._step_ops or op in self._globals or op.type == "Const":
            return self._gate.admit(tensor)
        if op.type in VARIABLE_OPS:
            raise _UnfitError(f"reads the local variable {op.name}, which may not be initialized")
        if op.type == "PlaceholderWithDefault" and op.inputs[0].op.type == "Const":
            return self._gate.admit(tensor)
        if op.type.startswith("Placeholder"):
            raise _UnfitError(f"needs a feed for {op.name}, which the loss does not")
        if op.type in _CONTROL_FLOW:
            raise _UnfitError(f"needs a loop or a branch of its own, at {op.name}")
        has_state = op.op_def.is_stateful or any(each.is_ref for each in op.op_def.input_arg)
        if has_state and not _HARMLESS.fullmatch(op.type):
            raise _UnfitError(f"would run {op.name}, which has side effects")
        return None

    def _duplicate(self, op: tf.Operation) -> None:
        """Control inputs are left behind: they are assertions, or updates."""
        inputs = [self._copies[each.name] for each in op.inputs]
        if op.type == "CheckNumerics":
            outputs = inputs
        else:
            attributes = {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}
            dtypes = [each.dtype for each in op.outputs]
            outputs = op.graph.create_op(op.type, inputs, dtypes, attrs=attributes).outputs
        self._copies.update(zip((each.name for each in op.outputs), outputs, strict=True))


def write(recorder: Recorder, step: int, copies: Copies) -> None:
    if writer := recorder.writer:
        for tag, value in copies.scalars.items():
            # The recorder takes any name with "loss" in it for one, and OptimizeLoss/… are not.
            if tag == "loss":
                recorder.scalars(step, {tag: float(value)}, quiet=True)
            else:
                writer.add_scalar(tag, value, step)
        for tag, values in copies.histograms.items():
            writer.add_histogram(tag, values, step)
        for summary in copies.others:
            writer.add_summary(summary, step)


def expanded(summaries: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Each summary once, with merged ones taken apart."""
    found: dict[str, tf.Tensor] = {}
    for summary in summaries:
        merged = summary.op.type == "MergeSummary"
        found |= {
            each.name: each for each in (expanded(summary.op.inputs) if merged else [summary])
        }
    return list(found.values())
