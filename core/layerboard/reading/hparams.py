"""What tells the runs of a sweep apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from layerboard.format.hparams import HParam


def differing(hparams: Sequence[Mapping[str, HParam]]) -> list[str]:
    """The sorted names whose value is not the same in all the runs that have hyperparameters."""
    described = [each for each in hparams if each]
    values: dict[str, list[str]] = defaultdict(list)
    for each in described:
        for name, value in each.items():
            values[name].append(repr(value))  # which tells True from 1, and NaN not from NaN
    return sorted(
        name for name, seen in values.items() if len(seen) < len(described) or len(set(seen)) > 1
    )


def as_text(value: HParam) -> str:
    """Every number is stored as a float, but a width of 64 should not read as 64.0."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
