"""Sampling steps that the schedule leaves out, to find where a NaN begins."""

import math

from layerboard.diagnosis.rules.non_finite import is_broken
from layerboard.model.tables import Table


class NanSearch:
    """With `trace`, every step is sampled. Otherwise one is, after a loss that is not finite.

    Of these samples only the one at which a fault begins is kept. The next can begin once a kept
    sample has been sound, so a loss that is NaN every other step does not flood the log.
    """

    def __init__(self, trace: bool) -> None:
        self._trace = trace
        self._is_finite = True
        self._bad_loss_step: int | None = None
        self._last_broken_step = -1
        self._origin: list[str] = []

    @property
    def is_on(self) -> bool:
        return self._is_finite and (self._trace or self._bad_loss_step is not None)

    def check(self, step: int, loss: float) -> None:
        is_new = self._is_finite and self._bad_loss_step is None and step > self._last_broken_step
        if is_new and not math.isfinite(loss):
            self._bad_loss_step = step

    def note_origin(self, phase: str, layer: str) -> None:
        if self._is_finite and self._bad_loss_step is None:
            self._origin = [phase, layer]

    def examine(self, table: Table) -> bool:
        """Add what the search knows to a table's facts, and say whether a fault begins in it."""
        facts, was_finite = table.facts, self._is_finite
        facts.traced = self._trace and was_finite
        facts.non_finite_loss_step, self._bad_loss_step = self._bad_loss_step, None
        facts.non_finite_origin, self._origin = self._origin, []
        self._is_finite = facts.non_finite_loss_step is None and not is_broken(table)
        if not self._is_finite:
            self._last_broken_step = table.step
        return was_finite and not self._is_finite
