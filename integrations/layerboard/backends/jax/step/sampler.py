"""Filling one sample, from the first micro-batch of a step to its update."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from layerboard.backends.jax.meter import Meter
from layerboard.backends.jax.step import trees
from layerboard.backends.jax.step.capture import Captured, Shown
from layerboard.backends.jax.step.inventory import Inventory
from layerboard.backends.jax.step.norms import ReturnedNorm
from layerboard.backends.jax.step.trace import Tensor
from layerboard.model.arrays import Array
from layerboard.model.layers import ParameterId
from layerboard.model.tables import total_norm
from layerboard.session.batches import LossCall
from layerboard.session.sample import NormPart, SampleBuilder
from layerboard.session.session import Session
from layerboard.stats.reading import Reading, stack
from layerboard.tensors import Pending, Scalar

_Logged = dict[trees.Path, ParameterId]


class Sampler:
    def __init__(self, session: Session) -> None:
        self._session, self._meter = session, Meter()
        self._inventory = Inventory(session.selection)
        self._described: object = None
        self._sample: SampleBuilder | None = None
        # Of the open sample: what its replay has shown, and all of its gradients.
        self._shown: Shown | None = None
        self._gradients: list[Reading] = []
        self._norm = ReturnedNorm()
        # The rates from the latest sample on, as far as they are known ahead.
        self._rates: dict[str, Array] = {}
        self._rates_start = self.rates_end = 0

    def rates_at(self, step: int) -> dict[str, float]:
        at = step - self._rates_start
        return {name: each.item(min(at, len(each) - 1)) for name, each in self._rates.items()}

    def norm_in(self, result: Any) -> Scalar | None:
        """The gradient's norm, if the step returns it. This does not wait."""
        if self._norm.keys is None:
            return None
        try:
            norm = trees.part_at(result, self._norm.keys)
        except LookupError:  # a static argument may ask for it in some steps only
            return None
        if not isinstance(norm, jax.Array):
            return norm if type(norm) is float else None
        if norm.is_ready():
            return trees.number_of(norm)
        return Pending(partial(trees.is_ready, norm), partial(trees.number_of, norm))

    @property
    def is_open(self) -> bool:
        return self._sample is not None

    def before_call(self, step: int, model: Any, captured: Captured | None) -> None:
        """Call for each micro-batch, before the step may donate the model's arrays."""
        self._shown, self._gradients = captured.shown if captured else None, []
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

    def end(self, model: Any, scalars: dict[trees.Keys, Any], skips_overflow: bool) -> None:
        """`scalars` are those that the step has returned, unless they are only a micro-batch's."""
        if sample := self.drop():
            weights = trees.tensors_of(model).weights
            logged = self._inventory.logged(weights)
            sample.after_update((key, weights[path]) for path, key in logged.items())
            self._add_norm(sample, scalars)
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
        for path, gradient in captured.gradients.items():
            reading = None if gradient is None else self._meter.measure(gradient)
            self._gradients += [reading] if reading else []
            if path in logged:
                sample.add("gradients", logged[path], reading, replayed=True)
        sample.facts.clipping = "after" if captured.shown.is_clipped else "before"

    def _add_norm(self, sample: SampleBuilder, scalars: dict[trees.Keys, Any]) -> None:
        """That of the gradients, or the step's own if they are not known or have been clipped."""
        readings, is_clipped = self._gradients, sample.facts.clipping == "after"
        if self._shown:
            scalars = {keys: scalars[keys] for keys in self._shown.norm_keys if keys in scalars}
        if scalars and readings:
            sample.collect()
            numbers = {keys: trees.number_of(each) for keys, each in scalars.items()}
            self._norm.find_by_value(numbers, total_norm(stack(readings)), is_clipped)
        else:
            self._norm.find_by_name(scalars)
        if (is_clipped or not readings) and self._norm.is_true and self._norm.keys in scalars:
            reading = self._meter.measure(scalars[self._norm.keys])
            sample.add_to_norm(NormPart([reading], before_clipping=self._shown is not None))
        else:
            sample.add_to_norm(NormPart(readings, before_clipping=not is_clipped))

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
