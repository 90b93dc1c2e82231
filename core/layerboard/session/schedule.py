"""Which steps are sampled."""

from bisect import bisect_left, insort

# Most faults show at once, so the first steps after attaching are sampled densely.
OPENING = (0, 1, 2, 4, 8, 16, 32, 64)
_DENSE_UNTIL, DENSE_EVERY, _SPARSE_EVERY = 10_000, 100, 1_000


class Schedule:
    """Multiples of `every`, or by default an opening from `start` on and then ever fewer steps.

    `origin` is the step of a model's first update, which is always sampled.
    """

    def __init__(self, every: int | None, start: int, origin: int = 0) -> None:
        self._every = every
        self._extra = [origin] if every else [start + offset for offset in OPENING]
        # The default's steps are multiples of `stride` from `_thinned_at` on.
        self.stride = self._stride_before = DENSE_EVERY
        self._thinned_at = 0
        # The latest answer, and the step from which it holds.
        self._asked, self._next = 0, -1

    def next_due(self, step: int) -> int:
        """The first step to sample, from `step` on."""
        if not self._asked <= step <= self._next:
            regular = self._next_regular(step, self._stride_before)
            if regular >= self._thinned_at:
                regular = self._next_regular(max(step, self._thinned_at), self.stride)
            at = bisect_left(self._extra, step)
            self._asked, self._next = step, min([regular, *self._extra[at : at + 1]])
        return self._next

    def add(self, step: int) -> None:
        """Sample `step` as well."""
        insort(self._extra, step)
        self._next = -1

    def thin(self, stride: int, from_step: int) -> None:
        """`stride` must divide 1,000 or be a multiple of it, so that no new step is sampled."""
        self._stride_before, self.stride, self._thinned_at = self.stride, stride, from_step
        self._next = -1

    def next_usual(self, step: int) -> int:
        """The first regular step from `step` on, were the schedule not thinned."""
        return self._next_regular(step, DENSE_EVERY)

    def _next_regular(self, step: int, stride: int) -> int:
        every = self._every or (stride if step <= _DENSE_UNTIL else max(stride, _SPARSE_EVERY))
        return step + -step % every
