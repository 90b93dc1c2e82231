"""Filling one sample, from the first micro-batch of a step to its update."""

from dataclasses import replace
from typing import Any

import numpy as np

from layerboard.backends.jax.meter import Meter, sliceable
from layerboard.backends.jax.step import overflows, trees
from layerboard.backends.jax.step.capture import Captured
from layerboard.backends.jax.step.inventory import Inventory
from layerboard.backends.jax.step.norms import ReturnedNorm
from layerboard.backends.jax.step.rates import Rates
from layerboard.backends.jax.step.trace import Tensor
from layerboard.model.layers import ParameterId
from layerboard.session.batches import LossCall
from layerboard.session.sample import SampleBuilder
from layerboard.session.session import Session
from layerboard.stats.reading import Reading

_Logged = dict[trees.Path, ParameterId]


class Sampler:
    def __init__(self, session: Session, view: trees.View) -> None:
        self._session, self._view, self._meter = session, view, Meter()
        self._inventory = Inventory(session.selection)
        self._described: object = None
        self._sample: SampleBuilder | None = None
        # Of the open sample: all of its gradients, and the results that its replay took for norms.
        self._gradients: list[Reading] = []
        self._norm_keys: list[trees.Keys] | None = None
        self.norm = ReturnedNorm()
        self.rates = Rates()

    @property
    def is_open(self) -> bool:
        return self._sample is not None

    def before_call(
        self, step: int, model: Any, arguments: trees.Arguments, captured: Captured | None
    ) -> None:
        """Call for each micro-batch, before the step may donate the model's arrays."""
        self._gradients, self._norm_keys = [], None
        if captured:
            self._inventory, self._norm_keys = captured.shown.inventory, captured.shown.norm_keys
        weights, buffers = trees.tensors_of(self._view(model))
        logged = self._inventory.logged(weights)
        if (sample := self._sample) is None:
            sample = self._sample = self._open(step, weights)
            for path, key in self._inventory.logged(buffers).items():
                sample.add("buffers", key, buffers[path])
            if captured:
                _add_batch(sample, captured)
                self._add_optimizers(sample, captured, logged)
                _add_modes(sample, self._inventory.modes)
        overflows.before_call(sample, arguments)
        if captured:
            _add_tensors(sample, captured.tensors)
            self._add_gradients(sample, captured, logged)

    def end(self, model: Any, result: Any, state: Any, is_one_call: bool) -> None:
        """`state` has the optimizer's. The `result` is a micro-batch's, unless it `is_one_call`."""
        if sample := self.drop():
            weights = trees.tensors_of(self._view(model)).weights
            logged = self._inventory.logged(weights)
            sample.after_update((key, weights[path]) for path, key in logged.items())
            overflows.after_call(sample, result, state)
            self.rates.look_into(state)
            scalars = trees.scalars_of(result, self._view) if is_one_call else {}
            self.norm.add_to(sample, self._gradients, scalars, self._norm_keys)
            sample.commit()

    def drop(self) -> SampleBuilder | None:
        sample, self._sample = self._sample, None
        return sample

    def write_final_weights(self, step: int, model: Any) -> None:
        self._open(step, trees.tensors_of(self._view(model)).weights, final=True).commit()

    def _open(
        self, step: int, weights: dict[trees.Path, Any], final: bool = False
    ) -> SampleBuilder:
        inventory = self._inventory
        if self._described != (known := (inventory, trees.shapes_of(weights))):
            self._described = known
            self._session.describe(inventory.describe(weights), inventory.flow.calls)
        sample = self._session.sample(step, self._meter, final)
        logged = inventory.logged(weights).items()
        sample.before_update((key, weights[x], x not in inventory.frozen) for x, key in logged)
        return sample

    def _add_gradients(self, sample: SampleBuilder, captured: Captured, logged: _Logged) -> None:
        sample.forget("gradients")  # a later micro-batch's include those before it
        for path, gradient in captured.gradients.items():
            reading = None if gradient is None else self._meter.measure(gradient)
            self._gradients += [reading] if reading else []
            if path in logged:
                sample.add("gradients", logged[path], reading, replayed=True)
        sample.facts.clipping = "after" if captured.shown.is_clipped else "before"

    def _add_optimizers(self, sample: SampleBuilder, captured: Captured, logged: _Logged) -> None:
        rates = {x.key: values for x in captured.rates if (values := np.asarray(x.value))[0] >= 0}
        for place, (group, paths) in enumerate(self._inventory.groups):
            own = [values.item(0) for (_, at), values in rates.items() if at == place]
            group = replace(group, learning_rate=own[0] if len(own) == 1 else None)
            sample.add_group(group, [logged[each] for each in paths if each in logged])
        self.rates.set(sample.step, {name: values for (name, _), values in rates.items()})
        sample.facts.learning_rate = next(iter(self.rates.ahead(sample.step).values()), None)
        sample.facts.has_other_optimizers = len(sample.groups) > 1


def _add_batch(sample: SampleBuilder, captured: Captured) -> None:
    sample.add_inputs(sliceable(_own_part(each)) for each in captured.inputs)
    sample.add_targets(map(_own_part, captured.targets))
    pair = () if captured.predictions is None else (captured.predictions, captured.targets[0])
    if pair and all(each.is_fully_addressable for each in pair):
        (predictions, targets), (layer, function) = map(sliceable, pair), captured.shown.origin
        call = LossCall("the loss", predictions, targets, value=captured.loss)
        sample.add_loss(call._replace(layer=layer, activation=function))


def _own_part(array: Any) -> Any:
    """Of a batch that is spread over processes, what this one's first device has."""
    return array if array.is_fully_addressable else array.addressable_data(0)


def _add_modes(sample: SampleBuilder, modes: dict[str, bool]) -> None:
    facts = sample.facts
    facts.layers_in_train_mode = [name for name, is_training in modes.items() if is_training]
    facts.layers_in_eval_mode = [name for name, is_training in modes.items() if not is_training]
    facts.model_in_train_mode = any(modes.values()) if modes else None


def _add_tensors(sample: SampleBuilder, tensors: list[Tensor]) -> None:
    attention = {}
    for each in tensors:
        if each.kind != "attention":
            has_units = each.kind == "activations" and each.value.ndim > 1
            unit_axis = each.value.ndim - 1 if has_units else None
            sample.add(each.kind, each.key, each.value, unit_axis, replayed=True)
            continue
        layer, part = each.key
        attention[part] = each.value
        if part == "queries":  # the last of a call's three
            logits, entropy = attention["logits"], attention["entropy"]
            queries = np.asarray(each.value).sum()
            sample.add_attention(layer, logits, entropy, queries, replayed=True)
