"""A model's structure, in words that are the same for every framework."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

ROOT = "(root)"

Shape = tuple[int | None, ...]
# A layer's name, and the name that the layer gives the parameter.
ParameterId = tuple[str, str]
# A layer's name, and the number of the output or call within one forward pass.
OutputId = tuple[str, int]
# A `ParameterId`, and the name of something that an optimizer keeps for that parameter.
StateId = tuple[str, str, str]


@dataclass(frozen=True)
class Parameter:
    """One weight tensor, under the name that its layer gives it."""

    name: str
    shape: Shape
    dtype: str
    trainable: bool = True
    tag: str = ""


@dataclass(frozen=True)
class Layer:
    """One layer. `name` is its dotted path, and `type` the framework's class name."""

    name: str
    type: str
    kind: str = "other"
    # The function that ends the layer, and one that the model's code applies to its output.
    activation: str | None = None
    followed_by: str | None = None
    output_shape: Shape | None = None
    parameters: tuple[Parameter, ...] = ()
    # The layers whose outputs it reads.
    inputs: tuple[str, ...] = ()

    @property
    def parameter_count(self) -> int:
        return sum(prod(size or 0 for size in each.shape) for each in self.parameters)


class Call(NamedTuple):
    """One call of a layer in a forward pass.

    Each input is the position of an earlier call, or the name of one of the model's inputs.
    """

    layer: str
    inputs: tuple[int | str, ...] = ()


ACTIVATIONS = frozenset(
    {"relu", "relu6", "leaky_relu", "prelu", "rrelu", "elu", "selu", "celu", "gelu", "silu"}
    | {"mish", "softplus", "hard_silu", "glu", "softmax", "log_softmax", "log_sigmoid"}
    | {"tanh", "hard_tanh", "softsign", "sigmoid", "hard_sigmoid"}
)
_SPELLINGS = {name.replace("_", ""): name for name in ACTIVATIONS} | {
    "swish": "silu",
    "hardswish": "hard_silu",
    "newgelu": "gelu",
    "fastgelu": "gelu",
    "quickgelu": "gelu",
    "gelutanh": "gelu",
}
_CLASS_NAMES_BY_KIND = {
    "attention": r"attention$|attn$",
    "recurrent": r"lstm|gru(cell)?$|rnn|^bidirectional$",
    "embedding": r"embedding(bag)?$",
    "normalization": r"norm(alization)?(\dd)?$",
    "convolution": r"conv(transpose)?\dd(transpose)?$",
    "dense": r"(dense|linear)$",
    "dropout": r"dropout|droppath|stochasticdepth",
    "pooling": r"pool(ing)?\dd$",
    "reshape": r"^(flatten|unflatten|reshape|permute|identity)$",
}


def activation_named(name: str) -> str | None:
    """Our name for an activation function, given the name of its class, function or op."""
    return _SPELLINGS.get(name.lower().replace("_", "").removesuffix("activation"))


def kind_named(class_names: Iterable[str], has_sublayers: bool = False) -> str:
    """The kind of a layer, given the names of its class and base classes."""
    for name in class_names:
        if not has_sublayers and (name == "Activation" or activation_named(name)):
            return "activation"
        for kind, pattern in _CLASS_NAMES_BY_KIND.items():
            whole = not has_sublayers or kind in ("attention", "recurrent")
            if whole and re.search(pattern, name.lower()):
                return kind
    return "block" if has_sublayers else "other"


def kind_of(layer_class: type, has_sublayers: bool = False) -> str:
    return _cached_kind(tuple(base.__name__ for base in layer_class.__mro__), has_sublayers)


# By name: a class that is defined inside a function may refer to that function's model.
_cached_kind = lru_cache(maxsize=1024)(kind_named)
