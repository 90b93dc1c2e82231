"""Deciding whether to compute the gradient's norm in steps where nobody else does."""

import math

from layerboard.session.session import Session

# A device's time cannot be seen from the host, so it is taken to read no faster than this.
_BYTES_PER_SECOND = 3e11


class OwnNorm:
    """It is timed at samples. Once it has not fitted the budget, it is not tried again."""

    def __init__(self, session: Session) -> None:
        self._session, self._least_seconds = session, math.inf
        # None until the time of a step is known.
        self.fits: bool | None = False if session.options.every else None

    def is_wanted(self, is_sampled: bool) -> bool:
        return is_sampled if self.fits is None else self.fits

    def note_cost(self, seconds: float, bytes_read: int) -> None:
        """Call at each sample in which it was wanted."""
        self._least_seconds = min(self._least_seconds, max(seconds, bytes_read / _BYTES_PER_SECOND))
        self.fits = self._session.can_afford_norm(self._least_seconds)
