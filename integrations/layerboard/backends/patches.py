"""Wrapping a framework's methods for a while."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class _Patch:
    original: Any
    users: int = 0


_patches: dict[tuple[int, str], _Patch] = {}
# Reentrant, as the garbage collector may end a failed `fit` in a thread that holds it.
_patching = threading.RLock()


@contextlib.contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Wrap a method of a class or of one object, once, until the last user has left."""
    key = (id(owner), name)
    with _patching:
        if key not in _patches:
            wrapper = wrap(getattr(owner, name))
            _patches[key] = _Patch(vars(owner).get(name))
            _put(owner, name, wrapper)
        patch = _patches[key]
        patch.users += 1
    try:
        yield
    finally:
        with _patching:
            patch.users -= 1
            if not patch.users:
                _put(owner, name, _patches.pop(key).original)


def _put(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is None else setattr(owner, name, value)
    elif value is None:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value  # `setattr` would have Keras track it
