"""Counting steps, mostly without asking the device."""

import contextlib
from collections.abc import Iterator

from layerboard.keras_common.engine import Engine
from layerboard.keras_common.optimizers import micro_batches_of, unwrapped
from layerboard.keras_common.watched import WatchedModel


class StepCounter:
    """A step is one batch, even if the loss scaler skips it, or else one accumulated update."""

    def __init__(self, watched: WatchedModel, engine: Engine) -> None:
        self._watched, self._engine = watched, engine
        self.micro_batches = micro_batches_of(watched.optimizers.first)
        # A skipped micro-batch puts off the update, which only the optimizer knows.
        self._asks_always = self.micro_batches > 1 and watched.optimizers.scales_dynamically
        self.batches = 0
        # How far `batches` is ahead of the optimizers, which a recompile has reset.
        self._lead = 0
        self._marked: list[int] | None = None

    @property
    def step(self) -> int:
        return self.batches // self.micro_batches

    def can_count(self) -> bool:
        """Whether the optimizers say how far into an accumulated step they are."""
        accumulating = (x for x in self._watched.optimizers.all if micro_batches_of(x) > 1)
        counter_of = self._watched.internals.micro_batch_counter
        return all(counter_of(unwrapped(each)) is not None for each in accumulating)

    def set(self, not_before: int) -> None:
        """Take the step from the optimizers. A recompile resets them, hence `not_before`."""
        counted = self._counted()
        step, within = divmod(counted, self.micro_batches)
        self.batches = max(step, not_before) * self.micro_batches + within
        self._lead = self.batches - counted

    def recount(self, most_batches: int) -> None:
        """Add what an interrupted execution has done. A compiled one runs on to its end."""
        uncounted = self._counted() + self._lead - self.batches
        self.batches += max(0, min(most_batches, uncounted))

    def upcoming(self, batches: int) -> range:
        """The steps that the next `batches` belong to."""
        return range(self.step, (self.batches + batches - 1) // self.micro_batches + 1)

    @contextlib.contextmanager
    def provisionally(self) -> Iterator[None]:
        """A context whose advances are taken back."""
        batches = self.batches
        try:
            yield
        finally:
            self.batches = batches

    def mark(self, batches_known: bool) -> None:
        """Call before an execution. Unless `batches_known`, the data may run out within it."""
        self._marked = self._counts() if self._asks_always or not batches_known else None

    def advance(self, most_batches: int) -> None:
        """Call after an execution."""
        if self._marked:
            moved = [now - then for now, then in zip(self._counts(), self._marked, strict=True)]
            most_batches = min(most_batches, max(moved))
        self.batches += most_batches

    def _counted(self) -> int:
        # An optimizer may be unused, or be applied several times in a step.
        return min(filter(None, self._counts()), default=0)

    def _counts(self) -> list[int]:
        counts = []
        for optimizer in map(unwrapped, self._watched.optimizers.all):
            per_update = micro_batches_of(optimizer)
            applied = (
                self._watched.internals.micro_batch_counter(optimizer) if per_update > 1 else None
            )
            with self._engine.reading(optimizer):
                if applied is None:
                    counts.append(int(self._engine.number(optimizer.iterations)) * per_update)
                else:
                    counts.append(int(self._engine.number(applied)))
        return counts
