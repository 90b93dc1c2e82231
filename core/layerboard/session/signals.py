"""Numbers that every step has, such as the loss, on their way to the diagnosis."""

from collections import defaultdict, deque

import numpy as np

from layerboard.model.arrays import Array
from layerboard.model.tables import SIGNAL

# Of each signal, a table has the values of at most this many steps.
_MOST_KEPT = 10_000


class Signals:
    """They are stored with the next table, so rules see the same ones live and on reading."""

    def __init__(self) -> None:
        self._points: dict[str, deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=_MOST_KEPT)
        )

    def add(self, name: str, step: int, value: float) -> None:
        self._points[name].append((step, value))

    def take(self) -> dict[str, Array]:
        """All that were added since the last call."""
        taken = {name: np.array(list(points), SIGNAL) for name, points in self._points.items()}
        self._points.clear()
        return taken
