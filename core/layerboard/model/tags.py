"""Tags: `<layer>/<tensor>`, then the kind's suffix. Each is unique and stable in a run."""

import sys

from layerboard.model.kinds import KINDS
from layerboard.model.names import valid
from layerboard.model.tables import Key

# Outputs or calls of one layer in one forward pass, beyond which the rest are not logged.
MOST_ACTIVATIONS = 8

_ROLES = dict.fromkeys(("kernel", "weight", "gamma", "embeddings"), "weights") | dict.fromkeys(
    ("bias", "beta"), "biases"
)
_RESERVED = frozenset(
    {"activations", *(f"activations_{number}" for number in range(1, MOST_ACTIVATIONS))}
)


class Tags:
    def __init__(self) -> None:
        # The key of each tensor itself, from which those of its gradients and updates follow.
        self._keys: dict[tuple[str | int, ...], Key] = {}
        self._taken: set[str] = set()

    def key(self, kind: str, layer: str, name: str | int, state: str = "") -> Key:
        """The key of an activation, by its number, or of any other tensor, by its own name.

        `state` names what an optimizer keeps for that parameter.
        """
        # A tap may have the name of any of its layer's other tensors.
        identity = (layer, name, state, kind == "taps")
        if (key := self._keys.get(identity)) is None:
            key = self._keys[identity] = self._claim(layer, *self._names(kind, layer, name, state))
        return Key(key.tag + KINDS[kind].suffix, key.layer, key.tensor, kind)

    def _names(self, kind: str, layer: str, name: str | int, state: str) -> tuple[str, str]:
        """What follows the layer in the tag, and the name to fall back on if that is taken."""
        if state:
            own = f"{self.key('weights', layer, name).tensor}/{valid(state)}"
        elif isinstance(name, int):
            own = f"activations_{name}" if name else "activations"
        elif kind == "taps":
            own = valid(f"{name}_tap" if name in _RESERVED else name)
        else:
            own = valid(f"{name}_parameter" if name in _RESERVED else name)
            return _ROLES.get(name, own), own
        return own, own

    def _claim(self, layer: str, tensor: str, own: str) -> Key:
        shown, attempt = sys.intern(valid(layer)), 0
        while self._clashes(tag := f"{shown}/{tensor}"):
            tensor = f"{own}_{attempt}" if attempt else own
            attempt += 1
        self._taken.add(tag)
        return Key(tag, shown, tensor, "")

    def _clashes(self, tag: str) -> bool:
        """Whether this tag, with or without a kind's suffix, belongs to another tensor."""
        suffixes = {kind.suffix for kind in KINDS.values()}
        return any(not self._taken.isdisjoint((tag + s, tag.removesuffix(s))) for s in suffixes)
