"""Values inside a layer's own code: attention, the routing of experts, and the user's taps."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layerboard.backends.device.attention import Attention
from layerboard.backends.torch import attention, experts, internals
from layerboard.backends.torch.inventory import Entry, Inventory
from layerboard.backends.torch.meter import Meter
from layerboard.backends.torch.modes import may_be_fused
from layerboard.backends.torch.outputs import tensors_in
from layerboard.backends.torch.shards import local_activation
from layerboard.backends.torch.taps import AroundCall
from layerboard.model.layers import ROOT
from layerboard.model.tags import MOST_ACTIVATIONS
from layerboard.session.sample import SampleBuilder
from layerboard.session.session import Session
from layerboard.stats.reading import Reading

# A layer's name, and a function that adds what was seen in it to a sample.
Addition = tuple[str, Callable[[SampleBuilder], None]]

_WATCHED = {attention.FUSED, attention.SOFTMAX, *attention.PRODUCTS, *experts.CHOICES}
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_ATTENTION_REMEDY = 'Leave "attention" out of kinds= to stop trying.'


class Survey:
    """What is wanted, and what is known of the layers from one pass to the next."""

    def __init__(self, inventory: Inventory, session: Session, meter: Meter) -> None:
        self.meter, self.notices = meter, session.notices
        self.wants_attention, self.wants_taps = session.wants("attention"), session.wants("taps")
        # By name, whether a layer's own code has attention. Its first call settles that.
        self.attends: dict[str, bool] = {}
        self.mixtures: dict[Entry, experts.Mixture] = {}
        self._inventory, self._wants_experts = inventory, session.wants("experts")
        self._surveyed: object = None

    def update(self) -> None:
        if self._wants_experts and self._surveyed is not self._inventory.entries:
            self._surveyed = self._inventory.entries
            with self.notices.guard("look for mixtures of experts"):
                self.mixtures = experts.find_mixtures(self._inventory)

    def tap(self, entry: Entry | None, name: str, value: Any, replayed: bool) -> list[Addition]:
        """With no `entry`, no layer is running."""
        layer = entry.name if entry else ROOT
        if not self.wants_taps or (entry and not entry.logged) or internals.in_transform():
            return []
        remedy = f"It was {name!r} in {layer!r}. Give tap() a tensor, or a tuple or dict of them."
        with self.notices.guard("measure a tap", remedy), _unseen():
            tensors = list(tensors_in(value)) or [torch.as_tensor(value)]
            local = (each if type(each) is Tensor else local_activation(each) for each in tensors)
            readings = [self.meter.measure(each) for each in local]

            def add(sample: SampleBuilder) -> None:
                for reading in readings:
                    sample.add("taps", (layer, name), reading, replayed=replayed)

            return [self.addition(entry, add)]
        return []

    def addition(self, entry: Entry | None, add: Callable[[SampleBuilder], None]) -> Addition:
        self._inventory.with_inner_values.add(name := entry.name if entry else ROOT)
        return name, add


class InnerValues(TorchFunctionMode):
    """Those of one forward pass.

    As a function mode it sees what a layer calls. That slows every operation, switches off torch's
    fused inference, and matters to the compiler, so it is on only in the layers that need it.
    """

    def __init__(self, survey: Survey) -> None:
        super().__init__()
        self.additions: list[Addition] = []
        self._replaying = False
        self._survey = survey
        # From the outermost layer inwards.
        self._running: list[Entry] = []
        self._routings: list[experts.Routing] = []
        self._is_on = False
        self._calls: Counter[Entry] = Counter()
        # The size and last two axes of the latest product of matrices.
        self._product: object = None
        # Inside `multi_head_attention_forward`, its number of heads.
        self._heads = 0

    def pause(self) -> bool:
        """Returns whether `resume` has to follow."""
        if not self._is_on or internals.top_function_mode() is not self:
            return False
        self._is_on = False
        self.__exit__(None, None, None)
        return True

    def resume(self) -> None:
        self._is_on = True
        self.__enter__()  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        is_paused = self.pause()
        try:
            yield
        finally:
            if is_paused:
                self.resume()

    def around(
        self, entry: Entry, module: nn.Module, args: Any, kwargs: Any, replaying: bool
    ) -> AroundCall:
        """For the layer's call alone, without the measuring of its output."""
        survey, routing = self._survey, None
        was_replaying, self._replaying = self._replaying, replaying
        if mixture := survey.mixtures.get(entry):
            self._routings.append(routing := experts.Routing(mixture))
        for each in self._routings:
            each.note_call(entry, module, args, kwargs)
        self._running.append(entry)
        if listens := not self._is_on and self._must_listen(entry, module, args):
            self.resume()
        try:
            output = yield
        finally:
            if listens:
                self.pause()
            self._running.pop()
            self._replaying = was_replaying
            if routing:
                self._routings.pop()
        if listens:
            survey.attends.setdefault(entry.name, False)
        if routing:
            self._add_tokens(entry, routing, replaying)
        return output

    def tap(self, name: str, value: Any, replaying: bool) -> None:
        entry = self._running[-1] if self._running else None
        self.additions += self._survey.tap(entry, name, value, replaying)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == attention.MULTI_HEAD and set(types) <= {Tensor}:
            self._heads, inside = args[4], (attention.FUSED, attention.SOFTMAX)
            try:
                return internals.with_calls_wrapped(func, inside, self._call)(*args, **kwargs)
            finally:
                self._heads = 0
        return self._call(func, *args, **kwargs) if name in _WATCHED else func(*args, **kwargs)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not internals.in_transform():
            with self._survey.notices.guard("look inside a layer", _ATTENTION_REMEDY):
                self._note(getattr(function, "__name__", ""), args, kwargs, result)
        return result

    def _must_listen(self, entry: Entry, module: nn.Module, args: Any) -> bool:
        survey = self._survey
        if _is_built_in(entry.module_type):
            if isinstance(module, nn.Softmax):
                entry = entry.parent or entry
            elif not isinstance(module, nn.MultiheadAttention):
                return False
        may_attend = (
            survey.wants_attention and entry.logged and survey.attends.get(entry.name, True)
        )
        return bool(may_attend or self._routings) and (
            self._replaying or not may_be_fused(module, args)
        )

    def _note(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if name in experts.CHOICES:
            for each in self._routings[-1:] if args else ():
                each.note_choice(name, args[0], result)
            return
        entry = self._running[-1]
        if issubclass(entry.module_type, nn.Softmax):
            entry = entry.parent or entry
        if name in attention.PRODUCTS:
            self._product = None if result.is_nested else (result.numel(), result.shape[-2:])
        elif not (self._survey.wants_attention and entry.logged):
            return
        elif name == attention.FUSED:
            self._add_attention(entry, attention.of_fused(self._heads_of(entry), *args, **kwargs))
        elif (scores := attention.scores_of(*args, **kwargs)) is not None:
            # A softmax over classes or experts follows no product of its own shape.
            is_product = (
                self._product == (scores.numel(), scores.shape[-2:]) and not self._is_router()
            )
            if is_product or self._heads or entry.kind == "attention":
                self._add_attention(entry, attention.of_scores(self._heads_of(entry), scores))

    def _is_router(self) -> bool:
        product: Any = self._product
        return any(product[1][-1] == each.mixture.size for each in self._routings)

    def _heads_of(self, entry: Entry) -> int:
        own = vars(entry.module() or self)
        return self._heads or next((own[e] for e in _HEADS if type(own.get(e)) is int), 0) or 1

    def _add_attention(self, entry: Entry, parts: Iterable[Attention]) -> None:
        survey, replayed = self._survey, self._replaying
        survey.attends[entry.name], self._product = True, None
        self._calls[entry] += 1
        if self._calls[entry] > MOST_ACTIVATIONS:
            return
        measure, calls_of = survey.meter.measure, self._calls
        with _unseen():
            readings: list[tuple[Reading, Reading, float]] = [
                (measure(logits), measure(entropy), queries) for logits, entropy, queries in parts
            ]

        def add(sample: SampleBuilder) -> None:
            # Calls beyond those that were measured make it a sample.
            calls = max(1, calls_of[entry] / MOST_ACTIVATIONS)
            for logits, entropy, queries in readings:
                sample.add_attention(entry.name, logits, entropy, queries * calls, replayed)

        self.additions.append(survey.addition(entry, add))

    def _add_tokens(self, entry: Entry, routing: experts.Routing, replayed: bool) -> None:
        survey = self._survey
        with survey.notices.guard("count the tokens of a mixture's experts"), _unseen():
            if not internals.in_transform() and (tokens := routing.tokens()) is not None:
                self.additions.append(
                    survey.addition(entry, lambda to: to.add_experts(entry.name, tokens, replayed))
                )


@lru_cache(maxsize=256)
def _is_built_in(module_type: type) -> bool:
    """FSDP2 and parametrizations give a user's layer a subclass that is torch's."""
    bases = (each for each in module_type.__mro__ if issubclass(each, nn.Module))
    return all(each.__module__.startswith("torch.") for each in bases)


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """Neither autograd, autocast nor selective checkpointing may take our work for the model's."""
    with torch.no_grad(), internals.without_autocast():
        if internals.dispatch_modes():
            with internals.without_dispatch_modes():
                yield
        else:
            yield
