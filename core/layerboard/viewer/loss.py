"""A run's loss curve, thinned to what a chart can show."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from layerboard.stats.reading import Array

_STRETCHES = 1000
_HELD_OUT = {"val", "valid", "validation", "eval", "test"}
# Any other word in a tag names one term of the loss, as in `kl_loss`.
_OF_THE_WHOLE = {"loss", "losses", "total", "train", "training", "batch", "step", "epoch"}


class Loss(NamedTuple):
    tag: str
    steps: Array
    values: Array


def loss_tag(tags: Iterable[str]) -> str | None:
    """The scalar likeliest to be the training loss of each step."""

    def unlikeliness(tag: str) -> tuple[int, ...]:
        words = set(re.findall(r"[a-z]+", tag.lower()))
        is_held_out, is_a_term = bool(words & _HELD_OUT), bool(words - _OF_THE_WHOLE - _HELD_OUT)
        return "scale" in words, is_held_out, is_a_term, "epoch" in words, len(tag)

    return min((tag for tag in tags if "loss" in tag.lower()), key=unlikeliness, default=None)


def thinned(loss: Loss, sampled_steps: Array) -> Loss:
    """Keep the lowest and highest point of each short stretch of the axis, so that no spike goes.

    On that axis the samples are evenly spaced, however many steps lie between them.
    """
    if len(loss.steps) <= 2 * _STRETCHES:
        return loss
    knots = np.unique([loss.steps.min(), *sampled_steps, loss.steps.max()])
    stretch = np.interp(loss.steps, knots, np.linspace(0, _STRETCHES, len(knots))).astype(int)
    order = np.lexsort((loss.values, stretch))  # NaN sorts last, so it is kept too
    starts = np.flatnonzero(np.diff(stretch[order], prepend=-1))
    kept = np.unique([0, *order[starts], *order[starts - 1], len(order) - 1])
    return Loss(loss.tag, loss.steps[kept], loss.values[kept])
