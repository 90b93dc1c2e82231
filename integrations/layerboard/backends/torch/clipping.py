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
# Our wrappers, by name, while they may still be called.
_wrappers: dict[str, Any] = {}


def listen(listener: object) -> None:
    _listeners.add(id(listener))
    for module, name in internals.TOTAL_NORMS:
        if name not in _wrappers and hasattr(module, name):
            _wrappers[name] = _wrapped(getattr(module, name))
            setattr(module, name, _wrappers[name])


def stop_listening(listener: object) -> None:
    _listeners.discard(id(listener))
    for module, name in () if _listeners else internals.TOTAL_NORMS:
        # If someone else has wrapped ours, it stays where it is.
        if name in _wrappers and getattr(module, name) is _wrappers[name]:
            setattr(module, name, _wrappers.pop(name).__wrapped__)
        _latest.norm = None


def latest_norm() -> Tensor | None:
    """That of this thread's latest call. Each call gives another object."""
    return _latest.norm


def _wrapped(total_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(total_norm)
    def noting_total_norm(*args: Any, **kwargs: Any) -> Tensor:
        norm = total_norm(*args, **kwargs)
        if not torch.compiler.is_compiling() and not is_capturing():
            _latest.norm = norm.detach() if norm.requires_grad else norm
        return norm

    return noting_total_norm
