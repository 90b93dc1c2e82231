"""Replaying a step in a function of our own, which leaves the real one and its arguments alone."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from layerboard.backends.jax.marks import Evaluation
from layerboard.jax import internals, taps, trees
from layerboard.jax.capture import Capture, Captured, Ends
from layerboard.session.session import Session

# The Python numbers to trace, as `jax.jit` does unless told otherwise. Each set is tried in turn.
_TRACED_NUMBERS: tuple[tuple[type, ...], ...] = ((int, float), (float,), ())
_MOST_COMPILED = 8

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def is_jitted(step: Any) -> bool:
    return hasattr(_inside(step), "lower")


def view_of(step: Any) -> Callable[[Any], Any]:
    """What turns this step's arguments or results into those of one model."""
    return trees.first_replica if internals.is_pmapped(_inside(step)) else lambda tree: tree


def _inside(step: Any) -> Any:
    while isinstance(step, functools.partial):
        step = step.func
    return step


class Replay:
    """`position` is that of the model among the arguments."""

    def __init__(self, step: Callable[..., Any], position: int, session: Session) -> None:
        self._step, self._position, self._session = step, position, session
        self._compiled: dict[Hashable, tuple[Any, list[Capture]]] = {}
        self._attempts = _TRACED_NUMBERS

    def __call__(self, arguments: Arguments) -> tuple[Capture, Captured]:
        with internals.without_cached_traversal():
            while True:
                try:
                    return self._run(_Flat(arguments, self._attempts[0]))
                except (TypeError, ValueError, IndexError):  # a number may have to be static
                    if self._compiled or len(self._attempts) == 1:
                        raise
                    self._attempts = self._attempts[1:]

    def _run(self, flat: "_Flat") -> tuple[Capture, Captured]:
        traced, flat.traced = flat.traced, []  # the compiled function must not hold the arrays
        key = flat.key, tuple((jax.numpy.shape(x), getattr(x, "dtype", None)) for x in traced)
        if key in self._compiled:
            function, captures = self._compiled[key]
        elif len(self._compiled) == _MOST_COMPILED and key[1] in {x[1] for x in self._compiled}:  # type: ignore[index]
            raise RuntimeError("its static arguments keep changing, and each takes a compilation")
        else:
            captures = []
            function = jax.jit(functools.partial(self._trace, flat, captures))
        captured = function(traced)
        self._compiled[key] = function, captures
        return captures[-1], captured

    def _trace(self, flat: "_Flat", captures: list[Capture], traced: list[Any]) -> Captured:
        scalars: list[trees.Keys] = []
        shapes: dict[trees.Path, tuple[int, ...]] = {}
        view = view_of(self._step)

        def step(*traced: Any) -> Ends:
            args, kwargs = flat.rebuilt(traced)
            model = args[self._position]
            before = trees.tensors_of(model).weights
            with taps.tapping(self._session.options.kinds):
                result = self._step(*args, **kwargs)
            keys = trees.keys_of_successor(result, trees.shapes_of(before))
            after = trees.tensors_of(model if keys is None else trees.part_at(result, keys))
            scalars[:] = numbers = trees.scalars_of(view(result))
            shapes.update(trees.shapes_of(view(before)))
            return Ends(before, after.weights, list(numbers.values()))

        jaxpr, results = jax.make_jaxpr(step, return_shape=True)(*traced)
        evaluation = Evaluation(jaxpr, traced)
        ends = jax.tree.unflatten(jax.tree.structure(results), evaluation.outputs)
        capture = Capture(self._session)
        captures[:] = [capture]
        return capture.take(evaluation, ends, scalars, shapes)


class _Flat:
    """A step's arguments as the leaves to trace, and all else that it takes to rebuild them."""

    def __init__(self, arguments: Arguments, numbers: tuple[type, ...]) -> None:
        types = trees.nnx_types("Pytree", "Variable")
        leaves, self._outer = jax.tree.flatten(arguments, lambda each: isinstance(each, types))
        # NNX's objects may share parts, which a pytree would lose.
        self._is_object = [isinstance(each, types) for each in leaves]
        objects = [each for each in leaves if isinstance(each, types)]
        self._graph: Any
        self._graph, state = sys.modules["flax.nnx"].split(objects) if objects else (None, None)
        others = [each for each in leaves if not isinstance(each, types)]
        leaves, self._inner = jax.tree.flatten((state, others))
        self._is_traced = [trees.is_array(each) or type(each) in numbers for each in leaves]
        self.traced = [x for x, traces in zip(leaves, self._is_traced, strict=True) if traces]
        self._static = [x for x, traces in zip(leaves, self._is_traced, strict=True) if not traces]

    @property
    def key(self) -> Hashable:
        static = tuple(map(_hashable, (self._graph, *self._static)))
        return self._outer, self._inner, tuple(self._is_traced), static

    def rebuilt(self, traced: Sequence[Any]) -> Arguments:
        leaves = _merged(self._is_traced, traced, self._static)
        state, others = jax.tree.unflatten(self._inner, leaves)
        objects = () if self._graph is None else sys.modules["flax.nnx"].merge(self._graph, state)
        arguments: Arguments = jax.tree.unflatten(
            self._outer, _merged(self._is_object, objects, others)
        )
        return arguments


def _merged(is_first: Sequence[bool], first: Sequence[Any], second: Sequence[Any]) -> Iterator[Any]:
    sources = iter(second), iter(first)
    return (next(sources[each]) for each in is_first)


def _hashable(value: Any) -> Any:
    with contextlib.suppress(TypeError):
        hash(value)
        return type(value), value
    return id(value)
