"""The names and forms of what a forward or backward pass yields."""

from typing import Any, NamedTuple


class Output(NamedTuple):
    """Which tensor it is. `order` is first, as compilers sort the keys of a result."""

    order: int
    layer: str
    # The number of an activation, or the name of a tap.
    name: int | str = 0
    kind: str = "activations"
    unit_axis: int | None = None


class Padded(NamedTuple):
    """An output with Keras's mask, which is False at the padding."""

    tensor: Any
    mask: Any
