"""Telling which of the numbers that a step returns is the gradient's norm before clipping."""

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from layerboard.backends.jax.marks import Evaluation, Node
from layerboard.backends.jax.step.trees import Keys, path_of
from layerboard.model.losses import is_gradient_norm

# As MaxText and big_vision have it, beside the names that the core knows.
_NAME = re.compile(r"(learning/)?(?P<raw>raw_|unclipped_|pre_?clip_)?(?P<rest>.*)", re.DOTALL)
_OTHER_NAMES = ("l2_grad", "l2_grads")
# A replay may round differently from the real step.
_TOLERANCE = 0.02


class Lineage(NamedTuple):
    """Of what a trace computes from the gradients."""

    # What follows a root, and so may be a norm.
    roots: set[Node]
    # What is capped, or scaled by such a root, and all that follows.
    clipped: set[Node]


def lineage_of(graph: Evaluation) -> Lineage:
    # A step with no backward pass is given its gradients.
    plain = {each for each in graph.nodes if each.is_backward} or set(graph.inputs)
    found = roots, clipped = Lineage(set(), set())
    for node in (each for each in graph.nodes if not each.is_backward):
        of_plain, of_root, of_clipped = (not x.isdisjoint(node.parents) for x in (plain, *found))
        is_capped = (of_plain or of_root) and node.operation in ("min", "clamp")
        if of_clipped or is_capped or (of_plain and of_root):
            clipped.add(node)
        elif of_root or (of_plain and node.operation in ("sqrt", "pow")):
            roots.add(node)
        elif of_plain:
            plain.add(node)
    return found


def keys_of_named_norm(candidates: Collection[Keys]) -> Keys | None:
    """The one that is named for the whole gradient's norm. Beside a raw one, another is clipped."""
    named: list[Keys] = []
    raw: list[Keys] = []
    for keys in candidates:
        match = _NAME.fullmatch("".join(path_of(keys)[-1:]))
        if match and (is_gradient_norm(match["rest"]) or match["rest"] in _OTHER_NAMES):
            (raw if match["raw"] else named).append(keys)
    return (raw or named)[0] if len(raw or named) == 1 else None


class ReturnedNorm:
    """Each sample tells anew where the result has it."""

    def __init__(self) -> None:
        self.keys: Keys | None = None
        # Of each candidate, the most by which it has differed from a sample's norm.
        self._errors: dict[Keys, float] = {}

    @property
    def is_true(self) -> bool:
        """Whether it has been found, and no sample has shown it to be another number."""
        return self.keys is not None and self._errors.get(self.keys, 0) < _TOLERANCE

    def find_by_name(self, candidates: Collection[Keys]) -> None:
        if not self._errors:  # or earlier samples have known better
            self.keys = keys_of_named_norm(candidates)

    def find_by_value(self, candidates: Mapping[Keys, float], norm: float, clipped: bool) -> None:
        """`norm` is that of the sample's gradients, which the step itself may have `clipped`."""
        if not 0 < norm < math.inf:
            return
        # Before clipping it was no less, and the whole gradient's exceeds that of any part.
        norm = max(norm, *candidates.values(), 0) if clipped else norm
        for keys, value in candidates.items():
            error = abs(value / norm - 1) if math.isfinite(value) else math.inf
            self._errors[keys] = max(self._errors.get(keys, 0), error)
        best = min(candidates, key=self._errors.__getitem__, default=None)
        # One that has been followed stays, so that the session too sees it differ, and stops.
        if best is not None and self._errors[best] < _TOLERANCE:
            self.keys = best
