"""Without a `logdir`: a summary op for the user's own `merge_all()` and `FileWriter`."""

import itertools
from collections.abc import Sequence

import tensorflow.compat.v1 as tf

from layerboard.recorder.summarizer import Summarizer
from layerboard.tf1.clock import read_step
from layerboard.tf1.courier import Courier
from layerboard.tf1.gate import call_python
from layerboard.tf1.probe import Probe, Tensors
from layerboard.tf1.watcher import state_of


class SummaryOnDemand:
    """The update must wait for `before`.

    That orders it after `summary` when both are fetched, without either running the other, and
    without a copy of the weights. A lock is held for as long as its tensor lives. The first one
    here lives until the summary is done, or dies at once in a run that has no summary; `before` is
    a second request for the same lock.
    """

    def __init__(self, probe: Probe, courier: Courier, summarizer: Summarizer) -> None:
        self._probe, self._courier, self._summarizer = probe, courier, summarizer
        self._fetches = itertools.count()
        global_step = probe.training.global_step
        with tf.device("/cpu:0"):
            mutex = tf.raw_ops.MutexV2()
            lock = tf.raw_ops.MutexLock(mutex=mutex)
            with tf.control_dependencies([lock]):
                self.before = tf.raw_ops.MutexLock(mutex=mutex).op

        tensors = probe.tensors(lambda variable: variable.read_value(), lambda tensor: tensor)
        step = None if global_step is None else read_step(global_step)
        (serialized,) = call_python(self._summarize, [step, tensors], [tf.string])
        with tf.device("/cpu:0"), tf.control_dependencies([serialized]):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([released]):
            self.summary = tf.reshape(serialized, [], name="layers")
        state_of(self.summary.graph).claimed_summaries.add(self.summary.name)
        tf.add_to_collection(tf.GraphKeys.SUMMARIES, self.summary)

    def after(self, update: Sequence[tf.Operation]) -> list[tf.Operation]:
        return []

    def _summarize(self, step: tf.Tensor | None, tensors: Tensors) -> list[bytes]:
        summary = b""
        with self._courier.errand("summarize the layers"):
            sample = self._probe.measure(
                next(self._fetches) if step is None else int(step), tensors
            )
            summary = self._summarizer.summary(sample)
        self._courier.end_sample()
        return [summary]
