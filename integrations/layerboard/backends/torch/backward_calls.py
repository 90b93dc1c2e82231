"""Hearing of each call of `backward()`, with the tensors that it starts from.

torch has no hook for that, so the function that starts its engine is wrapped while anyone listens.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from layerboard.backends.torch import internals
from layerboard.backends.torch.scalars import is_capturing


class Listener(Protocol):
    """`roots` are what `backward()` was called on, and `gradients` their own, usually 1."""

    def before_backward(self, roots: Sequence[Any], gradients: Sequence[Any]) -> bool:
        """Returns whether to be called after the pass too."""

    def after_backward(self, roots: Sequence[Any], gradients: Sequence[Any]) -> None: ...


# Replaced rather than changed, as another thread may be looping over it.
_listeners: tuple[Listener, ...] = ()
# Our wrapper, while it may still be called.
_wrappers: list[Any] = []


def listen(listener: Listener) -> None:
    global _listeners
    _listeners = (*_listeners, listener)
    if not _wrappers and (run := internals.engine_entry()):
        _wrappers.append(_wrapped(run))
        internals.set_engine_entry(_wrappers[0])


def stop_listening(listener: Listener) -> None:
    global _listeners
    _listeners = tuple(each for each in _listeners if each is not listener)
    # If someone else has wrapped ours, it stays where it is, idle.
    if not _listeners and _wrappers and internals.engine_entry() is _wrappers[0]:
        internals.set_engine_entry(_wrappers.pop().__wrapped__)


def _wrapped(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        # Not `autograd.grad`, nor a pass inside a pass, as with reentrant checkpointing.
        if not kwargs.get("accumulate_grad") or len(args) < 2 or internals.graph_task() != -1:
            return run(*args, **kwargs)
        if is_capturing():
            return run(*args, **kwargs)
        # Switching the compiler off around the pass itself would also stop compiled autograd.
        is_compiled, waiting = internals.compiler_callback() is not None, []
        for each in _listeners:
            before = each.before_backward
            if _uncompiled(before, args) if is_compiled else before(args[0], args[1]):
                waiting.append(each.after_backward)
        result = run(*args, **kwargs)
        for after in waiting:
            _uncompiled(after, args) if is_compiled else after(args[0], args[1])
        return result

    internals.skip_code(run_backward.__code__)  # type: ignore[attr-defined]
    return run_backward


@internals.never_compiled
def _uncompiled(method: Callable[[Any, Any], Any], args: Sequence[Any]) -> Any:
    return method(args[0], args[1])
