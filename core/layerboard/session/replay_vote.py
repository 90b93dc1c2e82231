"""Agreeing to replay a whole step. It has the step's collectives, so all ranks do, or none."""

import os
import sys

from layerboard.notices import Notices
from layerboard.session.ranks import Ranks

# These communicate in ways that the frameworks do not see.
_OTHER_LIBRARIES = ("deep_ep", "horovod", "mpi4py.MPI", "nvshmem", "torchcomms")
_JOB_SIZES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_REMEDY = "What needs no replay is still logged. Pass replay=False to silence this."


def other_library(has_other_ranks: bool = False) -> str | None:
    """One through which the model may communicate with other processes, unknown to us."""
    if has_other_ranks or any(os.environ.get(each, "1") != "1" for each in _JOB_SIZES):
        return next(filter(sys.modules.__contains__, _OTHER_LIBRARIES), None)
    return None


class ReplayVote:
    def __init__(self, notices: Notices, is_wanted: bool) -> None:
        self._notices, self._has_passed = notices, is_wanted

    def passes(self, ranks: Ranks, is_able: bool) -> bool:
        """Call on every rank before each replay. Once it has failed, it asks no rank again."""
        if not self._has_passed:
            return False
        library = other_library() if ranks.is_alone else None
        self._has_passed = library is None and ranks.all_agree(is_able)
        if library:
            self._notices.warn(
                f"a step cannot be replayed, as it may communicate through {library}. {_REMEDY}"
            )
        elif is_able and not self._has_passed and ranks.is_first:
            self._notices.warn(
                f"a replay failed in another process, or that one is not watched. {_REMEDY}"
            )
        return self._has_passed
