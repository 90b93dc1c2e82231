"""Seeing the calls of chosen modules.

`Module.__call__` defers to one attribute when that is set. A descriptor of that name on the class
therefore sees every call, and unlike a hook leaves nothing on a model to be copied or saved,
switches off no fast path, and is not among the things that the compiler guards on.
"""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from layerboard.backends.torch import internals
from layerboard.backends.torch.internals import CALL_SLOT
from layerboard.backends.torch.scalars import is_capturing

# Runs up to its `yield` before a module is called, and is then sent the module's output. Unlike
# functions that wrap the call, any number of these add nothing to the depth of the stack.
AroundCall = Generator[None, Any, Any]


def passing_on() -> AroundCall:
    return (yield)


class ThreadState(threading.local):
    # Whether the tap wants no calls from this thread for now.
    is_muted = False


class Tap(Protocol):
    @property
    def thread(self) -> ThreadState: ...

    def around(self, module: nn.Module, args: Any, kwargs: Any) -> AroundCall | None: ...


# By the id of each tapped module, so that a tap costs the calls of other modules nothing.
_taps: dict[int, tuple[Tap, ...]] = {}
_tapped: dict[Tap, set[int]] = {}
# Taps of one module, with its class. The descriptor is on that class, so others pay nothing.
_single: dict[Tap, tuple[int, type]] = {}


def add(tap: Tap, module_ids: Iterable[int]) -> None:
    if not internals.can_see_calls:
        return
    was_idle, tapped = not _tapped, _tapped.setdefault(tap, set())
    for key in module_ids:
        if key not in tapped:
            tapped.add(key)
            _taps[key] = (*_taps.get(key, ()), tap)
    if was_idle:
        internals.skip_code(_CallDescriptor.__get__.__code__)
        _install()


def remove(tap: Tap, module_ids: Iterable[int] | None = None) -> None:
    """Take a tap off some modules, or off all."""
    if (tapped := _tapped.get(tap)) is None:
        return
    for key in list(tapped) if module_ids is None else tapped.intersection(module_ids):
        tapped.discard(key)
        _take_off(tap, key)
    if not tapped:
        del _tapped[tap]
        if not _tapped:
            _install()


def add_single(tap: Tap, module: nn.Module) -> None:
    """For a tap that stays on between samples."""
    if internals.can_see_calls and tap not in _single:
        _single[tap] = id(module), type(module)
        _taps[id(module)] = (*_taps.get(id(module), ()), tap)
        _install()


def remove_single(tap: Tap) -> None:
    if tap in _single:
        key, own_class = _single.pop(tap)
        _take_off(tap, key)
        if all(each is not own_class for _, each in list(_single.values())):
            delattr(own_class, CALL_SLOT)


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Around a compiled call, so that the compiler sees what it would in an unwatched run."""
    for each in {nn.Module, *(own_class for _, own_class in list(_single.values()))}:
        setattr(each, CALL_SLOT, None)
    try:
        yield
    finally:
        _install()


def _install() -> None:
    setattr(nn.Module, CALL_SLOT, _CallDescriptor() if _tapped else None)
    for _, own_class in list(_single.values()):
        if vars(own_class).get(CALL_SLOT) is None:
            setattr(own_class, CALL_SLOT, _CallDescriptor())


def _take_off(tap: Tap, key: int) -> None:
    if len(others := _taps.pop(key)) > 1:
        _taps[key] = tuple(each for each in others if each is not tap)


class _CallDescriptor:
    """Not a `property`, which TorchScript would try to compile."""

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any] | None:
        if module is None:
            return None
        if not torch.compiler.is_compiling() and internals.compiler_callback() is None:
            taps = _taps.get(id(module))
            if taps is None and internals.is_compile_wrapper(module):
                inside = (_taps.get(id(each), ()) for each in module.modules())
                taps = tuple(dict.fromkeys(tap for each in inside for tap in each))
            for tap in taps or ():
                if not (tap.thread.is_muted or is_capturing()):
                    return partial(_call, taps, module)
        return module.__dict__.get(CALL_SLOT)  # type: ignore[no-any-return]

    def __set__(self, module: nn.Module, compiled_call: Callable[..., Any] | None) -> None:
        vars(module)[CALL_SLOT] = compiled_call

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # cloudpickle stores a script's classes whole


def _call(taps: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    waiting: list[AroundCall] = []
    try:
        for tap in taps:
            if not tap.thread.is_muted and (around := tap.around(module, args, kwargs)):
                next(around)
                waiting.append(around)
        call = module.__dict__.get(CALL_SLOT) or internals.uncompiled_call_of(module)
        output = call(*args, **kwargs)
        while waiting:
            try:  # noqa: SIM105 - `suppress` is slow for every call of every layer
                waiting.pop().send(output)
            except StopIteration:
                pass
        return output
    finally:
        while waiting:
            waiting.pop().close()
