"""Taps that mark the loss that a traced step differentiates, and what it gives to Optax."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import tree_flatten_with_path, tree_map_with_path

from layerboard.backends.jax.internals import hearing_of_losses
from layerboard.backends.jax.step import internals, trees
from layerboard.backends.jax.step.marks import LossLabel, UpdateLabel, mark, mark_aside
from layerboard.backends.jax.step.trees import Path
from layerboard.backends.patches import patched

_serial = itertools.count()
# A schedule is worked out for so many steps from each sample on.
_RATES_AHEAD = 10_000
_SCHEDULED, _INJECTED = "ScaleByScheduleState", "InjectStatefulHyperparamsState"


class OptimizerTaps:
    def __init__(self, kinds: Collection[str], is_tracing: Callable[[], bool]) -> None:
        self._kinds, self._is_tracing = kinds, is_tracing
        self._is_in_update = False

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(hearing_of_losses(self._on_loss))
            if optax := sys.modules.get("optax"):
                # It is a named tuple, whose second field is the function.
                owner = optax.GradientTransformation
                update = property(lambda pair: self._around_update(pair[1]))
                stack.enter_context(patched(owner, "update", lambda _: update))
                stack.enter_context(patched(optax.MultiSteps, "update", self._around_method))
            yield

    def _on_loss(self, loss: Any) -> None:
        if self._is_tracing() and not self._is_in_update:
            mark_aside(loss, LossLabel())

    def _around_method(self, original: Any) -> Any:
        return property(lambda owner: self._around_update(original.__get__(owner)))

    def _around_update(self, update: Any) -> Any:
        if not self._is_tracing() or self._is_in_update:
            return update

        def tapped(updates: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_in_update or not self._is_tracing():  # an optimizer made of this one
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
