"""Telling which of the numbers that a step returns is the gradient's norm before clipping."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layerboard.backends.jax.step import trees
from layerboard.backends.jax.step.evaluation import Evaluation, Node
from layerboard.backends.jax.step.trees import Keys, path_of
from layerboard.model.losses import is_gradient_norm
from layerboard.model.tables import total_norm
from layerboard.session.sample import NormPart, SampleBuilder
from layerboard.stats import host
from layerboard.stats.reading import Reading, stack
from layerboard.tensors import Pending, Scalar

# As MaxText and big_vision have it, beside the names that the core knows.
_NAME = re.compile(r"(learning/)?(?P<raw>raw_|unclipped_|pre_?clip_)?(?P<rest>.*)", re.DOTALL)
_OTHER_NAMES = ("l2_grad", "l2_grads")
_ROOTS = ("sqrt", "pow")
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
        elif of_root or (of_plain and node.operation in _ROOTS):
            roots.add(node)
        elif of_plain:
            plain.add(node)
    return found


def is_whole_norm(node: Node, roots: Collection[Node], gradients: int) -> bool:
    """Whether it is a root itself, and of so many gradients."""
    while node.mark or node.operation in ("copy", "convert_element_type", "stop_gradient"):
        node = node.parents[0]
    if node.operation not in _ROOTS or any(each in roots for each in node.parents):
        return False
    sources = node.ancestors(lambda each: not each.is_backward)
    return sum(each.is_backward for each in sources) >= gradients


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
    """Each sample tells anew where the step's result has it."""

    def __init__(self) -> None:
        self._keys: Keys | None = None
        # Of each candidate, the most by which it has differed from a sample's norm.
        self._errors: dict[Keys, float] = {}
        self._skips_overflow = False

    def of(self, result: Any) -> Scalar | None:
        """This does not wait for the device."""
        try:
            norm = None if self._keys is None else trees.part_at(result, self._keys)
        except (LookupError, TypeError):  # a static argument may ask for it in some steps only
            return None
        if norm is None:
            return None
        if trees.is_ready(norm):
            return self._fetch(norm)
        return Pending(partial(trees.is_ready, norm), partial(self._fetch, norm))

    def add_to(
        self,
        sample: SampleBuilder,
        gradients: Sequence[Reading],
        scalars: Mapping[Keys, Any],
        candidates: Collection[Keys] | None,
    ) -> None:
        """Give a sample its gradients' norm, or the step's own if they are clipped or not known.

        `scalars` are what the step has returned, and `candidates` are None without a replay.
        """
        is_clipped, self._skips_overflow = sample.facts.clipping == "after", sample.skips_overflow
        scalars = {x: y for x, y in scalars.items() if candidates is None or x in candidates}
        if scalars and gradients:
            sample.collect()
            self._find_by_value(scalars, total_norm(stack(gradients)), is_clipped)
        elif not self._errors:  # or earlier samples have known better
            self._keys = keys_of_named_norm(scalars)
        part, keys = NormPart(gradients, before_clipping=not is_clipped), self._keys
        is_wanted = is_clipped or not gradients
        if is_wanted and keys and keys in scalars and self._errors.get(keys, 0) < _TOLERANCE:
            own = host.measure(np.array([trees.number_of(scalars[keys])]))
            part = NormPart([own], before_clipping=candidates is not None)
        sample.add_to_norm(part)

    def _fetch(self, norm: Any) -> float | None:
        """As in the samples, an update that is skipped has none."""
        number = trees.number_of(norm)
        return number if math.isfinite(number) or not self._skips_overflow else None

    def _find_by_value(self, scalars: Mapping[Keys, Any], norm: float, is_clipped: bool) -> None:
        if not 0 < norm < math.inf:
            return
        values = {keys: trees.number_of(each) for keys, each in scalars.items()}
        if is_clipped:  # it was no less before, and the whole gradient's exceeds any part's
            norm = max([norm, *filter(math.isfinite, values.values())])
        for keys, value in values.items():
            error = abs(value / norm - 1) if math.isfinite(value) else math.inf
            self._errors[keys] = max(self._errors.get(keys, 0), error)
        best = min(values, key=self._errors.__getitem__)
        # One that has been followed stays, so that the session too sees it differ, and stops.
        if self._errors[best] < _TOLERANCE:
            self._keys = best
