"""Labelled identities, which leave a value's name in the jaxpr of a traced function."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from layerboard.backends.jax import internals
from layerboard.backends.jax.step.trees import Path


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


class Mark(NamedTuple):
    label: Any
    # Whether each device of a `shard_map` has its own examples of it.
    is_per_example: bool
    # Whether the loss's gradient with respect to it is marked too.
    with_gradient: bool
    # "value", "tangent" or "gradient"; or "aside" for a value that the step makes no use of.
    role: str = "value"


def mark(value: Any, label: Hashable, per_example: bool = True, with_gradient: bool = False) -> Any:
    return PRIMITIVE.bind(value, mark=Mark(label, per_example, with_gradient))


def mark_aside(value: Any, label: Hashable) -> None:
    PRIMITIVE.bind(jax.lax.stop_gradient(value), mark=Mark(label, True, False, "aside"))


def _of_derivative(role: str) -> Callable[..., Any]:
    def marked(value: Any, mark: Mark) -> Any:
        return PRIMITIVE.bind(value, mark=mark._replace(role=role)) if mark.with_gradient else value

    return marked


PRIMITIVE = internals.identity_primitive(
    "layerboard_mark",
    _of_derivative("tangent"),
    _of_derivative("gradient"),
    lambda mark: mark.role == "aside",
)
