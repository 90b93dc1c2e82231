"""The verdict on a run, which `check` and the Layers tab share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from layerboard.diagnosis.finding import Finding

if TYPE_CHECKING:
    from layerboard.reading.history import History

CLEAN, SICK, NO_STATISTICS, UNREADABLE = "clean", "sick", "no-statistics", "unreadable"


def status_of(history: "History", findings: Sequence[Finding] | None) -> str:
    """`findings` is None if the diagnosis failed."""
    if findings is None:
        return UNREADABLE
    if any(each.severity != "info" for each in findings):
        return SICK
    if history.model.layers and any(not table.facts.final for table in history.samples):
        return CLEAN
    return UNREADABLE if _has_lost_statistics(history) else NO_STATISTICS


def _has_lost_statistics(history: "History") -> bool:
    """Whether a run may have them in the parts that were skipped, such as a newer release's."""
    if not history.scalars:
        return bool(history.unread)
    return bool(history.damage) and any(tag.startswith("layerboard/") for tag in history.scalars)
