"""A run's loss curve, thinned to what a chart can show."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from layerboard.model.arrays import Array

_STRETCHES = 1000


class Loss(NamedTuple):
    tag: str
    steps: Array
    values: Array


def thinned(loss: Loss, sampled_steps: Array, stretches: int = _STRETCHES) -> Loss:
    """Keep the lowest and highest point of each short stretch of the axis, so that no spike goes.

    On that axis the samples are evenly spaced, however many steps lie between them.
    """
    if len(loss.steps) <= 2 * stretches:
        return loss
    knots = np.unique([loss.steps.min(), *sampled_steps, loss.steps.max()])
    stretch = np.interp(loss.steps, knots, np.linspace(0, stretches, len(knots))).astype(int)
    order = np.lexsort((loss.values, stretch))  # NaN sorts last, so it is kept too
    starts = np.flatnonzero(np.diff(stretch[order], prepend=-1))
    kept = np.unique([0, *order[starts], *order[starts - 1], len(order) - 1])
    return Loss(loss.tag, loss.steps[kept], loss.values[kept])


def peaks(loss: Loss, spans: Mapping[int, int]) -> list[dict[str, float]]:
    """The highest point from each first step to its last."""
    found = []
    for first, last in sorted(spans.items()):
        is_inside = (first <= loss.steps) & (loss.steps <= last) & np.isfinite(loss.values)
        if is_inside.any():
            at = np.where(is_inside, loss.values, -np.inf).argmax()
            found.append({"step": int(loss.steps[at]), "value": float(loss.values[at])})
    return found
