"""Telling from its name which scalar is the training loss, or the gradient's norm."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_HELD_OUT = {"val", "valid", "validation", "eval", "test"}
# Any other word in a tag names one term of the loss, as in `kl_loss`.
_OF_THE_WHOLE = {"loss", "losses", "total", "train", "training", "batch", "step", "epoch"}
_OURS = "layerboard/"
_NORM = re.compile(r"(train(ing)?[/_])?(global_|total_)?grad(ient)?s?[/_]?norm(_step)?", re.I)


class _Doubts(NamedTuple):
    """Reasons why a tag may not be the training loss of a step, the strongest first."""

    is_no_loss: bool
    is_scale: bool
    is_held_out: bool
    is_term: bool
    is_epoch_mean: bool


def loss_tag(tags: Iterable[str]) -> str | None:
    """The scalar likeliest to be the training loss of each step."""
    losses = (tag for tag in tags if not _doubts(tag).is_no_loss)
    return min(losses, key=lambda tag: (_doubts(tag), len(tag)), default=None)


def is_step_loss(tag: str) -> bool:
    """Whether this is the whole training loss of a step."""
    return not any(_doubts(tag))


@lru_cache(maxsize=1024)
def is_validation_loss(tag: str) -> bool:
    """Whether this is the whole loss on held-out data."""
    doubts = _doubts(tag)
    return doubts.is_held_out and not (doubts.is_no_loss or doubts.is_scale or doubts.is_term)


@lru_cache(maxsize=1024)
def is_step_loss_or_term(tag: str) -> bool:
    """Whether a NaN in this scalar means that the step which logs it went wrong.

    A mean over an epoch stays NaN after one bad batch, so it does not count.
    """
    return not any(_doubts(tag)._replace(is_term=False))


@lru_cache(maxsize=1024)
def is_gradient_norm(tag: str) -> bool:
    """Whether this is the norm of the whole gradient, and not of one layer's."""
    return _NORM.fullmatch(tag) is not None


@lru_cache(maxsize=1024)
def _doubts(tag: str) -> _Doubts:
    words = set(re.findall(r"[a-z]+|[0-9]+", tag.lower().removeprefix(_OURS)))
    return _Doubts(
        is_no_loss="loss" not in tag.lower(),
        is_scale="scale" in words,
        is_held_out=bool(words & _HELD_OUT),
        is_term=bool(words - _OF_THE_WHOLE - _HELD_OUT),
        is_epoch_mean="epoch" in words,
    )
