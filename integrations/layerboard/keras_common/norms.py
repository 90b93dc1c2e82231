"""The gradient's norm between samples: the one that clipping computes, or else our own."""

import contextlib
import math
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from layerboard.keras_common import taps
from layerboard.keras_common.engine import Engine
from layerboard.keras_common.optimizers import micro_batches_of, unwrapped
from layerboard.keras_common.watched import WatchedModel
from layerboard.session.own_norm import OwnNorm
from layerboard.session.session import Session
from layerboard.tensors import Scalar, combined


class Clipping(NamedTuple):
    """One clipping by the global norm."""

    norm: Any
    # The sparse gradients, in which it has counted a row that repeats as several.
    sparse: Sequence[Any]
    # Only for `tf.clip_by_global_norm`: its limit, its first tensor and result, and their number.
    limit: Any = None
    first_given: weakref.ref[Any] | None = None
    first: weakref.ref[Any] | None = None
    count_of_results: int = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.clippings: deque[Clipping] = deque(maxlen=8)
        # While there is one, it gets them instead.
        self.listener: Callable[[Clipping], None] | None = None

    def tell(self, clipping: Clipping) -> None:
        (self.listener or self.clippings.append)(clipping)


_thread = _Thread()


class Norms:
    """Each norm is a tensor, as the step has it."""

    def __init__(self, watched: WatchedModel, engine: Engine, session: Session) -> None:
        self._watched, self._engine = watched, engine
        optimizers = watched.optimizers.all
        self.are_wanted = session.wants("gradients") and engine.ranks.is_first
        self.optimizers_clip = any(getattr(unwrapped(x), "global_clipnorm", 0) for x in optimizers)
        # Whether what an optimizer is given is the whole gradient of its update.
        self.are_whole = (
            engine.ranks.is_alone
            and engine.replicas == 1
            and all(micro_batches_of(each) == 1 for each in optimizers)
        )
        self.own = OwnNorm(session)
        # Eager JAX is for debugging, and would compile for each shape.
        is_possible = self.are_wanted and self.are_whole and watched.backend != "jax"
        if self.optimizers_clip or not is_possible:
            self.own.fits = False
        self._seconds = 0.0

    @contextlib.contextmanager
    def hearing(self) -> Iterator[None]:
        """Of the clipping in this context. Neither library has a hook for that."""
        watched = self._watched
        with contextlib.ExitStack() as stack:
            if self.are_wanted and watched.backend == "tensorflow":
                tf = sys.modules["tensorflow"]
                for each in (tf, tf.compat.v2):  # Keras 2 imports the second
                    stack.enter_context(taps.patched(each, "clip_by_global_norm", _tap_clipping))
            if self.are_wanted and self.optimizers_clip and not watched.is_keras_2:
                for module, name in watched.internals.norm_of_clipping():
                    stack.enter_context(taps.patched(module, name, _tap_norm))
            stack.callback(_thread.clippings.clear)
            yield

    def clipping_behind(self, gradients: Sequence[Any]) -> Clipping | None:
        """The call of `tf.clip_by_global_norm` whose results these are."""
        if (clippings := _thread.clippings) and self.are_whole and (given := _present(gradients)):
            for at, each in enumerate(clippings):
                if each.first and each.first() is given[0] and each.count_of_results == len(given):
                    del clippings[at]
                    return each
        return None

    @contextlib.contextmanager
    def telling(self, on_norm: Callable[[Any], None], eager: bool) -> Iterator[None]:
        """Of each norm that is clipped by in this context. With `eager`, only if it has a value."""

        def listener(clipping: Clipping) -> None:
            with self._watched.notices.guard("follow the gradient's norm"):
                if not eager or self._engine.has_value(clipping.norm):
                    on_norm(self._true_norm(clipping))

        outer, _thread.listener = _thread.listener, listener
        try:
            yield
        finally:
            _thread.listener = outer

    def before_update(
        self, optimizer: Any, gradients: Sequence[Any], clipping: Clipping | None
    ) -> Any:
        """That of the user's `clipping`, or else our own if it fits the budget, or else None."""
        if clipping:
            self.own.fits = False
            return self._unscaled(self._true_norm(clipping), optimizer)
        return self._computed(gradients, optimizer) if self.own.fits else None

    def timed(self, gradients: Sequence[Any], optimizer: Any = None) -> Any:
        """Our own, in a sampled step, which must end with `settle`."""
        began = time.perf_counter()
        norm = self._computed(gradients, optimizer)
        self._seconds += time.perf_counter() - began
        return norm

    def settle(self) -> None:
        seconds, self._seconds = self._seconds, 0.0
        if seconds:
            weights = (x.variable for x in self._watched.inventory.weights.values() if x.trainable)
            self.own.note_cost(seconds, 4 * sum(math.prod(each.shape) for each in weights))

    def of_step(self, norms: Sequence[Scalar]) -> Scalar | None:
        """Given that of each optimizer."""
        skips_overflow = self._watched.optimizers.scales_dynamically
        return combined(partial(_joined, skips_overflow), *norms) if norms else None

    def _true_norm(self, clipping: Clipping) -> Any:
        norm, sparse = clipping[:2]
        return self._engine.with_rows_summed(norm, sparse) if sparse else norm

    def _computed(self, gradients: Sequence[Any], optimizer: Any) -> Any:
        """With the `optimizer` that is about to get them, whose loss scale they may carry."""
        if not (given := _present(gradients)) or not self._engine.has_value(given[0]):
            return None
        return self._unscaled(self._engine.total_norm(given), optimizer)

    def _unscaled(self, norm: Any, optimizer: Any) -> Any:
        is_scaled = optimizer and self._watched.optimizers.gets_scaled_gradients(optimizer)
        return norm / optimizer.scale_loss(1.0) if is_scaled else norm


def _joined(skips_overflow: bool, *norms: float) -> float | None:
    if any(each < 0 for each in norms):  # from a graph whose optimizer has not clipped
        return None
    norm = math.hypot(*norms)
    return None if skips_overflow and not math.isfinite(norm) else norm


def first_of(gradients: Any) -> weakref.ref[Any] | None:
    """By which a list of them is known again, without keeping it."""
    for each in gradients if isinstance(gradients, list | tuple) else ():
        if hasattr(type(each), "device"):
            return weakref.ref(each)
    return None


def _present(gradients: Sequence[Any]) -> list[Any]:
    return [each for each in gradients if each is not None]


def _sparse(gradients: Sequence[Any]) -> list[Any]:
    return [each for each in gradients if type(each).__name__ == "IndexedSlices"]


def _tap_clipping(original: taps.Method) -> taps.Method:
    def clip_by_global_norm(t_list: Any, clip_norm: Any, *args: Any, **kwargs: Any) -> Any:
        clipped, norm = original(t_list, clip_norm, *args, **kwargs)
        if results := _present(clipped):
            firsts = first_of(t_list), first_of(results)
            _thread.tell(Clipping(norm, _sparse(t_list), clip_norm, *firsts, len(results)))
        return clipped, norm

    return clip_by_global_norm


def _tap_norm(original: taps.Method) -> taps.Method:
    def global_norm(gradients: Any) -> Any:
        _thread.tell(Clipping(norm := original(gradients), _sparse(gradients)))
        return norm

    return global_norm
