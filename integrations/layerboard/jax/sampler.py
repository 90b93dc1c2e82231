"""Filling one sample, from the first micro-batch of a step to its update."""

from dataclasses import replace
from typing import Any

import numpy as np

from layerboard.backends.jax.meter import Meter
from layerboard.jax import trees
from layerboard.jax.capture import Captured
from layerboard.jax.inventory import Inventory
from layerboard.jax.traced import Tensor
from layerboard.model.arrays import Array
from layerboard.model.layers import ParameterId
from layerboard.session.batches import LossCall
from layerboard.session.sample import NormPart, SampleBuilder
from layerboard.session.session import Session

_Logged = dict[trees.Path, ParameterId]


class Sampler:
    def __init__(self, session: Session) -> None:
        self._session, self._meter = session, Meter()
        self._inventory = Inventory(session.selection)
        self._described: object = None
        self._sample: SampleBuilder | None = None
        # The rates from the latest sample on, as far as they are known ahead.
        self._rates: dict[str, Array] = {}
        self._rates_start = self.rates_end = 0

    def rates_at(self, step: int) -> dict[str, float]:
        at = step - self._rates_start
        return {name: each.item(min(at, len(each) - 1)) for name, each in self._rates.items()}

    @property
    def is_open(self) -> bool:
        return self._sample is not None

    def before_call(self, step: int, model: Any, captured: Captured | None) -> None:
        """Call for each micro-batch, before the step may donate the model's arrays."""
        if captured:
            self._inventory = captured.shown.inventory
        weights, buffers = trees.tensors_of(model)
        logged = self._inventory.logged(weights)
        if (sample := self._sample) is None:
            sample = self._sample = self._open(step, weights)
            for path, key in self._inventory.logged(buffers).items():
                sample.add("buffers", key, buffers[path])
            if captured:
                _add_batch(sample, captured)
                self._add_optimizers(sample, captured, logged)
                _add_modes(sample, self._inventory.modes)
        if captured:
            _add_tensors(sample, captured.tensors)
            self._add_gradients(sample, captured, logged)

    def end(self, model: Any, skips_overflow: bool) -> None:
        if sample := self.drop():
            weights = trees.tensors_of(model).weights
            logged = self._inventory.logged(weights)
            sample.after_update((key, weights[path]) for path, key in logged.items())
            sample.skips_overflow = skips_overflow
            sample.commit()

    def drop(self) -> SampleBuilder | None:
        sample, self._sample = self._sample, None
        return sample

    def write_final_weights(self, step: int, model: Any) -> None:
        self._open(step, trees.tensors_of(model).weights, final=True).commit()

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
        readings = []
        for path, gradient in captured.gradients.items():
            reading = None if gradient is None else self._meter.measure(gradient)
            readings += [reading] if reading else []
            if path in logged:
                sample.add("gradients", logged[path], reading, replayed=True)
        sample.facts.clipping = "before"
        sample.add_to_norm(NormPart(readings, before_clipping=True))

    def _add_optimizers(self, sample: SampleBuilder, captured: Captured, logged: _Logged) -> None:
        rates = {x.key: values for x in captured.rates if (values := np.asarray(x.value))[0] >= 0}
        for place, (group, paths) in enumerate(self._inventory.groups):
            own = [values.item(0) for (_, at), values in rates.items() if at == place]
            group = replace(group, learning_rate=own[0] if len(own) == 1 else None)
            sample.add_group(group, [logged[each] for each in paths if each in logged])
        self._rates = {name: values for (name, _), values in rates.items()}
        self._rates_start = sample.step
        self.rates_end = sample.step + max(map(len, rates.values()), default=0)
        sample.facts.learning_rate = next(iter(self.rates_at(sample.step).values()), None)
        sample.facts.has_other_optimizers = len(sample.groups) > 1


def _add_batch(sample: SampleBuilder, captured: Captured) -> None:
    sample.add_inputs(map(_sliceable, captured.inputs))
    sample.add_targets(captured.targets)
    if captured.predictions is not None:
        pair = map(_sliceable, (captured.predictions, captured.targets[0]))
        layer, function = captured.shown.origin
        call = LossCall("the loss", next(pair), next(pair), value=captured.loss)
        sample.add_loss(call._replace(layer=layer, activation=function))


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


def _sliceable(array: Any) -> Any:
    """On a device, each new way to slice an array takes a compilation."""
    is_on_host = all(each.platform == "cpu" for each in array.devices())
    return np.asarray(array) if is_on_host and array.is_fully_addressable else array
