"""Numbers that have yet to arrive from a device, and what is to be done with them."""

from collections import deque
from collections.abc import Callable, Mapping

from layerboard.notices import Notices
from layerboard.tensors import Pending, Scalar

# Beyond this many entries, the oldest is waited for.
_MOST_WAITING = 10_000

Action = Callable[[dict[str, float]], None]


class Backlog:
    """Hands numbers on in the order in which they were given, and on the caller's thread.

    No other thread may ask a device: that would break the capture of a CUDA graph.
    """

    def __init__(self, notices: Notices) -> None:
        self.waiting: deque[tuple[Mapping[str, Scalar], Action]] = deque()
        self._guard = notices.guard("fetch a number from its device")

    def add(self, values: Mapping[str, Scalar], action: Action) -> None:
        self.waiting.append((values, action))
        self.poll()

    def poll(self, wait: bool = False) -> None:
        """Hand on those that have arrived, or with `wait`, all."""
        waiting = self.waiting
        while waiting:
            values, action = waiting[0]
            if not (wait or len(waiting) > _MOST_WAITING or self._have_arrived(values)):
                return
            waiting.popleft()
            action(self._fetched(values))

    def _have_arrived(self, values: Mapping[str, Scalar]) -> bool:
        try:
            return all(each.is_ready() for each in values.values() if type(each) is Pending)
        except Exception:  # as will fetching, which reports it
            return True

    def _fetched(self, values: Mapping[str, Scalar]) -> dict[str, float]:
        numbers = {}
        for name, each in values.items():
            if not isinstance(each, Pending):
                numbers[name] = each
                continue
            with self._guard:
                if (number := each.fetch()) is not None:
                    numbers[name] = number
        return numbers
