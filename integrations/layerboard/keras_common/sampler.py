"""Filling one sample, from the first micro-batch of a step to its update."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from layerboard.keras_common.batch_facts import add_batch
from layerboard.keras_common.capture import Captured
from layerboard.keras_common.declared_flow import declared_flow
from layerboard.keras_common.engine import Engine
from layerboard.keras_common.inventory import Entry, Weight
from layerboard.keras_common.optimizer_state import state_of
from layerboard.keras_common.optimizers import unwrapped
from layerboard.keras_common.outputs import Output
from layerboard.keras_common.rates import rate_of
from layerboard.keras_common.surroundings import Seen
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.layers import ROOT, ParameterId
from layerboard.model.setup import Group
from layerboard.session.sample import NormPart, SampleBuilder
from layerboard.session.session import Session
from layerboard.stats.reading import Reading

_NOT_CALLED = (
    "it has gradients, but was not called as `layer(inputs)`. Its `call`, another method, a "
    "sublayer or a weight was used directly"
)
_MOST_LISTED = 8


class Sampler:
    def __init__(self, watched: WatchedModel, engine: Engine, session: Session) -> None:
        self._watched, self._engine, self._session = watched, engine, session
        self._sample: SampleBuilder | None = None
        # Of all parameters, logged or not, since the norm is the whole model's.
        self._gradients: dict[ParameterId, Reading | None] = {}
        self._described: object = None
        self._has_batch = False
        # By the `id` of the optimizer, as they are before the update.
        self._groups: dict[int, Group] = {}

    @property
    def step(self) -> int | None:
        """The step of the sample that is open."""
        return self._sample.step if self._sample else None

    def begin(self, step: int, replayed: bool = False) -> None:
        """Call before each batch of a sampled step. `replayed` says that the weights are too."""
        if self._sample is None or self._sample.step != step:
            self.drop()
            self._sample = self._session.sample(step, self._engine.meter)
            self._sample.facts.clipping = self._watched.optimizers.clipping
            self.read_weights(replayed)
            self._read_buffers(self._sample, replayed)
        with self._watched.notices.guard("read the optimizer's learning rate and loss scale"):
            self._sample.facts.loss_scale = self._loss_scale()
            self._groups = {id(each): self._group(each) for each in self._watched.optimizers.all}
            if first := self._groups.get(id(self._watched.optimizers.first)):
                self._sample.facts.learning_rate = first.learning_rate

    def read_weights(self, replayed: bool = False) -> None:
        """Measure those that the open sample lacks."""
        if self._sample:
            value, weights = self._engine.value, self._logged_weights()
            given = ((each.id, value(each.variable), each.trainable) for each in weights)
            self._sample.before_update(given, replayed)

    def measured(self, captured: Captured, replayed: bool) -> Captured:
        """The readings of a batch's tensors, so that those can be freed."""

        def read(value: Any, unit_axis: int | None = None) -> Reading:
            measure = self._engine.measure
            reading = value if isinstance(value, Reading) else measure(value, unit_axis)
            reading.replayed = replayed
            return reading

        def read_output(key: Output, value: Any) -> Any:
            if key.kind == "attention":
                return value._replace(logits=read(value.logits), entropy=read(value.entropy))
            return (value, replayed) if key.kind == "experts" else read(value, key.unit_axis)

        activations = sorted(captured.activations.items())
        return Captured(
            {key: [read_output(key, each) for each in parts] for key, parts in activations},
            {key: None if each is None else read(each) for key, each in captured.gradients.items()},
            captured.seen,
        )

    def add_batch(self, batch: Any, seen: Seen | None) -> None:
        """Of a step's micro-batches, the first stands."""
        if self._sample and not self._has_batch:
            self._has_batch, first_size = True, self._watched.step_facts.first_size
            with self._watched.notices.guard("describe a batch"):
                add_batch(self._sample, self._engine, batch, seen, first_size)

    def add_activations(self, captured: Captured) -> None:
        if self._sample:
            for key, parts in captured.activations.items():
                for each in parts:
                    _add_output(self._sample, key, each)

    def add(self, captured: Captured) -> None:
        """Add one batch's readings. The last batch's gradients include those before it."""
        self.add_activations(captured)
        if self._sample:
            self._gradients = captured.gradients
        trains = any(each.trainable for each in self._watched.inventory.weights.values())
        if trains and self._watched.wants("gradients") and not captured.gradients:
            self._watched.notices.warn(
                "no gradients were seen in a step. They are read where the step calls a Keras "
                "optimizer, outside any traced branch or loop. Under `fit`, that must be an "
                "attribute of the model. To silence this, leave gradients out of `kinds`.",
                key="gradients",
            )

    def end(
        self, replayed: bool = False, clipped_by: Mapping[ParameterId, float] = {}
    ) -> SampleBuilder | None:
        """Call after the update, and `commit` the sample.

        `clipped_by` has the factor by which the user's own clipping has multiplied a gradient.
        """
        sample, gradients = self._sample, self._gradients
        self.drop()
        if sample is None:
            return None
        value, weights = self._engine.value, self._logged_weights()
        sample.after_update(((w.id, value(w.variable)) for w in weights if w.trainable), replayed)
        if sample.wants("optimizer_state"):
            with self._watched.notices.guard("read the optimizer's state"):
                self._read_state(sample, replayed)
        sample.collect()
        for weight in weights if gradients else ():
            if gradients.get(weight.id) or (weight.trainable and weight.id in gradients):
                sample.add("gradients", weight.id, gradients[weight.id])
            elif weight.trainable and self._is_meant_to_learn(weight):
                sample.unoptimized.append(weight.id)
        facts = sample.facts
        self._add_step_facts(sample)
        for factor in set(map(clipped_by.get, gradients)):
            readings = [x for key, x in gradients.items() if x and clipped_by.get(key) == factor]
            is_before = factor is not None or facts.clipping == "before"
            sample.add_to_norm(NormPart(readings, is_before, factor or 1.0))
        if facts.loss_scale and self._watched.optimizers.scales_dynamically:
            facts.skipped = (self._loss_scale() or 0) < facts.loss_scale
        if sample.wants("activations"):
            self._report_missing_activations(gradients)
        return sample

    def drop(self) -> None:
        self._sample, self._gradients, self._has_batch = None, {}, False

    def weights_at(self, step: int, final: bool = False) -> SampleBuilder:
        """A sample of the weights alone."""
        sample, value = self._session.sample(step, self._engine.meter, final), self._engine.value
        sample.before_update((w.id, value(w.variable), False) for w in self._logged_weights())
        self._read_buffers(sample)
        return sample

    def commit(self, sample: SampleBuilder) -> None:
        watched = self._watched
        with watched.notices.guard("describe the model's layers"):
            weights = watched.inventory.weights.values()
            sample.leave_out_quantized([w.id for w in weights if w.logged and w.is_quantized])
            trainable = [each.trainable for each in self._logged_weights()]
            known = (watched.flow is None, len(watched.inventory.with_inner_values), trainable)
            if known != self._described:
                self._described = known
                flow = watched.flow or declared_flow(watched)
                layers = watched.inventory.describe(flow)
                self._session.describe(layers, flow.calls)
        self._report_missing_shards(sample)
        sample.commit()

    def _read_buffers(self, sample: SampleBuilder, replayed: bool = False) -> None:
        for key, each in self._watched.inventory.buffers.items() if sample.wants("buffers") else ():
            sample.add("buffers", key, self._engine.value(each), replayed=replayed)

    def _read_state(self, sample: SampleBuilder, replayed: bool) -> None:
        watched = self._watched
        for optimizer in watched.optimizers.all:
            trained = watched.step_facts.updated.get(id(optimizer)) or [
                each.variable for each in watched.inventory.weights.values() if each.trainable
            ]
            if not watched.is_keras_2:
                is_built = unwrapped(optimizer).built
                trained = watched.internals.variables_of(unwrapped(optimizer)) if is_built else ()
            for variable, name, state in state_of(optimizer, trained):
                weight = watched.inventory.weights.get(id(variable))
                if weight and weight.logged and weight.trainable:
                    value = self._engine.value(state)
                    sample.add("optimizer_state", (*weight.id, name), value, replayed=replayed)

    def _add_step_facts(self, sample: SampleBuilder) -> None:
        known, weights = self._watched.step_facts, self._watched.inventory.weights
        sample.facts.layers_in_train_mode = list(known.in_train_mode)
        sample.facts.layers_in_eval_mode = list(known.in_eval_mode)
        # A model may hold an optimizer that it never calls.
        for key in [each for each in self._groups if each in known.updated] or [*self._groups][:1]:
            given = (weights.get(id(each)) for each in known.updated.get(key, ()))
            named = dict.fromkeys(each.id for each in given if each and each.logged)
            sample.add_group(self._groups[key], list(named))
        sample.facts.has_other_optimizers = len(sample.groups) > 1

    def _report_missing_activations(self, gradients: dict[ParameterId, Reading | None]) -> None:
        watched, causes = self._watched, dict(self._watched.called)
        entries = watched.inventory.entries.values()
        for entry in entries:
            leaf = _leaf_around(entry)
            # A `train_step` of the user's own need not call the model itself.
            if leaf.name not in causes and (leaf.parent or leaf.is_leaf):
                readings = filter(None, (gradients.get(each.id) for each in entry.weights))
                if any(each.row and each["norm"] for each in readings):
                    causes[leaf.name] = _NOT_CALLED
        for cause in dict.fromkeys(filter(None, causes.values())):
            if names := [x.name for x in entries if x.logged and causes.get(x.name) == cause]:
                more = len(names) - _MOST_LISTED
                listed = ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
                watched.notices.warn(
                    f"the output of {listed} cannot be logged, as {cause}. The weights and "
                    "gradients are logged. To silence this, `exclude` the layer.",
                    key=cause,
                )

    def _report_missing_shards(self, sample: SampleBuilder) -> None:
        if self._engine.ranks.is_alone or not self._engine.ranks.is_first:
            return
        for (layer, *_), reading in sample.readings.get("weights", {}).items():
            if reading.sampled_from:
                self._watched.notices.warn(
                    f"{layer} is sharded across processes. The statistics of such tensors are "
                    "those of the first process's shards, and are marked as sampled.",
                    key="missing shards",
                )

    def _logged_weights(self) -> list[Weight]:
        weights = self._watched.inventory.weights.values()
        return [each for each in weights if each.logged and not each.is_quantized]

    def _is_meant_to_learn(self, weight: Weight) -> bool:
        """Keras's guides leave a teacher, or a network for evaluation, trainable but untrained."""
        flow, (layer, _) = self._watched.flow, weight.id
        if id(weight.variable) in self._watched.step_facts.only_consulted:
            return False
        return flow is None or layer == ROOT or layer in flow.in_training

    def _group(self, optimizer: Any) -> Group:
        optimizer = unwrapped(optimizer)
        decay = getattr(optimizer, "weight_decay", None)
        decay = float(decay) if isinstance(decay, Real) else 0.0
        rate = rate_of(optimizer, self._watched, self._engine)
        return Group(type(optimizer).__name__, rate, decay, is_decoupled=True)

    def _loss_scale(self) -> float | None:
        watched, optimizer = self._watched, self._watched.optimizers.first
        if not watched.optimizers.scales(optimizer):
            return None
        with self._engine.reading(optimizer):
            scale = optimizer.loss_scale if watched.is_keras_2 else optimizer.scale_loss(1.0)
            return self._engine.number(scale)


def _add_output(sample: SampleBuilder, key: Output, value: Any) -> None:
    if key.kind == "attention":
        sample.add_attention(key.layer, *value)
    elif key.kind == "experts":
        sample.add_experts(key.layer, *value)
    else:
        sample.add(key.kind, (key.layer, key.name), value)  # type: ignore[arg-type]


def _leaf_around(entry: Entry) -> Entry:
    """The layer whose output stands for this one's: itself, unless it is inside a leaf."""
    while entry.inside_leaf and entry.parent:
        entry = entry.parent
    return entry
