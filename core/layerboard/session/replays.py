"""Whether to replay a whole step. It has the step's collectives, so all ranks do, or none."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

from layerboard.notices import REPLAY_HINT, Notices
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


class ReplayPolicy:
    def __init__(self, notices: Notices, is_wanted: bool) -> None:
        self._notices, self._has_passed = notices, is_wanted
        # Off for good after a failure.
        self.enabled = is_wanted
        self._error: Exception | None = None

    def agree(self, ranks: Ranks) -> bool:
        """Call on every rank before each replay. Once they have said no, it asks none again."""
        self.enabled = self._has_passed and self._vote(ranks, self.enabled)
        return self.enabled

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Around a replay. Its failure is held back for `report`."""
        try:
            yield
        except Exception as error:
            self.enabled, self._error = False, error
            traceback.clear_frames(error.__traceback__)  # the real step needs the memory

    def report(self, step_failed: bool) -> None:
        """Call after the real step. If that has failed too, the replay was not at fault."""
        if (error := self._error) is not None:
            self._error, self.enabled = None, step_failed
            if not step_failed:
                self._notices.fail("replay a step", error, REPLAY_HINT)

    def _vote(self, ranks: Ranks, is_able: bool) -> bool:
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
