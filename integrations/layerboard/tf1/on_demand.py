"""Without a `logdir`: a summary op for the user's own `merge_all()` and `FileWriter`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow.compat.v1 as tf

from layerboard.notices import Notices
from layerboard.session.options import Options
from layerboard.session.ranks import Ranks
from layerboard.session.summarizer import Summarizer
from layerboard.tf1 import gradients, internals
from layerboard.tf1.gate import SUMMARY_NAME, call_python, new_mutex
from layerboard.tf1.monitor import Monitor
from layerboard.tf1.sampler import Sampler, Tensors
from layerboard.tf1.step_gate import read_step
from layerboard.tf1.subgraph import ancestors, feeds, is_write, op_of, variable_behind
from layerboard.tf1.training_step import TrainingStep
from layerboard.tf1.user_summaries import merged_with, tag_of


class OnDemandMonitor(Monitor):
    """Samples the step whenever `summary` is fetched."""

    run: Summarizer

    def __init__(self, graph: tf.Graph, options: Options, notices: Notices | None = None) -> None:
        """`notices` are those of a `ScheduledMonitor` of the same loss, if there is one."""
        super().__init__(graph, Summarizer(options, "tf1", Ranks(), notices=notices))
        self.summary: Any = None
        self._fetches = 0
        self._must_be_merged = notices is None
        self._follows_a_merge = False
        # Hears of updates that do not wait for `summary`, such as a hand-written `assign_sub`.
        self._racing_update = _RunFlag()
        # Set if updates that should wait cannot be made to. A run that has one gets no summary.
        self.is_unordered = False
        if not options.enabled:  # `merge_all()` of no summaries is None, which cannot be fetched
            with graph.as_default(), tf.control_dependencies(None):
                self.summary = tf.constant(b"", name=SUMMARY_NAME)
            graph.add_to_collection(tf.GraphKeys.SUMMARIES, self.summary)

    def finish(self, session: tf.Session | None, interrupted: bool) -> None:
        if not interrupted:
            self._at_exit()

    def _at_exit(self) -> None:
        is_left_out = self._follows_a_merge and not self._fetches and not self.summary.consumers()
        if is_left_out and self._must_be_merged:
            self.notices.warn(
                "no layer was logged, because the summaries were merged before layerboard added "
                "its own. Call merge_all() after it, or pass a logdir."
            )

    def _build(self, training: TrainingStep, classic: Sequence[tf.Tensor]) -> tf.Operation:
        """The op that is returned puts the update after `summary`, if both are fetched.

        Neither runs the other, and no weight is copied. A lock is held for as long as its tensor
        lives. The first one here lives until the summary is done, or dies at once in a run that
        has no summary. The update waits for a second request for the same lock.
        """
        self._sampler = sampler = Sampler(_safe_to_fetch(training), self.run)
        with tf.device("/cpu:0"):
            mutex = new_mutex()
            lock = tf.raw_ops.MutexLock(mutex=mutex)
            with tf.control_dependencies([lock]):
                unlocked = tf.raw_ops.MutexLock(mutex=mutex).op

        tensors = sampler.tensors(lambda variable: variable.read_value(), lambda tensor: tensor)
        step = None if training.global_step is None else read_step(training.global_step)
        (serialized,) = call_python(self._summarize, [step, tensors], [tf.string])
        with tf.device("/cpu:0"), tf.control_dependencies([serialized]):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([released]):
            self.summary = tf.reshape(serialized, [], name=SUMMARY_NAME)
        self._state.claimed_summaries.add(self.summary.name)
        self._state.summary_tags[self.summary.name] = sampler.tags()
        tf.add_to_collection(tf.GraphKeys.SUMMARIES, self.summary)
        operations = self._graph.get_operations()
        self._follows_a_merge = any(op.type == "MergeSummary" for op in operations)
        trained = {each.op.name for gradient, each in training.pairs if gradient is not None}
        needed = ancestors(training.losses, control=True)

        def races(ops: set[tf.Operation]) -> bool:
            writes = () if unlocked in ops else filter(is_write, ops - needed)
            return any(variable_behind(op.inputs[0]) in trained for op in writes)

        self._follow(lambda ops: self.summary.op in ops, self)
        self._follow(races, self._racing_update)
        return unlocked

    def _summarize(self, step: tf.Tensor | None, tensors: Tensors) -> list[bytes]:
        summary = b""
        with self._guard("summarize the layers"):
            fetch, self._fetches = self._fetches, self._fetches + 1
            if self._racing_update.is_running and not self.is_unordered:
                self.notices.warn(
                    "the layers' summaries were fetched with an update that does not wait for "
                    "them, so they may show weights from after it. Fetch them in a run of their "
                    "own, or train with minimize or apply_gradients."
                )
            if not (self._racing_update.is_running and self.is_unordered):
                sample = self._sampler.begin(fetch if step is None else int(step), tensors)
                summary = self._fit_to_merge(self.run.summary(sample))
        self._end_sample()
        return [summary]

    def _fit_to_merge(self, serialized: bytes) -> bytes:
        """A merge raises if a tag comes twice, so ours give way to the user's and to older ones."""
        partners = {each.name: each for each in merged_with(self.summary)}
        taken = {tag_of(each.op) for each in partners.values()}
        oldest, *_ = ours = [name for name in self._state.summary_tags if name in partners]
        for name in ours[: ours.index(self.summary.name)]:
            taken |= self._state.summary_tags[name]
        values = [each for each in tf.Summary.FromString(serialized).value if each.tag not in taken]
        if oldest != self.summary.name:
            self.notices.warn(
                f"the layers of {self._sampler.training.loss.op.name} are merged with those of an "
                "earlier loss, and add only their histograms. A train op with a logdir writes a "
                "whole run of its own."
            )
            histograms = self._state.summary_tags[self.summary.name]
            values = [each for each in values if each.tag in histograms]
        return bytes(tf.Summary(value=values).SerializeToString())


class _RunFlag:
    """A listener that tells whether a run of its fetches is under way."""

    is_running = False

    def before_run(self) -> Sequence[internals.Fetch]:
        self.is_running = True
        return ()

    def after_run(self, results: Sequence[Any]) -> None:
        self.is_running = False


def _safe_to_fetch(training: TrainingStep) -> TrainingStep:
    """The step without tensors that change a variable, or need a feed that the loss does not.

    Gradients taken under `tf.control_dependencies(update_ops)` would run those when fetched.
    """
    needed = ancestors(training.losses, control=True)
    update_ops = {op_of(each) for each in tf.get_collection(tf.GraphKeys.UPDATE_OPS)}

    def has_effects(tensors: Sequence[tf.Tensor]) -> bool:
        ops = ancestors(tensors, control=True) - needed
        return any(op in update_ops or is_write(op) for op in ops)

    rate = training.learning_rate
    if rate is not None and (has_effects([rate]) or feeds(ancestors([rate])) - feeds(needed)):
        training = replace(training, learning_rate=None)
    if has_effects(training.tensors()):
        pairs = gradients.plain(training.losses, [variable for _, variable in training.pairs])
        training = replace(training, pairs=pairs, unclipped=pairs, clipping="before")
    return training
