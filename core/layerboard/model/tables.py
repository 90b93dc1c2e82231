"""A table: the statistics and facts of one sampled step, as they are judged and stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layerboard.model.arrays import Array
from layerboard.model.kinds import KINDS
from layerboard.model.layers import Layer
from layerboard.model.setup import BatchMixing, Group, Input, LossTerm

# `count` is every value. The extremes and moments cover the finite ones.
STATISTICS = ("count", "min", "max", "mean", "std", "norm", "zeros", "nan", "inf")
DTYPES = ("other", "float32", "float64", "float16", "bfloat16", "float8")
_COUNTS = ("count", "zeros", "nan", "inf")
STORED_ROW = np.dtype(
    [
        *((name, "<i8" if name in _COUNTS else "<f8") for name in STATISTICS),
        ("dtype", "u1"),
        ("replayed", "?"),
        ("sampled", "?"),
    ]
)


FOLLOWED_UNITS = 256
# A unit is silent if none of its values is positive. `fired` has a bit for each of the first
# `FOLLOWED_UNITS` of every `followed_stride`-th unit, so silence can be judged over many steps.
UNITS = np.dtype(
    [
        ("units", "<u4"),
        ("silent_units", "<u4"),
        ("distinct_units", "<u4"),
        ("fired", "u1", FOLLOWED_UNITS // 8),
    ]
)

SIGNAL = np.dtype([("step", "<i8"), ("value", "<f8")])


class Key(NamedTuple):
    """What a row is about. `tensor` is the part of the tag after the layer, such as `biases`."""

    tag: str
    layer: str
    tensor: str
    kind: str


class Index:
    """The keys of a table's rows, activations first. Tables with the same rows share one."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self.keys = tuple(keys)
        self.tags = tuple(key.tag for key in keys)

    @cached_property
    def rows_of(self) -> dict[str, Array]:
        """The positions of the rows of each kind."""
        kinds = np.array([key.kind for key in self.keys], dtype=object)
        return {kind: np.flatnonzero(kinds == kind) for kind in KINDS}


@dataclass
class Facts:
    """What is known about a sampled step besides its tensors."""

    # Only the weights, after the last update.
    final: bool = False
    learning_rate: float | None = None
    # The latest loss that had been logged, which may be that of the step before.
    loss: float | None = None
    # Whether the gradient rows were read "before" or "after" any clipping.
    clipping: str | None = None
    # The norm of the whole model's gradient, and whether it was read before any clipping.
    gradient_norm: float | None = None
    norm_before_clipping: bool = False
    # The gradient rows never include this scale.
    loss_scale: float | None = None
    # The loss scaler met an overflow, and made no update.
    skipped: bool = False
    # The weight tags of trainable parameters with no gradient, and of those in no optimizer.
    disconnected: list[str] = field(default_factory=list)
    unoptimized: list[str] = field(default_factory=list)
    # The step whose non-finite loss set off this sample.
    non_finite_loss_step: int | None = None
    # Where that began, if the adapter could look at once: the phase, which is "data", "forward" or
    # "gradients" (of the step before), and the layer.
    non_finite_origin: list[str] = field(default_factory=list)
    # Every step before this one was checked for NaN and infinity.
    traced: bool = False
    # No update has been made yet, though the step is not 0: the trainer counts from 1.
    initial: bool = False
    # Taken sooner than the schedule had it, because of a jump or a rule's suspicion.
    follow_up: bool = False
    # For each mixture of experts, by its layer: the number of tokens that each expert was given.
    expert_tokens: dict[str, list[int]] = field(default_factory=dict)

    # Around the layers, as far as the adapter can see.

    losses: list[LossTerm] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    # Several optimizers take turns, whether or not the others are of the watched model.
    has_other_optimizers: bool = False
    # Whether the last update's gradients were still there when this step's were added.
    stale_gradients: bool | None = None
    # What the model as a whole says, where the framework has such a flag.
    model_in_train_mode: bool | None = None
    # Layers that act otherwise in training, such as dropout, by their mode in this step's passes.
    layers_in_train_mode: list[str] = field(default_factory=list)
    layers_in_eval_mode: list[str] = field(default_factory=list)
    # Since the last sample, the pauses in training with calls of the model without gradients, by
    # its mode. One that repeats its examples, as for Monte Carlo dropout, is left out.
    evaluations_in_train_mode: int = 0
    evaluations_in_eval_mode: int = 0
    # The model's own code applies dropout even in eval mode, which then counts as train mode.
    has_stuck_dropout: bool = False
    # The shapes of parameters that the forward pass uses, but neither model nor optimizer holds.
    unregistered: list[list[int]] = field(default_factory=list)
    batch_mixing: list[BatchMixing] = field(default_factory=list)
    # With the final weights of a run in which nothing made an update: its backward passes.
    passes_without_update: int = 0


@dataclass
class Table:
    """One sampled step. `rows` has a `STORED_ROW` per key, and `units` a `UNITS` per activation."""

    step: int
    wall_time: float
    index: Index
    rows: Array
    units: Array
    facts: Facts
    # By name, such as "loss": a `SIGNAL` for each step that had one since the table before.
    signals: dict[str, Array] = field(default_factory=dict)
    # For a table read from a file, the model as it had been described by then.
    model: "Model | None" = None


@dataclass
class Model:
    """What a run says about itself."""

    framework: str = ""
    layers: tuple[Layer, ...] = ()
    ignore: tuple[str, ...] = ()


def total_norm(rows: Array) -> float:
    """The norm of several tensors together. Unlike a row's own, it shows NaN and infinity."""
    if rows["nan"].any():
        return float("nan")
    with np.errstate(over="ignore"):
        return (
            float("inf") if rows["inf"].any() else float(np.hypot.reduce(rows["norm"], initial=0))
        )


def conformed(rows: Array, layout: "np.dtype[np.void]") -> Array:
    """`rows` with the columns of `layout`. One that they lack is NaN, or zero if not a float."""
    if rows.dtype == layout:
        return rows
    result = np.zeros(len(rows), layout)
    for name in layout.names or ():
        if name in (rows.dtype.names or ()):
            result[name] = rows[name]
        elif layout[name].kind == "f":
            result[name] = np.nan
    return result
