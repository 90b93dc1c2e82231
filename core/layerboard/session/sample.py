"""`SampleBuilder`: gathers the tensors of one sampled step."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from layerboard.model.kinds import ENTROPY, KINDS, LOGITS, SHARES
from layerboard.model.layers import OutputId, ParameterId, StateId
from layerboard.model.names import valid
from layerboard.model.setup import DATA, Group
from layerboard.model.tables import Facts, total_norm
from layerboard.notices import Notices
from layerboard.session.batches import LossCall, Rows, describe_input, describe_loss
from layerboard.stats import host
from layerboard.stats.reading import Reading, divided, merge, stack, without_infinities
from layerboard.tensors import as_array, as_number

TensorId = ParameterId | OutputId | StateId

# The squares of a norm beyond these leave float32's range.
_FLOAT32_NORMS = (1e-18, 1e18)
# Of a step's inputs, of its targets, and of its loss functions.
_MOST_DATA = 4
_DATA_REMEDY = 'Leave "data" out of kinds= to stop trying.'


class Meter(Protocol):
    """Measures one array library's tensors. A reading may be empty until `collect`."""

    def measure(self, tensor: Any, unit_axis: int | None = None) -> Reading: ...

    def keep(self, weight: Any) -> Any:
        """A bounded copy of a weight, for `change`."""

    def change(self, weight: Any, kept: Any) -> Reading: ...

    def collect(self) -> None: ...


class NormPart(NamedTuple):
    """Readings that make up a part of the whole gradient's norm, such as one optimizer's."""

    readings: Sequence[Reading]
    before_clipping: bool
    # A loss scale that they still carry.
    scale: float = 1.0
    summed_in_float32: bool = False


