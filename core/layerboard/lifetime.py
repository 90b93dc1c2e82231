"""Work left for the end of the process, done newest first: a watcher closes before its file."""

import atexit
import os
import sys
import traceback
import weakref
from collections.abc import Callable

_pending: "list[weakref.WeakMethod[Callable[[], object]]]" = []
_hooked_pid: int | None = None


def at_exit(method: Callable[[], object]) -> None:
    """Call a bound method when this process exits, unless its object has died by then."""
    global _hooked_pid
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        _pending.clear()  # a forked child must not finish its parent's work
        atexit.register(_finish)
        if "multiprocessing.util" in sys.modules:
            # multiprocessing ends its children without running atexit.
            sys.modules["multiprocessing.util"].Finalize(None, _finish, exitpriority=0)
    _pending[:] = [
        *(entry for entry in _pending if entry() is not None),
        weakref.WeakMethod(method),
    ]


def _finish() -> None:
    while _pending and _hooked_pid == os.getpid():
        if (method := _pending.pop()()) is not None:
            try:
                method()
            except Exception:
                traceback.print_exc()
