"""Hearing of the steps of every optimizer that holds one of a model's parameters."""

import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from layerboard.backends.torch import internals
from layerboard.backends.torch.inventory import Inventory
from layerboard.backends.torch.scalars import is_capturing
from layerboard.notices import Notices

# An optimizer belongs to the loop if it has taken one of so many latest steps.
_RECENT_STEPS = 256


def held_by(optimizer: Optimizer) -> set[int]:
    return {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}


def overflowed(optimizer: Optimizer) -> bool:
    """Whether the loss scaler has told a fused optimizer to skip this step."""
    return bool(getattr(optimizer, "found_inf", False))


def _trains(optimizer: Optimizer, weights: Sequence[Tensor]) -> bool:
    """Not if it trains another model, and only holds a frozen part that the two share."""
    held, ours = held_by(optimizer), set(map(id, weights))
    trainable = {id(each) for each in weights if each.requires_grad}
    trained = {
        id(p) for group in optimizer.param_groups for p in group["params"] if p.requires_grad
    }
    is_anothers = bool(trainable and trained) and trained.isdisjoint(ours)
    return not (held.isdisjoint(ours) or is_anothers)


class Optimizers:
    """The optimizers met so far that hold any of this model's parameters."""

    def __init__(self, inventory: Inventory, notices: Notices) -> None:
        self._inventory = inventory
        self._guard = notices.guard("list the model's layers")
        # By identity, as an optimizer need not be hashable.
        self._ours: Any = WeakIdKeyDictionary()

    def __contains__(self, optimizer: Optimizer) -> bool:
        return optimizer in self._ours

    def trains_model(self, optimizer: Optimizer) -> bool:
        """Whether it holds any of the model's weights. It is remembered if so."""
        if optimizer not in self._ours:
            with self._guard:
                self._inventory.find_layers()
                self._inventory.find_weights()
                if _trains(optimizer, [each.tensor for each in self._inventory.weights]):
                    self._ours[optimizer] = True
        return optimizer in self._ours

    @cached_property
    def exists(self) -> bool:
        """Whether one holds the model's weights, though it may not have stepped. Slow to ask."""
        classes: list[type] = [Optimizer]
        for each in classes:
            classes += each.__subclasses__()
        weights = [each.tensor for each in self._inventory.weights]
        found = (each for each in gc.get_referrers(*classes) if issubclass(type(each), Optimizer))
        return any("param_groups" in vars(each) and _trains(each, weights) for each in found)

    def held(self) -> set[int]:
        return set().union(*map(held_by, self._ours))


class Listener(Protocol):
    def listens_to(self, optimizer: Optimizer) -> bool:
        """Whether to hear of this optimizer's steps. Asked again if it gains a parameter group."""

    def before_step(self, optimizer: Optimizer) -> bool:
        """Returns whether to have the next two methods called in this step."""

    def read_weights(self, optimizer: Optimizer) -> None:
        """The optimizer has yet to change them."""

    def read_gradients(self, optimizer: Optimizer) -> None:
        """They are those that the optimizer is about to apply."""

    def after_step(self, optimizer: Optimizer) -> None: ...

    def after_capture(self) -> None:
        """In place of all the above: a step has been captured in a CUDA graph, and not run."""


@dataclass(slots=True)
class _Route:
    """Who follows an optimizer, so that watchers of other models cost its steps nothing."""

    optimizer: "weakref.ref[Optimizer]"
    groups: int
    listeners: tuple[Listener, ...]
    # The number of its latest step, among those of all optimizers.
    last_step: int = 0
    had_gradients: bool = False


class _Nesting(threading.local):
    # An optimizer may step another, or its own base class. Only the outermost step counts.
    depth = 0


_nesting = _Nesting()
_listeners: list[Listener] = []
# By the id of the optimizer.
_routes: dict[int, _Route] = {}
_hooks: list[Any] = []
_step_numbers = itertools.count()


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    _routes.clear()
    if not _hooks:
        # With the compiler off inside them, they also run in a compiled step.
        _hooks.append(register_optimizer_step_pre_hook(internals.never_compiled(_before_step)))
        _hooks.append(register_optimizer_step_post_hook(internals.never_compiled(_after_step)))


def stop_listening(listener: Listener) -> None:
    _listeners.remove(listener)
    _routes.clear()
    # During a step, torch is looping over its hooks; idle ones do no harm.
    if not _listeners and not _depth():
        while _hooks:
            _hooks.pop().remove()


def recent() -> list[Optimizer]:
    """Those of any model that have stepped lately, while we were listening."""
    routes = list(_routes.values())
    since = max((each.last_step for each in routes), default=0) - _RECENT_STEPS
    found = (each.optimizer() for each in routes if each.last_step > since)
    return [each for each in found if each is not None]


def has_had_gradients(optimizer: Optimizer) -> bool:
    route = _route_of(optimizer)
    return route.had_gradients or bool(route.listeners)


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(e.grad is not None for group in optimizer.param_groups for e in group["params"])


def _route_of(optimizer: Optimizer) -> _Route:
    key, groups = id(optimizer), len(optimizer.param_groups)
    route = _routes.get(key)
    if route is None or route.groups != groups:
        listeners = tuple(each for each in tuple(_listeners) if each.listens_to(optimizer))
        reference = weakref.ref(optimizer, lambda _: _routes.pop(key, None))
        route = _routes[key] = _Route(reference, groups, listeners)
    return route


def _depth(begun: int = 0) -> int:
    """A step that raised never counted down, so the stack is asked where that is possible."""
    seen = internals.optimizer_depth()
    return _nesting.depth + begun if seen is None else max(seen, begun)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    _nesting.depth = _depth(begun=1) if _nesting.depth else 1
    if _nesting.depth > 1 or is_capturing():
        return None
    route = _route_of(optimizer)
    route.last_step = next(_step_numbers)
    if not (route.had_gradients or route.listeners):
        route.had_gradients = _has_gradients(optimizer) or len(args) + len(kwargs) > 1  # a closure
    if not (waiting := [each for each in route.listeners if each.before_step(optimizer)]):
        return None
    is_keyword = callable(kwargs.get("closure"))
    has_closure = is_keyword or (len(args) > 1 and callable(args[1]))
    # torch's own call the closure first, so the weights' copy need not be held during its passes.
    # Others, such as SAM, may move the weights before they call it.
    reads_weights_late = has_closure and (_is_built_in(optimizer) or _has_lazy(optimizer))
    for listener in () if reads_weights_late else waiting:
        listener.read_weights(optimizer)

    def read() -> None:
        while waiting:
            listener = waiting.pop(0)
            if reads_weights_late:
                listener.read_weights(optimizer)
            listener.read_gradients(optimizer)

    # With a closure, the gradients are those of its first call.
    if is_keyword:
        return args, {**kwargs, "closure": _followed_by(kwargs["closure"], read)}
    if has_closure:
        return (args[0], _followed_by(args[1], read), *args[2:]), kwargs
    read()
    return None


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    _nesting.depth = max(_nesting.depth - 1, 0)
    if not _nesting.depth:
        is_captured = is_capturing()
        for listener in _route_of(optimizer).listeners:
            listener.after_capture() if is_captured else listener.after_step(optimizer)


def _is_built_in(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


def _has_lazy(optimizer: Optimizer) -> bool:
    """A lazy layer has no weights until its first call."""
    return any(is_lazy(each) for group in optimizer.param_groups for each in group["params"])


def _followed_by(closure: Callable[..., Any], action: Callable[[], None]) -> Callable[..., Any]:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        internals.never_compiled(action)()
        return loss

    return wrapped
