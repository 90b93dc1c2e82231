"""Finding the weights, the step's counter and the loss among a step's arguments and results."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, SequenceKey, tree_flatten_with_path

from layerboard.backends.jax.step import internals
from layerboard.backends.jax.step.internals import nnx_types
from layerboard.model.losses import is_step_loss

Path = tuple[str, ...]
# JAX's keys, which lead from a pytree to one of its parts.
Keys = tuple[Any, ...]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Shapes = Mapping[Path, tuple[int, ...]]
# What turns a step's arguments or results into those of one model.
View = Callable[[Any], Any]

_NO_LAYERS = ("params", "batch_stats")


class Tensors(NamedTuple):
    weights: dict[Path, Any]
    buffers: dict[Path, Any]


class Count(NamedTuple):
    """Arrays or integers: the updates made, and under `MultiSteps` the micro-batches since."""

    updates: Any
    micro_batches: Any = None


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_real(value: Any) -> bool:
    return is_array(value) and bool(jax.numpy.issubdtype(value.dtype, np.floating))


def is_deleted(value: Any) -> bool:
    """As it is once it has been donated."""
    return isinstance(value, jax.Array) and value.is_deleted()


def is_ready(value: Any) -> bool:
    """Whether reading it would not wait."""
    return not hasattr(value, "is_ready") or bool(value.is_deleted() or value.is_ready())


def is_at_hand(value: Any) -> bool:
    return not is_deleted(value) and is_ready(value)


def number_of(value: Any) -> float:
    """Under `pmap` there is one for each device."""
    values = np.asarray(value)  # several times as quick as an array's own `float`
    return float(values.mean(dtype=float) if values.ndim else values)


def path_of(keys: Keys) -> Path:
    """Without what names no layer: Flax's collections, and the box around a variable's array."""
    keys = keys[:-1] if keys[-1:] == (GetAttrKey("value"),) else keys
    names = (jax.tree_util.keystr((each,), simple=True) for each in keys)
    return tuple(each for each in names if each not in _NO_LAYERS)


def is_module(value: Any) -> bool:
    """Of NNX, or of Linen or another library that has `apply`."""
    return isinstance(value, nnx_types("Module")) or hasattr(value, "apply")


def position_of_model(args: Sequence[Any]) -> int:
    """NNX's functional style passes the model's structure first, and then its state."""
    return int(len(args) > 1 and isinstance(args[0], nnx_types("GraphDef")))


def tensors_of(model: Any) -> Tensors:
    found = Tensors({}, {})
    for path, is_buffer, value in _tensors(model, (), False):
        (found.buffers if is_buffer else found.weights)[path] = value
    # As in `(params, opt_state)`, where the position says nothing.
    if len(heads := {path[:1] for path in found.weights}) == 1:
        (head,) = heads
        if head and head[0].isdigit() and min(map(len, found.weights)) > 1:
            return Tensors(*({path[1:]: x for path, x in each.items()} for each in found))
    return found


def _tensors(tree: Any, prefix: Path, is_buffer: bool) -> Iterator[tuple[Path, bool, Any]]:
    objects = nnx_types("Module", "Optimizer", "Variable", "VariableState")

    def is_special(each: Any) -> bool:
        return (
            isinstance(each, objects) or _is_from_optax(each) or _part(each, "params") is not None
        )

    for keys, each in tree_flatten_with_path(tree, is_special)[0]:
        path = prefix + path_of(keys)
        if is_real(each):
            yield path, is_buffer, each
        elif issubclass(kind := internals.class_of(each), nnx_types("Param", "BatchStat")):
            is_statistic = issubclass(kind, nnx_types("BatchStat"))
            yield from _tensors(internals.value_of(each), path, is_statistic)
        elif isinstance(each, nnx_types("Module")):
            nnx: Any = sys.modules["flax.nnx"]
            yield from _tensors(nnx.state(each, (nnx.Param, nnx.BatchStat)), path, False)
        elif isinstance(each, nnx_types("Optimizer")):
            yield from _tensors(vars(each).get("model"), path, False)
        elif not isinstance(each, objects) and not _is_from_optax(each):
            yield from _tensors(_part(each, "params"), path, False)
            yield from _tensors(_part(each, "batch_stats"), path, True)


def _part(tree: Any, name: str) -> Any:
    return tree.get(name) if isinstance(tree, Mapping) else getattr(tree, name, None)


def _is_from_optax(value: Any) -> bool:
    return type(value).__module__.startswith("optax")


def is_changed_in_place(model: Any) -> bool:
    objects = nnx_types("Module", "Optimizer")
    leaves = jax.tree.leaves(model, lambda each: isinstance(each, objects))
    return any(isinstance(each, objects) for each in leaves)


def shapes_of(weights: Mapping[Path, Any]) -> dict[Path, tuple[int, ...]]:
    return {path: each.shape for path, each in weights.items()}


def keys_of_successor(result: Any, shapes: Shapes) -> Keys | None:
    """Where the result has a model with weights of these shapes: the outermost, then the first."""
    pending: deque[tuple[Keys, Any]] = deque([((), result)])
    while pending:
        keys, tree = pending.popleft()
        children = tree_flatten_with_path(tree, lambda each: each is not tree)[0]  # noqa: B023
        if shapes_of(tensors_of(tree).weights) == shapes:
            return keys
        if isinstance(tree, Mapping | tuple | list) and not _is_from_optax(tree):
            pending += ((keys + own, each) for own, each in children if own)
    return None


def part_at(tree: Any, keys: Keys) -> Any:
    for key in keys:
        if type(key) is GetAttrKey:
            tree = getattr(tree, key.name)
        else:
            tree = tree[key.idx if type(key) is SequenceKey else key.key]
    return tree


def scalars_of(result: Any, view: View) -> dict[Keys, Any]:
    """The real numbers that a step returns beside its state."""

    def is_state(each: Any) -> bool:
        is_object = isinstance(each, nnx_types("Module", "Optimizer", "State"))
        return is_object or _is_from_optax(each) or hasattr(each, "params")

    return {
        keys: each
        for keys, each in tree_flatten_with_path(result, is_state)[0]
        if is_real(each) and not view(each).shape
        if all(isinstance(key, DictKey | GetAttrKey | SequenceKey) for key in keys)
    }


def keys_of_loss(candidates: Sequence[Keys]) -> Keys | None:
    """The one that is named for the training loss, or else the first."""
    named = [keys for keys in candidates if any(map(is_step_loss, path_of(keys)[-1:]))]
    exact = [keys for keys in named if path_of(keys)[-1] == "loss"]
    return next(iter([*exact, *named, *candidates]), None)


def keys_of_loss_metric(arguments: Arguments) -> Keys | None:
    """Where the arguments have an `nnx.metrics.Average` of the loss, maybe in a `MultiMetric`."""
    objects = nnx_types("Pytree", "Object")
    for keys, each in tree_flatten_with_path(arguments, lambda x: isinstance(x, objects))[0]:
        parts = vars(each).items() if isinstance(each, nnx_types("MultiMetric")) else [("", each)]
        for name, part in parts:
            if type(part).__name__ == "Average" and is_step_loss(name or part.argname):
                return (*keys, GetAttrKey(name)) if name else keys
    return None


def count_of(tree: Any) -> Count | None:
    """From a `TrainState`, an NNX optimizer, or the state of one of Optax's."""
    modules = nnx_types("Module")
    leaves = tree_flatten_with_path(tree, lambda each: isinstance(each, modules))[0]
    for keys, each in list(leaves):
        if isinstance(each, nnx_types("Optimizer")):  # which is no pytree before Flax 0.11
            inner = tree_flatten_with_path(sys.modules["flax.nnx"].state(each))[0]
            leaves += [(keys + own, value) for own, value in inner]
    found: dict[str, Any] = {}
    for keys, each in sorted(leaves, key=lambda pair: len(pair[0])):
        is_whole = type(each) is int or (is_array(each) and each.dtype.name[:3] in ("int", "uin"))
        if is_whole and keys and not np.ndim(each):
            name = "".join(path_of(keys)[-1:])
            # Random streams and metrics have a `count` too, but in a variable.
            if name != "count" or keys[-1] == GetAttrKey("count"):
                found.setdefault(name, each)
    if "gradient_step" in found:
        return Count(found["gradient_step"], found.get("mini_step"))
    return next((Count(found[name]) for name in ("step", "count") if name in found), None)


def nodes_named(tree: Any, *class_names: str) -> list[Any]:
    def is_named(each: Any) -> bool:
        return type(each).__name__ in class_names

    return list(filter(is_named, jax.tree.leaves(tree, is_named)))
