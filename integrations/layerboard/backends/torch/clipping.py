"""Hearing of the gradient's norm that `clip_grad_norm_` computes anyway.

torch has no hook for that, so the function that gives it the norm is wrapped while anyone listens.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerboard.backends.torch import internals
from layerboard.backends.torch.scalars import is_capturing


class _Latest(threading.local):
    norm: Tensor | None = None


_latest = _Latest()
_listeners: set[int] = set()
# Our wrapper, while it may still be called.
_wrappers: list[Any] = []


def listen(listener: object) -> None:
    _listeners.add(id(listener))
    if not _wrappers and (total_norm := internals.total_norm_of_clipping()):
        _wrappers.append(_wrapped(total_norm))
        internals.set_total_norm_of_clipping(_wrappers[0])


def stop_listening(listener: object) -> None:
    _listeners.discard(id(listener))
    # If someone else has wrapped ours, it stays where it is.
    if not _listeners and _wrappers and internals.total_norm_of_clipping() is _wrappers[0]:
        internals.set_total_norm_of_clipping(_wrappers.pop().__wrapped__)
        _latest.norm = None


def latest_norm() -> Tensor | None:
    """That of this thread's latest call. Each call gives another object."""
    return _latest.norm


def _wrapped(total_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(total_norm)
    def noting_total_norm(*args: Any, **kwargs: Any) -> Tensor:
        norm = total_norm(*args, **kwargs)
        if not torch.compiler.is_compiling() and not is_capturing():
            _latest.norm = norm
        return norm

    return noting_total_norm
