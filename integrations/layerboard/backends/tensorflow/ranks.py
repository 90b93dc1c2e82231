"""The workers of a distribution strategy."""

from typing import Any

import tensorflow as tf

from layerboard.backends.tensorflow import internals
from layerboard.session.voting import Store, VotingRanks


class StrategyRanks(VotingRanks):
    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        cluster = strategy.cluster_resolver
        self._is_first = bool(strategy.extended.should_save_summary)
        self._is_alone = not (cluster and cluster.cluster_spec().jobs)
        # Under other strategies, one program drives the whole cluster.
        has_peers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        if self._is_alone or not has_peers or not (context := internals.coordinated_context()):
            super().__init__(None, "", ())
            return
        store = Store(
            context.set_config_key_value,
            context.get_config_key_value,
            context.delete_config_key_value,
        )
        spec = cluster.cluster_spec()
        jobs = [each for each in spec.jobs if each in ("chief", "worker")]
        members = [f"{job}{index}" for job in jobs for index in spec.task_indices(job)]
        super().__init__(store, f"{cluster.task_type}{cluster.task_id}", members)

    @property
    def is_first(self) -> bool:
        return self._is_first

    @property
    def is_alone(self) -> bool:
        return self._is_alone

    def _agree_by_collective(self, vote: bool) -> bool:
        noes = self._strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(float(not vote))
        )
        return not float(self._strategy.reduce("SUM", noes, axis=None))
