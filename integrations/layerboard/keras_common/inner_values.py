"""Values inside a layer's own code: attention, the routing of experts, and the user's taps."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from layerboard import tapping
from layerboard.backends.device import attention_calls as attention
from layerboard.backends.device.attention import Attention
from layerboard.backends.tensorflow.internals import unconverted
from layerboard.keras_common import experts, taps
from layerboard.keras_common.inventory import Entry, holds_numbers
from layerboard.keras_common.outputs import Output
from layerboard.keras_common.probe import Place, Probe
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import TensorGraph
from layerboard.model.tags import MOST_ACTIVATIONS
from layerboard.notices import Guard

_ATTENTION_REMEDY = 'Leave "attention" out of kinds= to stop trying.'
_WHAT = {"attention": "the attention", "experts": "the experts' shares", "taps": "a tap"}


@dataclass
class _Call:
    layer: Any
    # The layer that stands for it in the log. None while a backward pass repeats it.
    entry: Entry | None
    routing: experts.Routing | None = None
    # Of `Attention`, which applies it only after its softmax.
    query_mask: Any = None
    was_busy: bool = False


class InnerValues(taps.Listener):
    """Listens to the taps, after a `Capture`, and fills `found` with what `keep` makes of each."""

    def __init__(
        self,
        watched: WatchedModel,
        graph: TensorGraph,
        probe: Probe,
        keep: Callable[[Any, int | None], Any],
        is_repeated: Callable[[], bool],
    ) -> None:
        self.found: dict[Output, list[Any]] = {}
        self._watched, self._graph, self._probe, self._keep = watched, graph, probe, keep
        self._is_repeated = is_repeated
        self._attention_guard = watched.notices.guard("sample an attention", _ATTENTION_REMEDY)
        self._experts_guard = watched.notices.guard("count the tokens of a mixture's experts")
        self._wants_attention = watched.wants("attention")
        self._mixtures: dict[int, experts.Mixture] = {}
        self._calls: list[_Call] = []
        self._attentions: dict[str, list[Output]] = defaultdict(list)
        # The kinds that could not leave a traced loop or branch, each with a layer.
        self._unreached: dict[tuple[str, str], None] = {}
        # Inside a function or layer that has been noted, which may call others that we watch.
        self._is_busy = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        watched, probe, thread = self._watched, self._probe, threading.get_ident()

        @unconverted
        def on_tap(name: str, value: Any) -> None:
            if threading.get_ident() == thread:
                self._note_tap(name, value)

        def watch(name: str, places: Sequence[Place], guard: Guard, note: taps.Method) -> None:
            for owner, function in (*watched.internals.backend_function(name), *places):
                handler = partial(self._around, guard, note)
                stack.enter_context(taps.around(owner, function, handler))

        with contextlib.ExitStack() as stack:
            if watched.wants("taps"):
                stack.enter_context(tapping.listening(on_tap))
            if self._wants_attention:
                guard = self._attention_guard
                with guard:
                    watch("nn.dot_product_attention", (), guard, self._note_fused)
                    watch("nn.softmax", probe.softmaxes, guard, self._note_softmax)
            with self._experts_guard:
                if watched.wants("experts"):
                    self._mixtures = experts.find_mixtures(watched.inventory)
                if self._mixtures:
                    guard = self._experts_guard
                    watch("math.top_k", probe.top_ks, guard, self._note_top_k)
                    watch("numpy.argmax", probe.argmaxes, guard, self._note_argmax)
            yield

    def report(self) -> None:
        for kind, layer in self._unreached:
            if not self._watched.called.get(layer):  # which has a warning of its own
                self._watched.notices.warn(
                    f"{_WHAT[kind]} of {layer} cannot be logged, as it is computed inside a loop, "
                    "branch or function that is traced on its own. To silence this, `exclude` the "
                    "layer.",
                    key=f"unreached {kind}",
                )

    def enter_layer(self, layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        outer = self._calls[-1] if self._calls else None
        if outer and outer.layer is layer:
            return False
        entry = self._watched.inventory.entries.get(id(layer))
        if outer and (entry is None or entry.inside_leaf):
            entry = outer.entry
        call = _Call(layer, None if self._is_repeated() else entry, was_busy=self._is_busy)
        if call.entry and self._wants_attention:
            with self._attention_guard:
                self._enter_attention(call, args, kwargs)
        if call.entry and self._mixtures:
            with self._experts_guard:
                self._enter_mixture(call, args)
        self._calls.append(call)
        return True

    def leave_layer(self, outputs: Any) -> None:
        call = self._calls.pop()
        self._is_busy = call.was_busy
        if call.entry and call.routing and outputs is not None:
            with self._experts_guard:
                if (seen := call.routing.seen) is not None:
                    tokens = call.routing.tokens(self._probe.library(seen))
                    for each in self._reached("experts", call.entry, tokens) or ():
                        self._add("experts", call.entry, each)
                    # A stack that routes by itself does not make the block around it a mixture.
                    for outer in self._calls:
                        if outer.routing and outer.routing.mixture.stack == id(call.layer):
                            outer.routing = None

    def _around(
        self, guard: Guard, note: taps.Method, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_busy or not (self._calls and self._calls[-1].entry):
            return function(*args, **kwargs)
        self._is_busy = True
        try:
            result = function(*args, **kwargs)
            with guard:
                note(result, *args, **kwargs)
        finally:
            self._is_busy = False
        return result

    def _reached(self, kind: str, entry: Entry, *values: Any) -> list[Any] | None:
        """Detached tensors, with None for None. None if any of them cannot be had."""
        tensors = []
        for value in values:
            if isinstance(value, Real | np.ndarray | np.generic) or hasattr(value, "assign"):
                value = self._probe.detached(value)
            if value is not None:
                if not self._graph.is_tensor(value):  # Keras is working out shapes
                    return None
                if (value := self._graph.reach(value)) is not None:
                    # An outer tensor may be used inside a loop, where detaching makes it local.
                    value = self._graph.reach(self._probe.detached(value))
                if value is None:
                    self._unreached[kind, entry.name] = None
                    return None
            tensors.append(value)
        return tensors

    def _add(self, kind: str, entry: Entry, value: Any, name: str = "") -> Output:
        key = Output(len(self.found), entry.name, name, kind=kind)
        self.found[key] = [value]
        self._watched.inventory.with_inner_values.add(entry.name)
        return key

    # ---- Taps ----

    def _note_tap(self, name: str, value: Any) -> None:
        root = self._watched.inventory.entries[id(self._watched.model)]
        entry = self._calls[-1].entry if self._calls else root
        if not (entry and entry.logged) or self._is_repeated():
            return
        remedy = (
            f"It was {name!r} in {entry.name!r}. Give tap() a tensor, or a tuple or dict of them."
        )
        with self._watched.notices.guard("measure a tap", remedy):
            for each in _leaves(value):
                if not (isinstance(each, Real) or (hasattr(each, "shape") and holds_numbers(each))):
                    raise TypeError(f"a {type(each).__name__} holds no real numbers")
                for tensor in self._reached("taps", entry, each) or ():
                    self._add("taps", entry, self._keep(tensor, None), name)

    # ---- Attention ----

    def _enter_attention(self, call: _Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        layers = self._watched.library.layers
        if isinstance(call.layer, layers.Softmax) and args and self._calls and not self._is_busy:
            self._is_busy = True
            mask = args[1] if args[1:] else kwargs.get("mask")
            self._add_softmax(args[0], call.layer.axis, mask)
        elif isinstance(call.layer, layers.Attention | layers.AdditiveAttention):
            inputs, masks = args[0] if args else kwargs["inputs"], kwargs.get("mask")
            mask = masks[0] if masks else self._watched.internals.mask_of(inputs[0])
            call.query_mask = None if mask is None else mask[..., None]

    def _note_softmax(
        self, result: Any, scores: Any = None, axis: Any = None, *_: Any, **others: Any
    ) -> None:
        scores = next((others[each] for each in ("x", "logits", "input") if each in others), scores)
        self._add_softmax(scores, others.get("dim", axis), self._calls[-1].query_mask)

    def _add_softmax(self, scores: Any, axis: Any, mask: Any) -> None:
        entry = self._calls[-1].entry
        if not (entry and entry.logged and entry.kind == "attention"):
            return
        rank = scores.shape.rank if hasattr(scores.shape, "rank") else len(scores.shape)
        axes = attention.key_axes(rank, axis) if rank else 0
        if axes and (tensors := self._reached("attention", entry, scores, mask)):
            scores, *masks = (each for each in tensors if each is not None)
            library = self._probe.library(scores)
            self._add_attention(entry, partial(attention.of_softmax, library, scores, masks, axes))

    def _note_fused(
        self,
        result: Any,
        query: Any,
        key: Any,
        value: Any,
        bias: Any = None,
        mask: Any = None,
        scale: Any = None,
        is_causal: bool = False,
        *_: Any,
        **__: Any,
    ) -> None:
        entry = self._calls[-1].entry
        if not (entry and entry.logged):
            return
        if tensors := self._reached("attention", entry, query, key, bias, mask):
            query, key, bias, mask = tensors
            library = self._probe.library(query)
            if not (scale is None or isinstance(scale, int | float)):
                scale = library.widen(self._probe.detached(scale))
            self._add_attention(
                entry,
                partial(attention.of_fused, library, query, key, bias, mask, scale, is_causal),
            )

    def _add_attention(self, entry: Entry, compute: Callable[[], Attention]) -> None:
        keys = self._attentions[entry.name]
        if len(keys) == MOST_ACTIVATIONS:  # further calls only make it a smaller sample
            first, last = self.found[keys[0]][0], self.found[keys[-1]][0]
            self.found[keys[-1]] = [last._replace(queries=last.queries + first.queries)]
            return
        seen = compute()
        if tensors := self._reached("attention", entry, seen.logits, seen.entropy):
            logits, entropy = (self._keep(each, None) for each in tensors)
            keys.append(self._add("attention", entry, Attention(logits, entropy, seen.queries)))

    # ---- Experts ----

    def _enter_mixture(self, call: _Call, args: Sequence[Any]) -> None:
        if mixture := self._mixtures.get(id(call.layer)):
            call.routing = experts.Routing(mixture)
        for entry, routing in self._routings():
            if (place := routing.mixture.places.get(id(call.layer))) is not None:
                given = (
                    each for each in _leaves(args) if "float" in str(getattr(each, "dtype", ""))
                )
                for tokens in self._reached("experts", entry, next(given, None)) or ():
                    if tokens is not None and len(tokens.shape):
                        routing.note_call(self._probe.library(tokens), place, tokens)

    def _note_top_k(self, result: Any, *args: Any, **kwargs: Any) -> None:
        self._note_choice(
            experts.TOP_K, args[0] if args else next(iter(kwargs.values())), result[1]
        )

    def _note_argmax(self, result: Any, *args: Any, **kwargs: Any) -> None:
        self._note_choice(experts.ARGMAX, args[0] if args else next(iter(kwargs.values())), result)

    def _note_choice(self, function: str, scores: Any, places: Any) -> None:
        if not self._graph.is_tensor(scores):
            return
        *tokens, choices = scores.shape or (None,)
        if tuple(places.shape)[: len(tokens)] != tuple(tokens):  # along another axis
            return
        for entry, routing in self._routings():
            if routing.mixture.size == choices:
                for each in self._reached("experts", entry, places) or ():
                    routing.note_choice(function, each)
                return

    def _routings(self) -> Iterator[tuple[Entry, experts.Routing]]:
        """Those that are under way, the innermost first."""
        return ((x.entry, x.routing) for x in reversed(self._calls) if x.entry and x.routing)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    elif value is not None:
        yield value
