"""Hyperparameters, from whatever holds them to what the HParams tab can show."""

import contextlib
import dataclasses
import math
import numbers
import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from layerboard.model.names import valid

HParam = bool | float | str


def flatten_hparams(values: object) -> dict[str, HParam]:
    """Nested names are joined by `/`, and odd values become text."""
    return dict(_flatten(as_mapping(values), ""))


def as_mapping(values: Any) -> Mapping[Any, Any]:
    if (mapping := _fields_of(values)) is not None:
        return mapping
    if callable(getattr(values, "items", None)) and not isinstance(values, type):
        return dict(values.items())  # as `wandb.config` has, though it is no mapping
    raise TypeError(
        "hparams must be a mapping such as {'lr': 0.001}, a namespace, a dataclass, an OmegaConf "
        f"or wandb.config, not {type(values).__name__}. For another object, pass vars(it)."
    )


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    omegaconf, argparse = sys.modules.get("omegaconf"), sys.modules.get("argparse")
    if omegaconf and isinstance(value, omegaconf.DictConfig):
        return {key: _resolved(omegaconf, value, key) for key in value}
    if isinstance(value, Mapping):  # TensorBoard's own API has `HParam` objects for keys
        return {k.name if type(k).__name__ == "HParam" else k: v for k, v in value.items()}
    if isinstance(value, (SimpleNamespace, getattr(argparse, "Namespace", ()))):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def _resolved(omegaconf: Any, config: Any, key: Any) -> Any:
    """A value that is missing, or cannot be resolved, stays as it is written."""
    with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
        value = config[key]
        is_list = isinstance(value, omegaconf.ListConfig)
        return omegaconf.OmegaConf.to_container(value, resolve=True) if is_list else value
    return omegaconf.OmegaConf.to_container(config)[key]


def _flatten(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, HParam]]:
    for key, value in values.items():
        name = prefix + valid(str(key))
        if (fields := _fields_of(value)) is not None:
            yield from _flatten(fields, f"{name}/")
            continue
        if getattr(value, "shape", None) == ():
            value = value.item() if hasattr(value, "item") else np.asarray(value).item()
        if isinstance(value, bool):
            yield name, value
        # The tab holds float64s and has no NaN: a 64-bit seed stays exact only as text.
        elif (isinstance(value, float) and math.isfinite(value)) or (
            isinstance(value, numbers.Integral) and abs(int(value)) <= 2**53
        ):
            yield name, float(value)
        else:
            yield name, valid(str(value))
