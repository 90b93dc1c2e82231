"""The private names of Flax and Optax that this backend uses, and those that vary.

None is imported here. Where a release lacks one, what depends on it is left out of the log.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple


class Settings(NamedTuple):
    """Of an Optax optimizer, which keeps them only in the closures of its functions."""

    # The factor of the updates, or its schedule, by the name of each part of a `partition`.
    step_sizes: dict[str, Any]
    name: str
    weight_decay: float
    is_decoupled: bool
    averages_micro_batches: bool


def settings_of(update: Any) -> Settings:
    parts = list(_parts_of(update, "", set()))
    names = [name for name, _, _ in parts]
    sizes: dict[str, Any] = {}
    for name, group, held in parts:
        if (size := _step_size(name, held)) is not None:
            sizes[group] = None if group in sizes else size  # of two, either may be the rate
    decays = [held["weight_decay"] for name, _, held in parts if name == "add_decayed_weights"]
    decay = max((each for each in decays if isinstance(each, float)), default=0.0)
    is_adam = "scale_by_adam" in names
    is_coupled = is_adam and "add_decayed_weights" in names[: names.index("scale_by_adam")]
    return Settings(
        sizes if len(sizes) > 1 else {"": next(iter(sizes.values()), None)},
        "Adam" if is_adam else "optax",
        decay,
        not is_coupled,
        all(held.get("_use_grad_mean", True) for _, _, held in parts),
    )


def _step_size(name: str, held: dict[str, Any]) -> Any:
    if name == "inject_hyperparams":
        return getattr(held.get("sched_hps", {}).get("learning_rate"), "schedule_fn", None)
    return held.get({"scale": "step_size", "scale_by_schedule": "step_size_fn"}.get(name, ""))


def _parts_of(value: Any, group: str, seen: set[int]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The name, group and variables of each of Optax's functions that this one is made of."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: Any = ()
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _parts_of(each, str(name), seen)
    elif isinstance(value, tuple | list):
        inner = value
    elif callable(value) and (getattr(value, "__module__", None) or "").startswith("optax"):
        if hasattr(value, "__self__"):
            held = vars(value.__self__)
        else:
            cells = getattr(value, "__closure__", None) or ()
            held = {}
            for name, cell in zip(value.__code__.co_freevars if cells else (), cells, strict=True):
                with contextlib.suppress(ValueError):  # it has not been assigned
                    held[name] = cell.cell_contents
        if (qualified := getattr(value, "__qualname__", "")).endswith(("update_fn", ".update")):
            yield qualified.partition(".")[0], group, held
        inner = held.values()
    for each in inner:
        yield from _parts_of(each, group, seen)


def nnx_types(*names: str) -> tuple[type, ...]:
    """Those that this release has. Empty if NNX is not in use."""
    known = vars(sys.modules["flax.nnx"]) if "flax.nnx" in sys.modules else {}
    return tuple(known[each] for each in names if each in known)


def class_of(variable: Any) -> type:
    """Before Flax 0.11, a state has stand-ins for its variables."""
    kind: type = variable.type if type(variable).__name__ == "VariableState" else type(variable)
    return kind


def value_of(variable: Any) -> Any:
    return variable.get_value() if hasattr(type(variable), "get_value") else variable.value


def modules_in(module: Any) -> Any:
    """Each NNX module inside this one, with its path."""
    nnx = sys.modules["flax.nnx"]
    return vars(nnx).get("iter_modules", nnx.Module.iter_modules)(module)


@contextlib.contextmanager
def without_cached_traversal() -> Iterator[None]:
    """`nnx.cached_partial` leaves a cache for the next transform, which must be the real step."""
    context: Any = getattr(sys.modules.get("flax.nnx.graphlib"), "GRAPH_CONTEXT", None)
    if (cache := getattr(context, "tmp_static_cache", None)) is not None:
        context.tmp_static_cache = None
    try:
        yield
    finally:
        if cache is not None:
            context.tmp_static_cache = cache
