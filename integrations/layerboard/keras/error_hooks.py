"""Noticing an exception that ends `fit`, of which Keras tells its callbacks nothing.

Besides the step, `fit` calls its callbacks, its data and `evaluate`, so those calls are wrapped
while it runs. What it raises by itself shows only later, when its frame is freed.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from layerboard.keras_common import internals, taps
from layerboard.keras_common.watched import WatchedModel

Action = Callable[[], None]

# The ids of the objects that a `fit` calls, and what to do if one of them raises.
_hooks: dict[Action, set[int]] = {}


@contextlib.contextmanager
def error_hooks(watched: WatchedModel, on_error: Action, on_freed: Action) -> Iterator[None]:
    """Enter this in a callback's hook, for the `fit` that called it.

    `on_error` is called as an exception reaches `fit`, and `on_freed` when its frame has gone.
    """
    callbacks, data = watched.internals.loop_of_fit()
    if callbacks is None:
        yield
        return
    methods = [(watched.model, "evaluate")]
    methods += [(callbacks, name) for name in dir(type(callbacks)) if name.startswith("on_")]
    methods += [(data, "__next__")] if isinstance(data, Iterator) else []
    with contextlib.ExitStack() as undo:
        # On the classes, so that a model that is saved or copied meanwhile holds nothing of ours.
        for owner_class, name in [(type(owner), name) for owner, name in methods]:
            undo.enter_context(taps.patched(owner_class, name, _reporting_errors))
        _hooks[on_error] = {id(owner) for owner, _ in methods}
        undo.callback(_hooks.pop, on_error)
        when_freed = weakref.finalize(callbacks, on_freed)
        when_freed.atexit = False  # the Board has an exit handler of its own
        undo.callback(when_freed.detach)
        del callbacks, data, methods  # they must go with the frame of `fit`
        yield


def _reporting_errors(method: taps.Method) -> taps.Method:
    @functools.wraps(method)
    def reporting_errors(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(owner, *args, **kwargs)
        except BaseException as error:
            # Any other caller, such as a callback that evaluates, may yet catch it.
            if not isinstance(error, StopIteration) and internals.is_called_by_fit():
                for on_error, owners in list(_hooks.items()):
                    if id(owner) in owners:
                        on_error()
            raise

    return reporting_errors
