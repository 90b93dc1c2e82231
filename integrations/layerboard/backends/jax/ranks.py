"""The processes of a JAX job."""

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from layerboard.backends.jax import internals
from layerboard.session.voting import Store, VotingRanks


class JaxRanks(VotingRanks):
    def __init__(self) -> None:
        self._index, self._count = jax.process_index(), jax.process_count()
        client = internals.coordination_client()
        store = client and Store(
            client.key_value_set, client.blocking_key_value_get, client.key_value_delete
        )
        super().__init__(store, str(self._index), list(map(str, range(self._count))))

    @property
    def is_first(self) -> bool:
        return self._index == 0

    @property
    def is_alone(self) -> bool:
        return bool(self._count == 1)

    def _agree_by_collective(self, vote: bool) -> bool:
        return bool(process_allgather(np.array(vote)).all())
