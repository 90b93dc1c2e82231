"""Finding mixtures of experts, and counting the tokens that each expert is given."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from layerboard.backends.device.attention import Library
from layerboard.keras_common.inventory import Entry, Inventory

# `argmax` also serves a balancing loss, so it counts only without `top_k`.
TOP_K, ARGMAX = "top_k", "argmax"
_ROUTER = re.compile(r"rout(er|ing)|gating|(^|_)gate(_?(weights?|linear|layer|net\w*))?$")
_ONE_EXPERT = re.compile(r"expert(mlp|layer|network)?[_\d]*$")


class Mixture(NamedTuple):
    size: int
    # Whether its names say that it has experts. If not, only a router's choice among them does.
    is_named: bool
    # For a list, each expert's place in it, by the id of its layer.
    places: Mapping[int, int] = {}
    # The id of the layer that holds the parameters of all the experts, if they are stacked.
    stack: int | None = None


def find_mixtures(inventory: Inventory) -> dict[int, Mixture]:
    """By the id of the layer whose call may hold both the routing and the experts' work."""
    children: dict[Entry | None, list[Entry]] = defaultdict(list)
    for entry in inventory.entries.values():
        children[entry.parent].append(entry)
    found = {}
    for entry in inventory.entries.values():
        own = children.get(entry, [])
        if entry.logged and not entry.inside_leaf and entry.kind != "attention":
            stacks = (each for holder in (entry, *own) for each in _stacks(holder))
            possible = [each for each in (*_lists(entry, own), *stacks) if each.size > 1]
            named = [each for each in possible if each.is_named]
            if named or (possible and _has_router(entry, own)):
                found[id(entry.layer)] = (named or possible)[0]
    return found


def _lists(entry: Entry, children: Sequence[Entry]) -> Iterator[Mixture]:
    if len(children) < 2:
        return
    layers = {id(each.layer) for each in children}
    for name, held in vars(entry.layer).items():
        if isinstance(held, Mapping | list | tuple) and (name[0] != "_" or _is_named(name)):
            members = list(held.values() if isinstance(held, Mapping) else held)
            if members and layers.issuperset(map(id, members)):
                yield _listed(members, _is_named(name) or _is_expert(members[0]))
    # A functional model holds no list.
    yield _listed([each.layer for each in children if _is_expert(each.layer)], True)


def _listed(members: Sequence[Any], is_named: bool) -> Mixture:
    return Mixture(len(members), is_named, {id(each): at for at, each in enumerate(members)})


def _stacks(entry: Entry) -> Iterator[Mixture]:
    for weight in entry.weights if entry.kind not in ("convolution", "attention") else ():
        if len(shape := weight.variable.shape) == 3:
            names = weight.id[1], entry.name.rpartition(".")[2], type(entry.layer).__name__
            yield Mixture(shape[0], any(map(_is_named, names)), stack=id(entry.layer))


def _is_named(name: str) -> bool:
    return "expert" in name.lower() and "shared" not in name.lower()


def _is_expert(layer: Any) -> bool:
    """One expert, unlike `Experts` or a `MixtureOfExperts`."""
    names = getattr(layer, "name", ""), type(layer).__name__
    return "shared" not in names[0] and any(_ONE_EXPERT.search(each.lower()) for each in names)


def _has_router(entry: Entry, children: Sequence[Entry]) -> bool:
    attributes = [*vars(entry.layer), *vars(entry.layer).get("_modules", ())]
    names = [*(each.name.rpartition(".")[2] for each in children), *attributes]
    return any(_ROUTER.search(each.lower()) for each in names)


class Routing:
    """One call of a mixture. What the experts are handed counts for more than what was chosen."""

    def __init__(self, mixture: Mixture) -> None:
        self.mixture = mixture
        self._rows: dict[int, Any] = {}
        self._choices: dict[str, Any] = {}

    def note_choice(self, function: str, places: Any) -> None:
        """`places` holds an expert's number for each token, or several."""
        if self.mixture.is_named or not self._rows:
            self._choices.setdefault(function, places)

    def note_call(self, library: Library, place: int, tokens: Any) -> None:
        """A row of zeros is the padding of an expert with a fixed capacity."""
        xp, rank = library.xp, len(tokens.shape)
        # Each image is one token.
        axes = tuple(range(1, rank)) if rank > 3 else rank - 1
        rows = xp.sum(library.widen(xp.sum(library.widen(tokens != 0), axis=axes) > 0))
        self._rows[place] = rows + self._rows[place] if place in self._rows else rows

    @property
    def seen(self) -> Any:
        """One of the tensors that were noted, or None if those do not show any routing."""
        rows = self._rows.values() if self.mixture.is_named else ()
        return next(iter((*self._choices.values(), *rows)), None)

    def tokens(self, library: Library) -> Any:
        xp, widen, size = library.xp, library.widen, self.mixture.size
        chosen = rows = None
        if (places := self._choices.get(TOP_K, self._choices.get(ARGMAX))) is not None:
            is_chosen = widen(xp.reshape(places, (-1, 1))) == widen(library.arange(size))
            chosen = xp.sum(widen(is_chosen), axis=0)
        if self._rows:
            none = next(iter(self._rows.values())) * 0
            rows = xp.stack([self._rows.get(at, none) for at in range(size)])
        if rows is None or chosen is None:
            return chosen if rows is None else rows
        # If all experts get as many rows, they work on every token, and the router picks after.
        return xp.where(xp.amax(rows) == -xp.amax(-rows), chosen, rows)
