"""Holding the user's `on_finding` and `on_metrics` apart from the session.

A framework's global hooks keep a session alive. If the session held a function that refers to the
model, they would keep the model alive too.
"""

import weakref
from dataclasses import replace
from functools import partial
from typing import Any

from layerboard.session.options import Options

_CALLBACKS = ("on_finding", "on_metrics")


class CallbackOwner:
    """The functions are called for as long as this object lives."""

    def __init__(self, options: Options) -> None:
        self.functions = {name: each for name in _CALLBACKS if (each := getattr(options, name))}

    def weakly_held_in(self, options: Options) -> Options:
        """The same options, with functions that keep neither the user's nor this alive."""
        reference = weakref.ref(self)

        def call(name: str, *args: Any, **kwargs: Any) -> None:
            if owner := reference():
                owner.functions[name](*args, **kwargs)

        weak: dict[str, Any] = {name: partial(call, name) for name in self.functions}
        return replace(options, **weak)

    def __reduce__(self) -> tuple[Any, ...]:
        # It may be kept on a model, whose copies and checkpoints must not need layerboard.
        return type(None), ()
