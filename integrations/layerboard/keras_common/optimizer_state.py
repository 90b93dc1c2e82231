"""Which of an optimizer's variables belong to which weight. Only their names say so."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from layerboard.keras_common.optimizers import unwrapped

# It is zero after every update.
_NOT_STATE = "gradient_accumulator"


def state_of(optimizer: Any, weights: Sequence[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Each weight with the name and the variable of something that is kept for it.

    `weights` are those that the optimizer was built for, in its order.
    """
    optimizer = unwrapped(optimizer)
    if hasattr(optimizer, "get_slot_names"):  # one of Keras 2's legacy optimizers
        for name in optimizer.get_slot_names():
            for each in weights:
                with contextlib.suppress(KeyError):  # it has had no gradient
                    yield each, name, optimizer.get_slot(each, name)
        return
    by_name = defaultdict(list)
    for weight in weights:
        path = getattr(weight, "path", None)
        by_name[path.replace("/", "_") if path else weight.name.partition(":")[0]].append(weight)
    # Weights may share a name, and their states then come in the same order.
    seen: Counter[tuple[str, str]] = Counter()
    for variable in optimizer.variables:
        for owner, name in _splits(variable):
            if seen[owner, name] < len(by_name.get(owner, ())):
                if name != _NOT_STATE:
                    yield by_name[owner][seen[owner, name]], name, variable
                seen[owner, name] += 1
                break


def _splits(variable: Any) -> Iterator[tuple[str, str]]:
    """The ways to read a name as a weight's and a state's, the longest weight's first."""
    if hasattr(variable, "path"):  # dense_kernel_momentum
        parts = variable.name.split("_")
        for at in range(len(parts) - 1, 0, -1):
            yield "_".join(parts[:at]), "_".join(parts[at:])
    else:  # Keras 2: Adam/m/dense/kernel:0
        parts = variable.name.partition(":")[0].split("/")
        for at in range(1, len(parts)):
            yield "/".join(parts[at:]), parts[at - 1]
