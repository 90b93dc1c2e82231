"""What the reductions need from an array library. None of it may wait for the device."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from layerboard.model.arrays import Array

Tensor = Any
# Results made ready for the outbox, by `Ops.pack`.
Packed = Any

# Values are tallied in groups of this many, so that few threads contend for a counter. The width of
# every block is a multiple of it.
TALLY_GROUP = 1 << 10
# The most values that are widened at once to find the units.
MOST_WIDENED = 1 << 22


def is_float64(dtype: Any) -> bool:
    """Each library has dtypes of its own, but they print alike."""
    return "float64" in str(dtype)


class Ops(Protocol):
    """A block is a matrix of float32s, or of float64s if it comes from them, padded with NaN."""

    # Whether each new shape of block costs a compilation.
    compiles: bool

    @property
    def xp(self) -> Any:
        """The library's NumPy-like functions on single values, such as where, minimum and log."""

    def compile(self, stage: Callable[..., Any]) -> Callable[..., Any]:
        """A function of `reduction`, with its first argument filled in."""

    def per_shape(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """The same for a function of `copies`, which then takes a tensor and constants."""

    def device_of(self, tensor: Tensor) -> Hashable: ...

    def on(self, device: Any) -> AbstractContextManager[Any]:
        """A context in which operations run on this device."""

    def move(self, values: Any, device: Any) -> Any:
        """Upload an array. A library with shards must also move lists and tuples of tensors."""

    # The way to the host

    def pack(self, results: Sequence[Tensor]) -> Packed:
        """Stands for the results, flattened and joined."""

    def post(self, outbox: list[Tensor], start: int, packed: Packed, size: int) -> None:
        """Add a packed of `size` numbers to an outbox that holds `start` of them so far."""

    def download(self, outbox: Sequence[Tensor]) -> Array:
        """The numbers posted, and perhaps more. This is the one transfer, and the one wait."""

    # From a tensor of any shape and real dtype

    def row(self, tensor: Tensor, stride: int, width: int) -> Tensor:
        """A flat copy of every `stride`-th value, for `stack` to make a row of a block of."""

    def stack(self, rows: Sequence[Tensor], width: int) -> Tensor: ...

    def pieces(self, tensor: Tensor, width: int) -> Sequence[Callable[[], Tensor]]:
        """Functions that each make a block of one row, and together cover a larger tensor."""

    def pick(self, tensor: Tensor, positions: Array) -> Tensor:
        """A block of the values at these positions in the flattened tensor."""

    def units(self, tensor: Tensor, axis: int) -> Sequence[Tensor]:
        """The largest value of each unit, then the mean of each."""

    # Value by value. Where nothing is compiled, each of these saves passes over the block.

    def finite_or(self, block: Tensor, value: float) -> Tensor:
        """The block with `value` in place of each NaN and infinity."""

    def multiply_add(self, block: Tensor, factor: Tensor, term: Tensor | float) -> Tensor: ...

    # Along the rows of a block, keeping two dimensions

    def least(self, block: Tensor) -> Tensor: ...

    def most(self, block: Tensor) -> Tensor: ...

    def total(self, block: Tensor, dtype: Any) -> Tensor: ...

    def sort(self, block: Tensor) -> Tensor: ...

    def take(self, block: Tensor, columns: Tensor) -> Tensor:
        """Each row's values at its `columns`, which may be whole floats."""

    def tally(self, block: Tensor, length: int) -> Tensor:
        """How many values have each whole part below `length`. No value is above `length`."""

    def join(self, blocks: Sequence[Tensor]) -> Tensor: ...
