"""`summarize_layers`: for a train op that the user builds."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from layerboard.diagnosis.finding import RULES
from layerboard.session.options import Keywords, Options
from layerboard.tf1 import gradients, internals, replicas
from layerboard.tf1.gradients import Pairs
from layerboard.tf1.monitor import state_of
from layerboard.tf1.on_demand import OnDemandMonitor
from layerboard.tf1.scheduled import ScheduledMonitor
from layerboard.tf1.subgraph import ancestors, op_of
from layerboard.tf1.train_op import TrainOp
from layerboard.tf1.training_step import TrainingStep
from layerboard.tf1.watcher import Watcher, checked_loss, parse_options, register

_NO_TRAIN_OP = (
    "No op from minimize or apply_gradients applies this loss's gradients directly. With a loss "
    "scale, use optimize_loss or create_train_op; with an update of your own, leave out logdir."
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
        losses, all_pairs = replicas.gather(loss), replicas.gather(pairs or [])
        return replicas.once(
            lambda: _Attachment(losses, gradients.of_all(all_pairs) or None, parsed).summary
        )


class _Attachment:
    """Makes the graph's train ops, present and future, wait for the ops that read their weights."""

    def __init__(self, losses: list[tf.Tensor], pairs: Pairs | None, options: Options) -> None:
        self._losses, self._pairs = losses, pairs
        graph = losses[0].graph
        self._scheduled = scheduled = ScheduledMonitor(graph, options) if options.logdir else None
        if scheduled and options.enabled:
            scheduled.cause = _NO_TRAIN_OP
            # Only the run that is written is diagnosed.
            options = replace(
                options,
                logdir=None,
                ignore=RULES,
                trace_nan=False,
                on_finding=None,
                on_metrics=None,
            )
        self._on_demand = OnDemandMonitor(graph, options, scheduled.notices if scheduled else None)
        self._notices = self._on_demand.notices
        self._watcher = Watcher(scheduled or self._on_demand)
        if not options.enabled:
            self.summary, state_of(graph).idle_watcher = self._on_demand.summary, self._watcher
            return
        self._variables = [variable for _, variable in pairs] if pairs else tf.trainable_variables()
        self._before_update: list[tf.Operation] = []
        # The one whose steps are written to the run.
        self._train_op: tf.Operation | None = None
        self._needed = ancestors(losses, control=True)
        with self._notices.guard("take the layers' gradients"):
            training = TrainingStep.given(losses, pairs or gradients.plain(losses, self._variables))
            self._needed = ancestors(training.tensors(), control=True)
            self._before_update = self._on_demand.before(training)
        summary = self._on_demand.summary
        self.summary = tf.constant(b"") if summary is None else summary
        register(self.summary, self._watcher)

        for train_op in tf.get_collection(tf.GraphKeys.TRAIN_OP):
            self._attach(train_op)
        with self._guard():
            internals.on_new_train_op(graph, self._attach)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._on_demand.is_unordered = True
            if self._scheduled:
                self._scheduled.cause = None
            remedy = (
                f"{internals.DRIFT} Fetch the summaries without the train op, or use optimize_loss."
            )
            self._notices.fail("attach to the train op", error, remedy)

    def _attach(self, made: Any) -> None:
        if tf.is_symbolic_tensor(made):
            return  # a wrapper of an op that is in the collection too
        with self._guard(), replicas.as_first():
            fetches = replicas.copies(made)  # the op, or a tensor for each replica
            train_op = TrainOp(op_of(fetches[0]), self._variables, self._needed)
            before = list(self._before_update)
            if train_op.update and train_op.minimizes(self._losses[0], self._pairs):
                before += self._log_steps_of(train_op, fetches)
            for op in train_op.update:
                for each in before:
                    internals.run_after(op, each)

    def _log_steps_of(self, train_op: TrainOp, fetches: Sequence[Any]) -> list[tf.Operation]:
        """Returns the ops that the update must wait for."""
        if self._scheduled and self._train_op:
            self._notices.warn(
                f"{train_op.op.name} minimizes the same loss as {self._train_op.name}, and only "
                "the first one's steps, gradients and updates are logged. To have a run of each, "
                "call summarize_layers for each, with its pairs from compute_gradients."
            )
            return []
        self._train_op = train_op.op
        for fetch in fetches:
            register(fetch, self._watcher)
        if not self._scheduled:
            return []
        training = train_op.training(self._losses, self._pairs)
        if names := ", ".join(each.op.name for each in training.untraced):
            self._notices.warn(
                f"the gradients of {names} are not logged or counted in the norm, as the "
                "optimizer's ops do not show them. Pass summarize_layers the pairs from "
                "compute_gradients."
            )
        before = self._scheduled.before(training)
        for op in self._scheduled.after(train_op.update):
            for fetch in fetches:
                internals.run_after(op_of(fetch), op)
        return before


def _checked_pairs(given: Iterable[Any]) -> Pairs:
    pairs = list(given)
    for pair in pairs or [given]:
        if not (isinstance(pair, tuple | list) and pair[1:] and hasattr(pair[1], "assign")):
            raise TypeError(
                "grads_and_vars must be the (gradient, variable) pairs from compute_gradients, "
                f"and {pair!r} is not one"
            )
    return [(gradient, variable) for gradient, variable in pairs]
