"""Filling one sample, from the first micro-batch of a step to its update."""

import math
from typing import Any

import numpy as np

from layerboard.backends.jax.meter import Meter
from layerboard.jax import trees
from layerboard.jax.capture import Capture, Captured
from layerboard.jax.inventory import Inventory
from layerboard.model.names import numbered
from layerboard.model.setup import Group
from layerboard.session.batches import LossCall
from layerboard.session.sample import NormPart, SampleBuilder
from layerboard.session.session import Session


class Sampler:
    def __init__(self, session: Session) -> None:
        self._session, self._meter = session, Meter()
        self._inventory = Inventory(session.selection)
        self._described: object = None
        self._sample: SampleBuilder | None = None
        # By optimizer, the rates from the latest sample on, and the step before which they end.
        self._rates: dict[str, list[float]] = {}
        self._rates_start = self.rates_end = 0

    def rates_at(self, step: int) -> dict[str, float]:
        at = step - self._rates_start
        return {name: each[at] for name, each in self._rates.items() if at >= 0}

    @property
    def is_open(self) -> bool:
        return self._sample is not None

    def before_call(self, step: int, model: Any, replay: tuple[Capture, Captured] | None) -> None:
        """Call for each micro-batch, before the step may donate the model's arrays."""
        if replay:
            self._inventory = replay[0].inventory
        weights, buffers = trees.tensors_of(model)
        if (sample := self._sample) is None:
            sample = self._sample = self._open(step, weights)
            for path, key in self._inventory.logged(buffers).items():
                sample.add("buffers", key, buffers[path])
            if replay:
                self._add_batch(sample, *replay)
        if replay:
            self._add_replay(sample, weights, *replay)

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

    def _add_batch(self, sample: SampleBuilder, capture: Capture, captured: Captured) -> None:
        sample.add_inputs(map(_sliceable, captured.inputs))
        sample.add_targets(captured.targets)
        if captured.loss:
            predictions, value, targets = map(_sliceable, (*captured.loss, *captured.targets))
            layer, function = capture.origin
            sample.add_loss(
                LossCall(
                    "the loss", predictions, targets, value=value, layer=layer, activation=function
                )
            )

    def _add_replay(
        self, sample: SampleBuilder, weights: Any, capture: Capture, captured: Captured
    ) -> None:
        parts: list[Any] = []
        for (kind, key), tensor in zip(capture.keys, captured.tensors, strict=True):
            if kind == "attention":
                parts.append(tensor)
                if key[1] == "queries":  # the last of a call's three
                    sample.add_attention(
                        key[0], parts[-3], parts[-2], np.asarray(tensor).sum(), replayed=True
                    )
                continue
            has_units = kind == "activations" and tensor.ndim > 1
            sample.add(kind, key, tensor, tensor.ndim - 1 if has_units else None, replayed=True)
        # A later micro-batch's gradients include those before it.
        sample.forget("gradients")
        logged, readings = capture.inventory.logged(weights), []
        for path, gradient in captured.gradients.items():
            reading = None if gradient is None else self._meter.measure(gradient)
            readings += [reading] if reading else []
            if path in logged:
                sample.add("gradients", logged[path], reading, replayed=True)
        facts = sample.facts
        facts.clipping, sample.groups = "before", []
        sample.add_to_norm(NormPart(readings, before_clipping=True))
        rates = [np.asarray(each).tolist() for each in captured.rates]
        for (label, paths), (rate, *_) in zip(capture.updates, rates, strict=True):
            name, *decay = label.detail
            group = Group(name, None if math.isnan(rate) else rate, *decay)
            sample.add_group(group, [logged[each] for each in paths if each in logged])
        names = numbered(group.optimizer for group, _ in sample.groups)
        self._rates = {name: each for name, each in zip(names, rates, strict=True) if each[0] >= 0}
        self._rates_start = sample.step
        self.rates_end = sample.step + min(map(len, self._rates.values()), default=0)
        if sample.groups:
            facts.learning_rate = sample.groups[0][0].learning_rate
            facts.has_other_optimizers = len(sample.groups) > 1


def _sliceable(array: Any) -> Any:
    """On a device, each new way to slice an array takes a compilation."""
    is_on_host = all(each.platform == "cpu" for each in array.devices())
    return np.asarray(array) if is_on_host and array.is_fully_addressable else array
