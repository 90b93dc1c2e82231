"""A plain `tf.Module`, whose layers and variables are known only by its attributes."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from layerboard.keras_common.internals import is_from_keras


def is_plain_module(value: Any) -> bool:
    """Keras 2's layers and metrics are modules too, but not plain ones."""
    module: Any = getattr(sys.modules.get("tensorflow"), "Module", ())
    return isinstance(value, module) and not any(map(is_from_keras, type(value).__mro__))


def layers_in(module: Any) -> list[tuple[str, Any]]:
    return [(name, each) for name, each in _members(vars(module)) if _is_layer(each)]


def variables_in(module: Any) -> list[tuple[str, Any]]:
    """Its own, without those of its layers."""
    return [(name, each) for name, each in _members(vars(module)) if hasattr(type(each), "assign")]


def layers_under(module: Any) -> list[Any]:
    """The module, the plain ones inside it at any depth, and the Keras layers that those hold."""
    found = {id(module): module}
    pending = [module]
    for each in pending:
        for _, layer in layers_in(each) if is_plain_module(each) else ():
            if id(layer) not in found:
                pending.append(found.setdefault(id(layer), layer))
    return pending


def _is_layer(value: Any) -> bool:
    names = {base.__name__ for base in type(value).__mro__ if is_from_keras(base)}
    return is_plain_module(value) or ("Layer" in names and "Metric" not in names)


def _members(container: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in list(
        container.items() if isinstance(container, Mapping) else enumerate(container)
    ):
        if str(key).startswith("_self_"):  # TensorFlow's own lists of what the module holds
            continue
        if isinstance(value, Mapping | list | tuple):
            yield from _members(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
