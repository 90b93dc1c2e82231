"""Taking numbers and arrays from any framework, without importing one."""

import importlib
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from layerboard.model.arrays import Array
from layerboard.stats import host
from layerboard.stats.reading import Reading

_BACKENDS = {"torch": "torch", "tensorflow": "tensorflow", "jax": "jax", "jaxlib": "jax"}
_NUMBERS = (float, int, np.floating, np.integer, numbers.Real)


class Pending(NamedTuple):
    """A number on its way from a device. Only the training thread asks about it."""

    # Whether `fetch` would return at once. This must not wait.
    is_ready: Callable[[], bool]
    # None if there turns out to be no such number.
    fetch: Callable[[], float | None]


Scalar = float | Pending


def as_scalars(values: Mapping[str, Any]) -> dict[str, Scalar]:
    """The user's metrics, taken without waiting for a device where its backend can."""
    scalars: dict[str, Scalar] = {}
    for name, value in values.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"a metric needs a name, such as 'loss', not {name!r}")
        scalars[name] = as_scalar(value, name)
    return scalars


def as_scalar(value: Any, name: str) -> Scalar:
    quickly = getattr(_backend_of(value.__class__), "to_scalar", None)
    scalar: Scalar | None = quickly(value) if quickly else None
    return as_number(value, name) if scalar is None else scalar


def combined(function: Callable[..., float | None], *scalars: Scalar) -> Scalar | None:
    """What `function` makes of these numbers, once they have all arrived."""
    if not (pending := [each for each in scalars if isinstance(each, Pending)]):
        return function(*scalars)

    def fetch() -> float | None:
        numbers = [each.fetch() if isinstance(each, Pending) else each for each in scalars]
        return None if None in numbers else function(*numbers)

    return Pending(lambda: all(each.is_ready() for each in pending), fetch)


def flattened(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with their names joined by `/`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}" if prefix else key
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{name}/")
        else:
            flat[name] = value
    return flat


def as_step(value: Any, name: str) -> int:
    """A whole number, which may come as a float or a tensor."""
    try:
        step = operator.index(value)
    except TypeError:
        number = as_number(value, name)
        if not number.is_integer():
            raise ValueError(f"{name} must be a whole number, not {value!r}") from None
        step = int(number)
    if not -(2**63) <= step < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, and {step} does not")
    return step


def as_number(value: Any, name: str) -> float:
    if isinstance(value, _NUMBERS):
        try:
            return float(value)
        except OverflowError:  # an integer such as 10**400, which rounds to infinity
            return -math.inf if value < 0 else math.inf
    array = as_array(value, name)
    if array.size != 1:
        raise ValueError(
            f"{name!r} must be one number, but has shape {array.shape}. Log its mean, or log it "
            "with add_histogram."
        )
    return float(array.reshape(()))


def as_array(value: Any, name: str) -> Array:
    try:
        array = np.asarray(_on_host(value))
        if array.dtype == object and all(isinstance(each, _NUMBERS) for each in array.flat):
            array = array.astype(np.float64)  # a mixed table column, or integers beyond 64 bits
        host.dtype_name(array.dtype)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise _not_numbers(value, name, error) from error
    return array


def measure_any(value: Any, name: str) -> Reading:
    """Measure a tensor where it lies."""
    value = _unwrapped(value)
    if not (backend := _backend_of(value.__class__)):
        return host.measure(as_array(value, name))
    meter = backend.Meter()
    try:
        reading: Reading = meter.measure(value)
    except (TypeError, NotImplementedError) as error:
        raise _not_numbers(value, name, error) from error
    meter.collect()
    return reading


def _on_host(value: Any) -> Any:
    value = _unwrapped(value)
    if backend := _backend_of(value.__class__):
        return backend.to_numpy(value)
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {float, int}:
        return [_on_host(each) for each in value]
    return value.compressed() if hasattr(value, "compressed") else value  # a masked array


def _not_numbers(value: object, name: str, error: Exception) -> TypeError:
    return TypeError(
        f"{name!r} needs real numbers in a rectangular array, list or tensor, and got "
        f"{type(value).__name__} ({error})"
    )


def _unwrapped(value: Any) -> Any:
    """A Keras variable's own tensor."""
    return getattr(value, "value", value) if type(value).__module__.startswith("keras.") else value


@lru_cache(maxsize=64)
def _backend_of(value_type: type) -> Any:
    """The backend's `meter` module for values of this type, whose library is therefore loaded."""
    for base in value_type.__mro__:
        if library := _BACKENDS.get(base.__module__.partition(".")[0]):
            return importlib.import_module(f"layerboard.backends.{library}.meter")
    return None