class SampleBuilder:
    """Takes tensors or their readings, in any order, until `commit`.

    It passes over the kinds that the user did not ask for, and a tensor that cannot be measured
    costs only its own row.
    """

    def __init__(
        self,
        step: int,
        kinds: Sequence[str],
        meter: Meter,
        notices: Notices,
        on_commit: "Callable[[SampleBuilder], None]",
    ) -> None:
        self.step = step
        self.facts = Facts()
        # Whether the optimizer makes no update if a gradient is not finite.
        self.skips_overflow = False
        # Whether it is stored even if all is finite, unlike one taken only in search of a NaN.
        self.is_scheduled = True
        self.readings: dict[str, dict[TensorId, Reading]] = {kind: {} for kind in kinds}
        # Trainable parameters that got no gradient, and those that no optimizer holds.
        self.disconnected: list[ParameterId] = []
        self.unoptimized: list[ParameterId] = []
        self.losses: list[Rows] = []
        self.groups: list[tuple[Group, Sequence[ParameterId]]] = []
        self._meter, self._notices, self._on_commit = meter, notices, on_commit
        self._parts: dict[tuple[str, TensorId], list[Reading]] = {}
        self._kept: dict[ParameterId, Any] = {}
        self._norm_parts: list[NormPart] = []
        self._divided: list[tuple[Reading, float]] = []
        # By layer, for each call: its number of queries, and each of its experts' tokens.
        self._queries: dict[str, list[Any]] = {}
        self._tokens: dict[str, list[Any]] = {}

    def wants(self, kind: str) -> bool:
        return kind in self.readings

    def has(self, kind: str, key: TensorId) -> bool:
        return key in self.readings.get(kind, ())

    def add(
        self,
        kind: str,
        key: TensorId,
        tensor: Any,
        unit_axis: int | None = None,
        replayed: bool = False,
    ) -> None:
        """Measure a tensor as it is now. None stands for a gradient that a parameter did not get.

        Tensors of one output or tap, as from micro-batches, are merged. Of a parameter, the last
        stands. The key of an output's gradient is the output's, that of a tap is the layer and the
        tap's name, and that of an optimizer's state is a `StateId`.
        """
        if tensor is None:
            self.disconnected.append((key[0], str(key[1])))
        elif (readings := self.readings.get(kind)) is not None:
            try:
                is_read = type(tensor) is Reading
                reading = tensor if is_read else self._meter.measure(tensor, unit_axis)
            except Exception as error:
                self._fail(key, error, kind)
                return
            reading.replayed |= replayed
            if key in readings and KINDS[kind].is_per_pass:
                self._parts.setdefault((kind, key), [readings[key]]).append(reading)
            else:
                readings[key] = reading

    def add_attention(
        self, layer: str, logits: Any, entropy: Any, queries: Any, replayed: bool = False
    ) -> None:
        """One call of an attention, as tensors or readings in which what is masked is infinite.

        They may be of a sample of its `queries`, which counts those of all examples and heads.
        """
        self._queries.setdefault(layer, []).append(queries)
        self.add("attention", (layer, LOGITS), logits, replayed=replayed)
        self.add("attention", (layer, ENTROPY), entropy, replayed=replayed)

    def add_experts(self, layer: str, tokens: Any, replayed: bool = False) -> None:
        """One call of a mixture: a list or tensor with the number of tokens for each expert."""
        if self.wants("experts"):
            self._tokens.setdefault(layer, []).append((tokens, replayed))

    def divide(self, kind: str, key: TensorId, divisor: float) -> None:
        """What has been given under this key is too large by this factor, such as a loss scale."""
        if divisor != 1 and self.has(kind, key):
            parts = self._parts.get((kind, key), [self.readings[kind][key]])
            self._divided += [(each, divisor) for each in parts]

    def before_update(
        self, weights: Iterable[tuple[ParameterId, Any, bool]], replayed: bool = False
    ) -> None:
        """Takes each weight with whether it is trainable. One that was given before is left out."""
        measured, keeps = self.readings.get("weights"), self.wants("updates")
        for key, weight, is_trainable in weights if keeps or measured is not None else ():
            try:
                if measured is not None and key not in measured:
                    measured[key] = reading = self._meter.measure(weight)
                    reading.replayed = replayed
                if keeps and is_trainable and key not in self._kept:
                    self._kept[key] = self._meter.keep(weight)
            except Exception as error:
                self._fail(key, error)

    def after_update(
        self, weights: Iterable[tuple[ParameterId, Any]], replayed: bool = False
    ) -> None:
        """Measure how far these weights have moved since `before_update`."""
        for key, weight in weights if self._kept else ():
            if key in self._kept:
                try:
                    reading = self._meter.change(weight, self._kept[key])
                except Exception as error:
                    self._fail(key, error)
                else:
                    self.readings["updates"][key], reading.replayed = reading, replayed

    def leave_out_quantized(self, weights: Sequence[ParameterId]) -> None:
        """Say that these are not given, as what they store is not their values."""
        if weights and self.wants("weights"):
            more = f" and {len(weights) - 1:,} more" * (len(weights) > 1)
            self._notices.warn(
                f"quantized weights are left out, also of layerboard/weight_norm: "
                f"{'/'.join(weights[0])}{more}. Their layers' activations are logged, and so are "
                "the other parameters, such as adapters.",
                key="quantized",
            )

    def forget(self, *kinds: str) -> None:
        """Drop what has been given of these kinds so far."""
        for kind in kinds:
            self.readings.get(kind, {}).clear()
        self._parts = {key: parts for key, parts in self._parts.items() if key[0] not in kinds}
        if "gradients" in kinds:
            self._norm_parts, self.disconnected = [], []
        if "updates" in kinds:
            self._kept = {}

    def add_inputs(self, tensors: Iterable[Any], integers_are_values: bool = False) -> None:
        """The tensors of the model's input. Of micro-batches, give the first."""
        for key, tensor in self._add_data("inputs", tensors):
            with self._notices.guard("describe the model's input", _DATA_REMEDY):
                if described := describe_input("/".join(key), tensor, integers_are_values):
                    self.facts.inputs.append(described)

    def add_targets(self, tensors: Iterable[Any]) -> None:
        self._add_data("targets", tensors)

    def add_loss(self, call: LossCall) -> None:
        """One call of a loss function. Of micro-batches, give those of the first."""
        if self.wants("data") and len(self.losses) < _MOST_DATA:
            with self._notices.guard("describe the loss", _DATA_REMEDY):
                if described := describe_loss(call):
                    self.losses.append(described)

    def add_group(self, group: Group, parameters: Sequence[ParameterId]) -> None:
        """One of an optimizer's parameter groups, or the whole optimizer if it has none."""
        self.groups.append((group, parameters))

    def add_to_norm(self, part: NormPart) -> None:
        """Without any, the gradient's norm is that of the logged gradients."""
        self._norm_parts.append(part)

    def collect(self) -> None:
        """Fetch the readings from their devices, and free the copies of the weights."""
        self._kept = {}
        self._meter.collect()

    def commit(self, skipped: bool = False) -> None:
        """Judge and store the sample. It was `skipped` if a loss scaler withheld the update."""
        with self._notices.guard("record a sampled step"):
            self.collect()
            for reading, divisor in self._divided:
                reading.row = reading.row and divided(reading.row, divisor)
            for (kind, key), parts in self._parts.items():
                self.readings[kind][key] = merge(parts)
            self._settle_attention()
            self._settle_experts()
            for readings in self.readings.values():
                for key in [key for key, each in readings.items() if not each.row]:
                    del readings[key]  # all masked, or a shard that some rank could not measure
            self._settle_norm()
            overflowed = self.skips_overflow and not math.isfinite(self.facts.gradient_norm or 0)
            self.facts.skipped |= skipped or overflowed
            self._on_commit(self)

    def _add_data(self, name: str, tensors: Iterable[Any]) -> list[tuple[ParameterId, Any]]:
        wanted = islice(tensors, _MOST_DATA if self.wants("data") else 0)
        named = [((DATA, f"{name}_{at}" if at else name), each) for at, each in enumerate(wanted)]
        for key, tensor in named:
            self.add("data", key, tensor)
        return named

    def _settle_attention(self) -> None:
        readings = self.readings.get("attention", {})
        for layer, queries in self._queries.items():
            keys = [(layer, LOGITS), (layer, ENTROPY)]
            if all(key in readings for key in keys):
                total = sum(as_number(each, "queries") for each in queries)
                ratio = total / readings[layer, ENTROPY]["count"]
                for key in keys:
                    replayed = readings[key].replayed
                    readings[key] = reading = without_infinities(readings[key])
                    reading.replayed = replayed
                    if reading.row and ratio > 1:
                        reading.sampled_from = round(reading["count"] * ratio)

    def _settle_experts(self) -> None:
        for layer, calls in self._tokens.items():
            with self._notices.guard("count the tokens of a mixture's experts"):
                tokens: Any = sum(as_array(each, "tokens").astype(int) for each, _ in calls)
                if tokens.any():
                    self.facts.expert_tokens[valid(layer)] = tokens.tolist()
                    shares = host.measure(tokens / tokens.sum())
                    self.add("experts", (layer, SHARES), shares, replayed=calls[0][1])

    def _settle_norm(self) -> None:
        parts = [part for part in self._norm_parts if any(each.row for each in part.readings)]
        logged = list(self.readings.get("gradients", {}).values())
        rows = [NormPart(logged, self.facts.clipping == "before")] if logged else []
        norm = _norm_of(parts or rows)
        is_narrow = any(part.summed_in_float32 for part in parts)
        if is_narrow and rows and not _fits_float32(norm) and not _fits_float32(_norm_of(rows)):
            parts, norm = [], _norm_of(rows)
        if parts or rows:
            self.facts.gradient_norm = norm
            self.facts.norm_before_clipping = all(each.before_clipping for each in parts or rows)

    def _fail(self, key: TensorId, error: Exception, kind: str = "") -> None:
        layer, name = key[0], key[1]
        what, which = ("a parameter", repr(name))
        if kind in ("attention", "taps", "optimizer_state"):
            what, which = f"a tensor of the kind {kind!r}", repr("/".join(map(str, key[1:])))
        if isinstance(name, int):
            what, which = ("an activation", "the output")
        remedy = f"It was {which} of {layer!r}, which exclude= can leave out."
        if layer == DATA:
            what, remedy = f"the {name}", _DATA_REMEDY
        self._notices.fail(f"measure {what}", error, remedy)


def _norm_of(parts: Sequence[NormPart]) -> float:
    norms = [total_norm(stack(part.readings)) / part.scale for part in parts]
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def _fits_float32(norm: float) -> bool:
    return _FLOAT32_NORMS[0] < norm < _FLOAT32_NORMS[1]
