"""Replaying a step in a function of our own, which leaves the real one and its arguments alone."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from layerboard.backends.jax.internals import is_pmapped
from layerboard.backends.jax.step import internals, taps, trees
from layerboard.backends.jax.step.capture import Captured, capture
from layerboard.backends.jax.step.evaluation import Evaluation
from layerboard.backends.jax.step.trace import Trace
from layerboard.backends.jax.step.trees import Arguments
from layerboard.session.session import Session

# The Python numbers to trace, as `jax.jit` does unless told otherwise. Each set is tried in turn.
_TRACED_NUMBERS: tuple[tuple[type, ...], ...] = ((int, float), (float,), ())
_MOST_TRACES = 8


def is_jitted(step: Any) -> bool:
    return hasattr(_inside(step), "lower")


def needs_replay(kinds: Collection[str]) -> bool:
    """Beyond the first, which shows the layers."""
    return not {"weights", "updates", "buffers"}.issuperset(kinds)


def view_of(step: Any) -> trees.View:
    return _first_replica if is_pmapped(_inside(step)) else lambda tree: tree


def _first_replica(tree: Any) -> Any:
    return jax.tree.map(lambda each: each[0] if np.ndim(each) else each, tree)


def _inside(step: Any) -> Any:
    while isinstance(step, functools.partial):
        step = step.func
    return step


class Replay:
    """`position` is that of the model among the arguments."""

    def __init__(self, step: Callable[..., Any], position: int, session: Session) -> None:
        self._step, self._position, self._session = step, position, session
        self._jitted = jax.jit(self._trace, static_argnums=0)
        self._attempts = _TRACED_NUMBERS
        # By the shapes of the arguments.
        self._traces = Counter[Hashable]()

    def __call__(self, arguments: Arguments) -> Captured:
        with internals.without_cached_traversal():
            while True:
                try:
                    captured: Captured = self._jitted(*_flattened(arguments, self._attempts[0]))
                    self._attempts = self._attempts[:1]
                    return captured
                except (TypeError, ValueError, IndexError):  # a number may have to be static
                    if len(self._attempts) == 1:
                        raise
                    self._attempts = self._attempts[1:]

    def _trace(self, form: "_Form", leaves: list[Any]) -> Captured:
        self._traces[sizes := tuple(each.shape for each in leaves)] += 1
        if self._traces[sizes] > _MOST_TRACES:
            raise RuntimeError("its static arguments keep changing, and each takes a compilation")
        view = view_of(self._step)
        scalars: list[trees.Keys] = []
        shapes: dict[trees.Path, tuple[int, ...]] = {}

        def step(*leaves: Any) -> Any:
            args, kwargs = form.rebuild(leaves)
            model = args[self._position]
            before = trees.tensors_of(model).weights
            with taps.tapping(self._session.options.kinds):
                result = self._step(*args, **kwargs)
            keys = trees.keys_of_successor(result, trees.shapes_of(before))
            successor = model if keys is None else trees.part_at(result, keys)
            is_lost = keys is None and not trees.is_changed_in_place(model)
            after = {} if is_lost else trees.tensors_of(successor).weights
            scalars[:] = numbers = trees.scalars_of(result, view)
            shapes.update(trees.shapes_of(view(before)))
            return before, after, [view(each) for each in numbers.values()]

        jaxpr, results = jax.make_jaxpr(step, return_shape=True)(*leaves)
        graph = Evaluation(jaxpr, leaves)
        before, after, numbers = jax.tree.unflatten(jax.tree.structure(results), graph.outputs)
        returned = dict(zip(scalars, numbers, strict=True))
        return capture(Trace(graph, before, after, shapes, returned), self._session)


@dataclass(frozen=True)
class _Form:
    """All of a step's arguments that is not traced."""

    key: Hashable
    rebuild: Callable[[Sequence[Any]], Arguments] = field(compare=False)


def _flattened(arguments: Arguments, numbers: tuple[type, ...]) -> tuple[_Form, list[Any]]:
    # NNX's objects may share parts, which a pytree would lose.
    nnx: Any = sys.modules.get("flax.nnx")
    types = internals.nnx_types("Pytree", "Object", "Variable")
    parts, outer = jax.tree.flatten(arguments, lambda each: isinstance(each, types))
    is_object, objects, others = _parted(parts, lambda each: isinstance(each, types))
    graph, state = nnx.split(objects) if objects else (None, None)
    leaves, inner = jax.tree.flatten((state, others))
    is_traced, traced, static = _parted(leaves, lambda x: trees.is_array(x) or type(x) in numbers)

    def rebuild(tracers: Sequence[Any]) -> Arguments:
        state, others = jax.tree.unflatten(inner, _joined(is_traced, tracers, static))
        objects = () if graph is None else nnx.merge(graph, state)
        rebuilt: Arguments = jax.tree.unflatten(outer, _joined(is_object, objects, others))
        return rebuilt

    return _Form((outer, inner, is_traced, *map(_hashable, (graph, *static))), rebuild), traced


def _parted(
    values: Sequence[Any], is_first: Callable[[Any], bool]
) -> tuple[tuple[bool, ...], list[Any], list[Any]]:
    flags = tuple(map(is_first, values))
    pairs = list(zip(values, flags, strict=True))
    return flags, [x for x, flag in pairs if flag], [x for x, flag in pairs if not flag]


def _joined(is_first: Sequence[bool], first: Sequence[Any], second: Sequence[Any]) -> Iterator[Any]:
    sources = iter(second), iter(first)
    return (next(sources[each]) for each in is_first)


def _hashable(value: Any) -> Any:
    with contextlib.suppress(TypeError):
        hash(value)
        return type(value), value
    return id(value)
