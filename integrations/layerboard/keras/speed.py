"""The steps per second, over the time between two points of its chart."""

import time

from layerboard.session.session import Session


class Speed:
    """Validation and other work between epochs do not count."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # Each is a number of steps that had been made, and when.
        self._since: tuple[int, float] | None = None
        self._latest = (0, 0.0)

    def before_execution(self, steps: int) -> None:
        self._since = self._since or (steps, time.perf_counter())

    def after_execution(self, steps: int, is_sampled: bool) -> None:
        self._latest = steps, time.perf_counter()
        if is_sampled:
            self._log()

    def end_epoch(self) -> None:
        self._log()
        self._since = None

    def _log(self) -> None:
        (first, start), (last, end) = self._since or self._latest, self._latest
        if last > first and end > start:
            rate = (last - first) / (end - start)
            self._session.log(last - 1, {"steps_per_second": rate}, once=True)
            self._since = self._latest
