"""Tags: `<layer>/<tensor>`, then `/gradients` or `/updates`. Each is unique and stable in a run."""

from layerboard.events.messages import valid
from layerboard.events.table import Key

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
        self._tensors: dict[tuple[str, str | int], str] = {}
        self._taken: set[str] = set()

    def key(self, kind: str, layer: str, name: str | int) -> Key:
        """The key of a parameter, by its own name, or of an activation, by its number."""
        tensor = self._tensors.get((layer, name)) or self._claim(layer, name)
        suffix = f"/{kind}" if kind in ("gradients", "updates") else ""
        return Key(f"{valid(layer)}/{tensor}{suffix}", valid(layer), tensor, kind)

    def _claim(self, layer: str, name: str | int) -> str:
        if isinstance(name, int):
            own = tensor = f"activations_{name}" if name else "activations"
        else:
            own = valid(f"{name}_parameter" if name in _RESERVED else name)
            tensor = _ROLES.get(name, own)
        attempt = 0
        while not self._taken.isdisjoint(tags := _family(layer, tensor)):
            tensor = f"{own}_{attempt}" if attempt else own
            attempt += 1
        self._taken.update(tags)
        self._tensors[layer, name] = tensor
        return tensor


def _family(layer: str, tensor: str) -> list[str]:
    return [f"{valid(layer)}/{tensor}{suffix}" for suffix in ("", "/gradients", "/updates")]
