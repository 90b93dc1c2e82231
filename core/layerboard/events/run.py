"""`Run`: a run's data as NumPy arrays and plain values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from layerboard.diagnosis.finding import Finding
from layerboard.events.summaries import HParam
from layerboard.events.table import Table
from layerboard.layers import Layer
from layerboard.stats.reading import Array


@dataclass(frozen=True, eq=False)
class Scalars:
    steps: Array
    values: Array
    wall_times: Array


@dataclass(frozen=True, eq=False)
class Histograms:
    """`buckets[i]` has a row of left edge, right edge and count for each bucket at `steps[i]`."""

    steps: Array
    wall_times: Array
    # A large run has millions of histograms, so a tag's become arrays only when they are used.
    _unpack: Callable[[], list[Array]] = field(repr=False)

    @cached_property
    def buckets(self) -> list[Array]:
        return self._unpack()


@dataclass(frozen=True, eq=False)
class Statistics:
    """One tensor's statistics, each with one value per step.

    `count` is every value measured; the extremes and moments cover the finite ones. Where `sampled`
    is set, `count` is the size of the sample, and `norm` is scaled up to the whole tensor. The unit
    counts are zero for all but activations.
    """

    layer: str
    kind: str
    dtype: str
    steps: Array
    count: Array
    min: Array
    max: Array
    mean: Array
    std: Array
    norm: Array
    zeros: Array
    nan: Array
    inf: Array
    replayed: Array
    sampled: Array
    units: Array
    silent_units: Array
    distinct_units: Array


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `layerboard.read` returns. `scalars`, `histograms` and `stats` are keyed by tag."""

    path: str
    scalars: dict[str, Scalars]
    histograms: dict[str, Histograms]
    stats: dict[str, Statistics]
    # In forward order.
    layers: list[Layer]
    # The likeliest cause first.
    findings: list[Finding]
    hparams: dict[str, HParam]
    # Whether gradients were read "before" or "after" any clipping; None if the run has none.
    clipping: str | None
    # A sentence for each part of the files that could not be read.
    skipped: list[str]
    _tables: list[Table] = field(default_factory=list)

    def __repr__(self) -> str:
        parts = ("layers", "scalars", "histograms", "findings")
        counts = ", ".join(f"{len(getattr(self, part))} {part}" for part in parts)
        return f"<Run {self.path}: {counts}>"

    def _repr_html_(self) -> str | None:
        from layerboard.viewer.notebook import display_html

        return display_html(self)
