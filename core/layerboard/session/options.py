"""The keyword options that every adapter takes."""

import difflib
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from layerboard.diagnosis.finding import RULES, Finding
from layerboard.diagnosis.ignoring import rule_of
from layerboard.format.hparams import HParam, flatten_hparams
from layerboard.model.kinds import CHOICES, DEFAULT_KINDS
from layerboard.session.tracker import adapted
from layerboard.storage.files import checked_folder
from layerboard.storage.off import is_switched_off

Pattern = str | type
DEFAULT_BUDGET = 0.01


class Keywords(TypedDict, total=False):
    """The options as a user may write them. docs/options.md explains each."""

    logdir: "str | os.PathLike[str] | None"
    every: int | None
    include: Pattern | Iterable[Pattern] | None
    exclude: Pattern | Iterable[Pattern] | None
    kinds: str | Iterable[str] | None
    hparams: Any
    layer_scalars: bool
    replay: bool
    strict: bool
    ignore: str | Iterable[str] | None
    on_finding: Callable[[Finding], object] | None
    trace_nan: bool
    budget: float | None
    enabled: bool
    on_metrics: Callable[..., object] | None


@dataclass(frozen=True)
class Options:
    """The options, checked."""

    logdir: str | None = None
    every: int | None = None
    include: tuple[Pattern, ...] | None = None
    exclude: tuple[Pattern, ...] = ()
    kinds: tuple[str, ...] = DEFAULT_KINDS
    hparams: dict[str, HParam] = field(default_factory=dict)
    layer_scalars: bool = False
    replay: bool = True
    strict: bool = False
    ignore: tuple[str, ...] = ()
    on_finding: Callable[[Finding], object] | None = None
    trace_nan: bool = False
    budget: float | None = DEFAULT_BUDGET
    enabled: bool = True
    on_metrics: Callable[..., object] | None = None

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> "Options":
        for name in keywords:
            if name not in _CHECKS:
                raise TypeError(f"unknown option {name!r}. {_choices(name, _CHECKS)}")
        given = {name: value for name, value in keywords.items() if value is not None}
        if "budget" in keywords:  # None is not its default
            given["budget"] = keywords["budget"]
        options = cls(**{name: _CHECKS[name](name, value) for name, value in given.items()})
        for name in ("kinds", "include"):
            if getattr(options, name) == ():
                raise ValueError(
                    f"{name} is empty, so nothing would be logged. Leave it out for all."
                )
        return replace(options, enabled=False) if is_switched_off() else options


def _choices(given: object, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(given), list(choices), n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}The choices are {', '.join(choices)}."


def _several(value: Any) -> tuple[Any, ...]:
    many = isinstance(value, Iterable) and not isinstance(value, str | bytes | type)
    return tuple(value) if many else (value,)


def _every(name: str, value: Any) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or value < 1:
        raise (ValueError if whole else TypeError)(
            f"every must be a whole number of steps, 1 or more, or None for the default "
            f"schedule, not {value!r}"
        )
    return int(value)


def _budget(name: str, value: Any) -> float | None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 < value <= 1):
        raise (ValueError if is_number else TypeError)(
            f"budget must be a share of the training time, above 0 and at most 1, such as 0.01 for "
            f"1%, or None for no limit, not {value!r}"
        )
    return None if value is None else float(value)


def _patterns(name: str, value: Any) -> tuple[Pattern, ...]:
    patterns = _several(value)
    for pattern in patterns:
        if not isinstance(pattern, str | type):
            raise TypeError(
                f"{name} takes glob patterns on layer names, such as 'encoder.*', or layer "
                f"classes, not {pattern!r}"
            )
    return patterns


def _some_of(choices: tuple[str, ...]) -> Callable[[str, Any], tuple[str, ...]]:
    def check(name: str, value: Any) -> tuple[str, ...]:
        chosen = _several(value)
        for each in chosen:
            if each not in choices:
                raise ValueError(f"{name} cannot be {each!r}. {_choices(each, choices)}")
        return tuple(each for each in choices if each in chosen)

    return check


def _kinds(name: str, value: Any) -> tuple[str, ...]:
    chosen = _some_of((*CHOICES, "all"))(name, value)
    return CHOICES if "all" in chosen else chosen


def _rules(name: str, value: Any) -> tuple[str, ...]:
    entries = _several(value)
    _some_of(RULES)(name, map(rule_of, entries))
    return tuple(sorted(set(entries)))


def _switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _callback(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be a function that takes a finding, not {value!r}")
    return value


def _on_metrics(name: str, value: Any) -> Callable[..., object]:
    if not callable(value):
        raise TypeError(
            f"{name} must be a function such as wandb.log, which is called as "
            f"{name}(metrics, step=step), not {value!r}"
        )
    return adapted(value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "logdir": lambda _, value: checked_folder(value),
    "every": _every,
    "include": _patterns,
    "exclude": _patterns,
    "kinds": _kinds,
    "hparams": lambda _, value: flatten_hparams(value),
    "layer_scalars": _switch,
    "replay": _switch,
    "strict": _switch,
    "ignore": _rules,
    "on_finding": _callback,
    "trace_nan": _switch,
    "budget": _budget,
    "enabled": _switch,
    "on_metrics": _on_metrics,
}
