"""Taps that mark the outputs of Flax's modules and the values inside them, in a traced step."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from layerboard.backends.device import attention_calls as attention
from layerboard.backends.device.attention import Attention
from layerboard.backends.jax.internals import apart_from_other_traces
from layerboard.backends.jax.ops import LIBRARY
from layerboard.backends.jax.step import internals, trees
from layerboard.backends.jax.step.inventory import kind_of_module
from layerboard.backends.jax.step.marks import ModuleLabel, mark, mark_aside
from layerboard.backends.jax.step.optimizer_taps import OptimizerTaps
from layerboard.backends.jax.step.trees import Path
from layerboard.backends.patches import patched
from layerboard.tapping import listening

# Set on the thread that traces for us. The patches are seen by all threads.
_is_tracing = ContextVar("is_tracing", default=False)
_serial = itertools.count()


@dataclass
class _Call:
    module: Any
    root: int
    path: Path
    # For NNX, the path of each module inside the root, by its `id`.
    paths: dict[int, Path] = field(default_factory=dict)
    is_block: bool = False


@contextlib.contextmanager
def tapping(kinds: Collection[str]) -> Iterator[None]:
    taps = _Taps(kinds)
    with contextlib.ExitStack() as stack:
        stack.callback(_is_tracing.reset, _is_tracing.set(True))
        # A jitted function runs its Python again for us, and the real step never meets our marks.
        stack.enter_context(apart_from_other_traces(",".join(kinds)))
        stack.enter_context(OptimizerTaps(kinds, _is_tracing.get).attached())
        stack.enter_context(listening(taps.on_tap))
        if "attention" in kinds:
            stack.enter_context(patched(jax.nn, "softmax", taps.around_softmax))
            stack.enter_context(patched(jax.nn, "dot_product_attention", taps.around_attention))
        if linen := sys.modules.get("flax.linen"):
            stack.enter_context(linen.intercept_methods(taps.on_linen))
        for each in _subclasses(internals.nnx_types("Module")):
            if "__call__" in vars(each):
                stack.enter_context(patched(each, "__call__", taps.around_nnx))
        yield


class _Taps:
    def __init__(self, kinds: Collection[str]) -> None:
        self._kinds = kinds
        self._calls: list[_Call] = []
        self._is_in_fused = False

    def on_linen(self, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name == "setup" or module.scope is None:
            return call(*args, **kwargs)
        outer = self._calls[-1] if self._calls else None
        root = outer.root if outer and module.path else next(_serial)
        this = _Call(module, root, tuple(module.path))
        return self._run(this, call, args, kwargs, lambda: module.variables.get("params"))

    def around_nnx(self, original: Any) -> Any:
        @functools.wraps(original)
        def tapped(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not _is_tracing.get():
                return original(module, *args, **kwargs)
            if self._calls and id(module) in (outer := self._calls[-1]).paths:
                this = _Call(module, outer.root, outer.paths[id(module)], outer.paths)
            else:  # the model, or a copy of a part of it, which each transform makes
                inside = internals.modules_in(module)
                paths = {id(each): tuple(map(str, path)) for path, each in inside}
                this = _Call(module, next(_serial), (), paths)
            call = functools.partial(original, module)
            return self._run(this, call, args, kwargs, lambda: module)

        return tapped

    def on_tap(self, name: str, value: Any) -> None:
        for each in jax.tree.leaves(value) if _is_tracing.get() else ():
            self._mark_inner("taps", name, each)

    def around_softmax(self, original: Any) -> Any:
        def softmax(x: Any, axis: Any = -1, *args: Any, **kwargs: Any) -> Any:
            if self._is_in_attention() and (axes := attention.key_axes(np.ndim(x), axis)):
                masks = [each for each in (*args[:1], kwargs.get("where")) if each is not None]
                self._mark_attention(attention.of_softmax(LIBRARY, x, masks, axes))
            return original(x, axis, *args, **kwargs)

        return softmax

    def around_attention(self, original: Any) -> Any:
        def fused(
            query: Any, key: Any, value: Any, bias: Any = None, mask: Any = None, **rest: Any
        ) -> Any:
            if _is_tracing.get() and np.ndim(query) == 4:
                settings = rest.get("scale"), rest.get("is_causal", False)
                self._mark_attention(attention.of_fused(LIBRARY, query, key, bias, mask, *settings))
            self._is_in_fused = True
            try:
                return original(query, key, value, bias, mask, **rest)
            finally:
                self._is_in_fused = False

        return fused

    def _run(self, this: _Call, call: Any, args: Any, kwargs: Any, own: Callable[[], Any]) -> Any:
        outer = self._calls[-1] if self._calls else None
        if outer and (outer.module is this.module or _is_recurrent(outer.module)):
            return call(*args, **kwargs)
        if outer:
            outer.is_block = True
        else:
            label = ModuleLabel("input", this.root, next(_serial), this.path)
            args, kwargs = _each(lambda x: mark(x, label), (args, kwargs))
        self._calls.append(this)
        try:
            outputs = call(*args, **kwargs)
        finally:
            self._calls.pop()
        weights = () if this.is_block else trees.tensors_of(own()).weights
        facts = this.path, type(this.module), this.is_block, next(iter(weights), None)
        is_training = _is_training(this.module, kwargs)
        with_gradient = "activation_gradients" in self._kinds

        def marked(output: Any) -> Any:
            label = ModuleLabel("output", this.root, next(_serial), *facts, is_training)
            return mark(output, label, with_gradient=with_gradient)

        return _each(marked, outputs)

    def _is_in_attention(self) -> bool:
        if not _is_tracing.get() or self._is_in_fused or not self._calls:
            return False
        return kind_of_module(type(self._calls[-1].module), True) == "attention"

    def _mark_attention(self, seen: Attention) -> None:
        for name, value in seen._asdict().items():
            self._mark_inner("attention", name, value)

    def _mark_inner(self, kind: str, name: str, value: Any) -> None:
        root, path = (self._calls[-1].root, self._calls[-1].path) if self._calls else (None, ())
        mark_aside(jax.numpy.asarray(value), ModuleLabel(kind, root, next(_serial), path, name))


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """Map over the traced arrays in plain containers. Any other object may be changed in place."""
    if type(value) in (tuple, list):
        return type(value)(_each(function, each) for each in value)
    if type(value) is dict:
        return {key: _each(function, each) for key, each in value.items()}
    return function(value) if _has_numbers(value) else value


def _has_numbers(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and jax.numpy.issubdtype(value.dtype, np.number)


def _is_training(module: Any, kwargs: dict[str, Any]) -> bool | None:
    """As `model.train()` or `eval()` has left an NNX layer. A mode that is passed is on purpose."""
    has_modes = type(module) in internals.nnx_types("Dropout", "BatchNorm")
    if not has_modes or (rate := getattr(module, "rate", None)) == 0:
        return None
    name = "use_running_average" if rate is None else "deterministic"
    if kwargs.get(name) is None:
        return not getattr(module, name)
    return kwargs[name] is False or None


def _is_recurrent(module: Any) -> bool:
    """Its output is logged, and not those of its cell's gates."""
    is_from_flax = type(module).__module__.startswith("flax.")
    return is_from_flax and kind_of_module(type(module), False) == "recurrent"


def _subclasses(classes: Collection[type]) -> set[type]:
    return {*classes, *(x for each in classes for x in _subclasses(type.__subclasses__(each)))}
