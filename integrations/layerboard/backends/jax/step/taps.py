"""Taps that mark the outputs of Flax's modules, and what Optax is given, while a step is traced."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import tree_flatten_with_path, tree_map_with_path

from layerboard.backends.device import attention_calls as attention
from layerboard.backends.device.attention import Attention
from layerboard.backends.jax.internals import apart_from_other_traces, hearing_of_losses
from layerboard.backends.jax.marks import mark, mark_aside
from layerboard.backends.jax.ops import LIBRARY
from layerboard.backends.jax.step import internals, trees
from layerboard.backends.jax.step.inventory import kind_of_module
from layerboard.backends.jax.step.trees import Path
from layerboard.backends.patches import patched
from layerboard.tapping import listening

# Set on the thread that traces for us. The patches are seen by all threads.
_is_tracing = ContextVar("is_tracing", default=False)
_serial = itertools.count()
# A schedule is worked out for so many steps from each sample on.
_RATES_AHEAD = 10_000
_SCHEDULED, _INJECTED = "ScaleByScheduleState", "InjectStatefulHyperparamsState"


class ModuleLabel(NamedTuple):
    """`what` is "input", "output" or a kind. The path starts at the root, the outermost call."""

    what: str
    # Of that module's call, and of this mark.
    root: int | None
    serial: int
    path: Path
    # The class of the module, or the name of the value.
    source: Any = None
    is_block: bool = False
    # The path of one of its weights from the module on, by which its place in the model is found.
    weight: Path | None = None
    # None for a module that has no modes.
    is_training: bool | None = None


class LossLabel(NamedTuple):
    """Of a number that `jax.grad` differentiates."""


class UpdateLabel(NamedTuple):
    """`what` is "given", "gradient", "state" or "rate". `update` numbers the optimizer's call."""

    what: str
    update: int
    path: Path = ()
    # The name of the state, or the optimizer's name, its decay and whether that is decoupled.
    detail: Any = None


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
        stack.enter_context(hearing_of_losses(taps.on_loss))
        stack.enter_context(listening(taps.on_tap))
        if "attention" in kinds:
            stack.enter_context(patched(jax.nn, "softmax", taps.around_softmax))
            stack.enter_context(patched(jax.nn, "dot_product_attention", taps.around_attention))
        if linen := sys.modules.get("flax.linen"):
            stack.enter_context(linen.intercept_methods(taps.on_linen))
        for each in _subclasses(internals.nnx_types("Module")):
            if "__call__" in vars(each):
                stack.enter_context(patched(each, "__call__", taps.around_nnx))
        if optax := sys.modules.get("optax"):
            # It is a named tuple, whose second field is the function.
            update = property(lambda pair: taps.around_update(pair[1]))
            stack.enter_context(patched(optax.GradientTransformation, "update", lambda _: update))
            stack.enter_context(patched(optax.MultiSteps, "update", taps.around_method))
        yield


class _Taps:
    def __init__(self, kinds: Collection[str]) -> None:
        self._kinds = kinds
        self._calls: list[_Call] = []
        self._is_in_update = self._is_in_fused = False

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

    def on_loss(self, loss: Any) -> None:
        if _is_tracing.get() and not self._is_in_update:
            mark_aside(loss, LossLabel())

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

    def around_method(self, original: Any) -> Any:
        return property(lambda owner: self.around_update(original.__get__(owner)))

    def around_update(self, update: Any) -> Any:
        if not _is_tracing.get() or self._is_in_update:
            return update

        def tapped(updates: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_in_update or not _is_tracing.get():  # an optimizer made of this one
                return update(updates, state, *args, **kwargs)
            serial, self._is_in_update = next(_serial), True
            given = _marked(updates, lambda path: UpdateLabel("given", serial, path))
            try:
                result = update(given, state, *args, **kwargs)
            finally:
                self._is_in_update = False
            self._mark_update(serial, internals.settings_of(update), updates, state, result[1])
            return result

        return tapped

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

    def _mark_update(
        self, serial: int, settings: internals.Settings, gradients: Any, state: Any, new_state: Any
    ) -> None:
        for sums in trees.nodes_named(state, "MultiStepsState")[:1]:
            share = 1 / (sums.mini_step + 1) if settings.averages_micro_batches else None
            with contextlib.suppress(ValueError):  # it may accumulate only some of them
                gradients = jax.tree.map(
                    lambda new, old: old + (new if share is None else (new - old) * share),  # noqa: B023
                    gradients,
                    sums.acc_grads,
                )
        _marked(gradients, lambda path: UpdateLabel("gradient", serial, path))
        group = settings.name, settings.weight_decay, settings.is_decoupled
        for name, step_size in settings.step_sizes.items():
            rates = _learning_rates(step_size, state, new_state)
            mark(rates, UpdateLabel("rate", serial, (name,), group), per_example=False)
        if "optimizer_state" in self._kinds:
            paths = {trees.path_of(keys) for keys, _ in tree_flatten_with_path(gradients)[0]}
            for keys, value in tree_flatten_with_path(new_state)[0]:
                whole = trees.path_of(keys)
                at = next((at for at in range(1, len(whole) + 1) if whole[at:] in paths), None)
                if at and trees.is_real(value):
                    label = UpdateLabel("state", serial, whole[at:], whole[at - 1])
                    mark(value, label, per_example=False)


def _learning_rates(step_size: Any, state: Any, new_state: Any) -> Any:
    """That of this update, and of the next ones as far as they are known. NaN if none is."""
    injected = trees.nodes_named(new_state, _INJECTED)
    if callable(step_size) and (counters := trees.nodes_named(state, _SCHEDULED, _INJECTED)):
        return abs(jax.vmap(step_size)(counters[0].count + np.arange(_RATES_AHEAD)))
    if len(injected) == 1 and "learning_rate" in injected[0].hyperparams:
        step_size = injected[0].hyperparams["learning_rate"]
    is_known = not (step_size is None or callable(step_size) or np.ndim(step_size))
    return jax.numpy.full(1, abs(step_size) if is_known else np.nan, np.float32)


def _marked(tree: Any, label: Callable[[Path], UpdateLabel]) -> Any:
    def marked(keys: Any, each: Any) -> Any:
        is_real = trees.is_real(each)
        return mark(each, label(trees.path_of(keys)), per_example=False) if is_real else each

    return tree_map_with_path(marked, tree)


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
    if type(module) in internals.nnx_types("Dropout", "BatchNorm") and getattr(
        module, "rate", True
    ):
        name = "deterministic" if hasattr(module, "rate") else "use_running_average"
        if kwargs.get(name) is None:
            return not getattr(module, name)
        return kwargs[name] is False or None
    return None


def _is_recurrent(module: Any) -> bool:
    """Its output is logged, and not those of its cell's gates."""
    is_from_flax = type(module).__module__.startswith("flax.")
    return is_from_flax and kind_of_module(type(module), False) == "recurrent"


def _subclasses(classes: Collection[type]) -> set[type]:
    return {*classes, *(x for each in classes for x in _subclasses(type.__subclasses__(each)))}
