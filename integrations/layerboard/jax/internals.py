"""Every private name that the adapter uses of Flax, Optax and `jax.pmap`. None is imported here.

Where a release lacks one, what depends on it is left out of the log.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple


class Settings(NamedTuple):
    """Of an Optax optimizer, which keeps them only in the closures of its functions."""

    # The factor of the updates, or its schedule. None unless there is just one.
    step_size: Any
    name: str
    weight_decay: float
    is_decoupled: bool
    averages_micro_batches: bool


def settings_of(update: Any) -> Settings:
    parts = list(_parts_of(update, set()))
    names = [name for name, _ in parts]
    sizes = [held["step_size"] for name, held in parts if name == "scale"]
    sizes += [held["step_size_fn"] for name, held in parts if name == "scale_by_schedule"]
    decays = [held["weight_decay"] for name, held in parts if name == "add_decayed_weights"]
    decay = max((each for each in decays if isinstance(each, float)), default=0.0)
    is_adam = "scale_by_adam" in names
    is_coupled = is_adam and "add_decayed_weights" in names[: names.index("scale_by_adam")]
    return Settings(
        sizes[0] if len(sizes) == 1 else None,
        "Adam" if is_adam else "optax",
        decay,
        not is_coupled,
        all(held.get("_use_grad_mean", True) for _, held in parts),
    )


def _parts_of(value: Any, seen: set[int]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the variables of each of Optax's functions that this one is made of."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: Any = ()
    if isinstance(value, tuple | list | dict):
        inner = value.values() if isinstance(value, dict) else value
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
            yield qualified.partition(".")[0], held
        inner = held.values()
    for each in inner:
        yield from _parts_of(each, seen)


def is_pmapped(step: Any) -> bool:
    """Then each of its arguments and results has a first axis, with a place for each device."""
    return str(getattr(getattr(step, "__code__", None), "co_filename", "")).endswith("_src/pmap.py")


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
