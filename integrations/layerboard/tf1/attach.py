"""`summarize_layers`: for a train op that the user builds."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from layerboard.diagnosis.finding import RULES
from layerboard.recorder.options import Keywords, Options
from layerboard.tf1 import private
from layerboard.tf1.flow import Flow, ancestors, variable_behind
from layerboard.tf1.gate import our_scope
from layerboard.tf1.gradients import Gradient, Pairs
from layerboard.tf1.monitor import Monitor, checked_loss
from layerboard.tf1.probe import Training
from layerboard.tf1.watcher import parse_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

_WRITES = re.compile("Apply|Scatter|Assign")
# tf.gradients names its ops after those that it differentiates.
_GRADIENT_OF = re.compile(r"(?:^|/)gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")


def summarize_layers(
    loss: tf.Tensor,
    grads_and_vars: Iterable[tuple[Any, tf.Variable]] | None = None,
    **options: "Unpack[Keywords]",
) -> tf.Tensor:
    """Summarize every layer, in code that keeps `optimizer.minimize` or `apply_gradients`.

    Call it before or after them, but before any session has run.

    Args:
        loss: What is minimized.
        grads_and_vars: The pairs from `compute_gradients`. Without them, the gradients of all
            trainable variables are taken.
        **options: layerboard's. With `logdir`, your train op also writes a run by itself.

    Returns:
        The summary op, which `merge_all()` includes. Fetching it never trains.

    Example:
        >>> train_op = optimizer.minimize(loss)
        >>> summarize_layers(loss)
    """
    parsed = parse_options(options)
    if isinstance(loss, list | tuple):
        raise TypeError("summarize_layers takes the loss first: summarize_layers(loss, pairs)")
    loss = checked_loss(loss, "summarize_layers")
    pairs = None if grads_and_vars is None else _checked_pairs(grads_and_vars)
    with loss.graph.as_default():
        return _Attachment(loss, pairs, parsed).summary


class _Attachment:
    """Orders the graph's train ops, present and future, after the ops that read their weights."""

    def __init__(self, loss: tf.Tensor, pairs: Pairs | None, options: Options) -> None:
        self._loss, self._pairs = loss, pairs
        graph = loss.graph
        self._writer = Monitor(graph, options) if options.logdir else None
        if options.logdir:  # the run that is written has the diagnosis
            options = replace(options, logdir=None, ignore=RULES, trace_nan=False)
        self._summarizer = Monitor(graph, options)
        self._variables = [variable for _, variable in pairs] if pairs else tf.trainable_variables()
        self._first: list[tf.Operation] = []
        self._has_train_op = False
        self._needed = ancestors([loss], control=True)
        with self._summarizer.notices.guard("take the layers' gradients"):
            with our_scope(graph):
                pairs = pairs or _gradients_of(loss, self._variables)
            training = Training(loss, pairs, pairs, global_step=tf.train.get_global_step())
            self._needed = ancestors(training.tensors(), control=True)
            self._first = self._summarizer.before(training)
        summary = self._summarizer.summary
        self.summary = tf.constant(b"") if summary is None else summary
        self._summarizer.hand_out(self.summary)
        if self._writer:
            self._writer.hand_out(self.summary)

        for train_op in tf.get_collection(tf.GraphKeys.TRAIN_OP):
            self._attach(train_op)
        with self._summarizer.notices.guard("wait for a train op", private.DRIFT):
            private.on_new_train_op(graph, self._attach)

    def _attach(self, train_op: tf.Operation | tf.Tensor) -> None:
        if not isinstance(train_op, tf.Operation):
            return  # a wrapper of an op that is in the collection too
        with self._summarizer.notices.guard("attach to the train op", private.DRIFT):
            flow = Flow([train_op], control=True)
            writes = {
                variable.op.name: [
                    op
                    for op, slot in flow.uses(variable)
                    if slot == 0 and _WRITES.search(op.type) and op not in self._needed
                ]
                for variable in self._variables
            }
            update = [op for ops in writes.values() for op in ops]
            first = list(self._first)
            if update and not self._has_train_op and self._minimizes_the_loss(flow):
                self._has_train_op = True
                if writer := self._writer:
                    first += writer.before(self._training(train_op, writes, writer))
                    for last in writer.after(update):
                        private.run_after(train_op, last)
                (writer or self._summarizer).hand_out(train_op)
            for op in update:
                for each in first:
                    private.run_after(op, each)

    def _minimizes_the_loss(self, flow: Flow) -> bool:
        """A graph may have several train ops, as for a generator and its critic."""
        if self._pairs:
            given = tf.nest.flatten([gradient for gradient, _ in self._pairs], True)
            return any(each is not None and each.op in flow for each in given)
        head = self._loss.op
        while head.type in ("Identity", "Add", "AddV2", "AddN"):  # whose gradients need no op
            head = head.inputs[0].op
        found = (_GRADIENT_OF.search(op.name) for op in flow)
        return any(each and f"/{head.name}".endswith(f"/{each[1]}") for each in found)

    def _training(
        self, train_op: tf.Operation, writes: dict[str, list[tf.Operation]], writer: Monitor
    ) -> Training:
        """The step, as the ops that apply it tell of it."""
        inputs = {name: _named_inputs(ops) for name, ops in writes.items()}
        training = Training(self._loss, self._pairs or [], self._pairs)
        if not self._pairs:
            untraced = []
            for variable in self._variables:
                name = variable.op.name
                if (gradient := _gradient_among(inputs[name])) is not None:
                    training.pairs.append((gradient, variable))
                elif writes[name]:
                    untraced.append(variable)
                elif variable.op not in self._needed:
                    training.pairs.append((None, variable))
            if untraced:
                training.untraced = untraced
                writer.notices.warn(
                    f"the gradients of {', '.join(each.op.name for each in untraced)} are not "
                    "logged, as the optimizer's ops do not show them. Pass summarize_layers the "
                    "pairs from compute_gradients."
                )
        rates = (each[key] for each in inputs.values() for key in ("lr", "alpha") if key in each)
        training.learning_rate = next(rates, None)
        counter = variable_behind(train_op.inputs[0]) if train_op.inputs else None
        counters = [each for each in tf.global_variables() if each.op.name == counter]
        training.global_step = counters[0] if counters else tf.train.get_global_step()
        training.increments = bool(counters)
        return training


def _checked_pairs(given: Iterable[Any]) -> Pairs:
    pairs = list(given)
    for pair in pairs or [given]:
        if not (isinstance(pair, tuple | list) and pair[1:] and hasattr(pair[1], "assign")):
            raise TypeError(
                "grads_and_vars must be the (gradient, variable) pairs from compute_gradients, "
                f"and {pair!r} is not one"
            )
    return [(gradient, variable) for gradient, variable in pairs]


def _gradients_of(loss: tf.Tensor, variables: list[tf.Variable]) -> Pairs:
    return list(zip(tf.gradients(loss, variables), variables, strict=True)) if variables else []


def _named_inputs(ops: list[tf.Operation]) -> dict[str, tf.Tensor]:
    return {
        argument.name: tensor
        for op in ops
        if "Apply" in op.type and op.graph.is_fetchable(op)
        for argument, tensor in zip(op.op_def.input_arg, op.inputs, strict=True)
    }


def _gradient_among(inputs: dict[str, tf.Tensor]) -> Gradient | None:
    values = inputs.get("grad", inputs.get("delta"))
    return tf.IndexedSlices(values, inputs["indices"]) if "indices" in inputs else values
