"""One sampled step, from the first optimizer's update to the last one's."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from layerboard.backends.torch import shards
from layerboard.backends.torch.backward import BackwardWatch, gradient_norms
from layerboard.backends.torch.frozen import FrozenWeights
from layerboard.backends.torch.groups import groups_of
from layerboard.backends.torch.inner_values import Addition
from layerboard.backends.torch.inventory import Placement, Weight
from layerboard.backends.torch.loss_scale import LossScale
from layerboard.backends.torch.meter import Meter
from layerboard.backends.torch.optimizers import Optimizers, held_by
from layerboard.backends.torch.shards import Shard, ShardMeter
from layerboard.notices import Notices
from layerboard.session.sample import NormPart
from layerboard.session.session import Session


class StepSample:
    """Begins with the weights as they are now. A `final` one has nothing else."""

    def __init__(
        self,
        session: Session,
        step: int,
        weights: list[Weight],
        meter: Meter,
        frozen: FrozenWeights,
        final: bool = False,
    ) -> None:
        # The ids of the parameters that an optimizer has stepped over, and of the trainable ones.
        self.stepped: set[int] = set()
        self.trainable: set[int] = set()
        self._weights = weights
        self._layers_with_inner_values: set[str] = set()
        # The ids of the parameters whose gradients are in the norm.
        self._counted: set[int] = set()
        # Rank 0 measures whole parameters, and all ranks measure distributed ones together.
        self._is_first = session.ranks.is_first
        self._meter = ShardMeter(meter, session.ranks, session.notices)
        self._together = meter.together
        placements = {each.placement for each in weights}
        is_distributed = Placement.DISTRIBUTED in placements
        self.sample = session.sample(step, self._meter if is_distributed else meter, final)
        self.sample.facts.clipping = None if final else "after"
        wants_parameters = any(map(self.sample.wants, ("weights", "gradients", "updates")))
        if Placement.UNKNOWN_PIECE in placements and wants_parameters and self._is_first:
            session.notices.warn(
                "parameters sharded by FSDP1 or DeepSpeed are left out, since this rank's piece "
                "would give wrong numbers. FSDP2 (fully_shard) is supported."
            )
        if Placement.QUANTIZED in placements and self._is_first:
            names = [each.name for each in weights if each.placement is Placement.QUANTIZED]
            self.sample.leave_out_quantized(names)
        with meter.together():
            if self.sample.wants("weights"):
                self._read_frozen(frozen, session.notices)
            self._read_weights(weights)

    def has_unstepped(self) -> bool:
        return len(self.stepped) < len(self._weights)

    def add_inner(self, additions: list[Addition]) -> None:
        """Of layers that an earlier optimizer's passes have not shown."""
        for layer, add in additions:
            if layer not in self._layers_with_inner_values:
                add(self.sample)
        self._layers_with_inner_values.update(layer for layer, _ in additions)

    def before_update(
        self,
        optimizer: Optimizer | None,
        optimizers: Optimizers,
        backward: BackwardWatch,
        scale: LossScale,
    ) -> None:
        """Read the gradients that `optimizer` is about to apply; all of them, if there is none."""
        sample = self.sample
        if optimizer is None:  # after each backward pass, of which the last stands
            self.forget_gradients()
        fresh = [
            each
            for each in self._held(optimizer)
            if each.tensor.requires_grad and id(each.tensor) not in self.stepped
        ]
        # A GAN may freeze each network while the other trains.
        self._read_weights([each for each in fresh if id(each.tensor) not in self.trainable])
        for name, tensor, placement in fresh:
            if tensor.grad is None and placement is not Placement.EXCLUDED:
                sample.add("gradients", name, None)
        loss_scale = None if optimizer is None else scale.of(optimizer)
        if optimizer is not None and not self.stepped:
            rate = optimizer.param_groups[0].get("lr")
            sample.facts.learning_rate = None if rate is None else float(rate)
            sample.facts.loss_scale = loss_scale
            fresh += self._unoptimized(optimizers)
        for group, names in () if optimizer is None else groups_of(optimizer, self._weights):
            sample.add_group(group, names)
        if sample.wants("gradients"):
            # A fused optimizer unscales the gradients itself.
            remaining_scale = getattr(optimizer, "grad_scale", None)
            divisor = 1.0 if remaining_scale is None else float(remaining_scale)
            with self._together():
                self._read_gradients(fresh, divisor)
            # One that was taken to have no optimizer has been counted already.
            fresh = [each for each in fresh if id(each.tensor) not in self._counted]
            early = backward.norms_of(fresh)
            if early and loss_scale is None and scale.is_hidden(early, fresh):
                early = None
            is_scaled = early is not None or remaining_scale is not None
            self._read_norms(fresh, early, loss_scale if loss_scale and is_scaled else 1.0)
        self.exchange()

    def forget_gradients(self) -> None:
        self.sample.forget("gradients")
        self._counted.clear()

    def after_update(self, optimizer: Optimizer | None) -> None:
        held = self._held(optimizer)
        self.stepped.update(id(each.tensor) for each in held)
        if optimizer is not None and self.sample.wants("optimizer_state"):
            self._read_state(optimizer, held)
        self._read_updates(held)

    def skip(self, loss_scale: float) -> None:
        """The loss scaler withheld the update, which is therefore zero."""
        self.sample.facts.loss_scale = loss_scale
        self._read_updates(self._weights)

    def finish(self, optimizers: Optimizers) -> None:
        """Add what no optimizer has turned out to hold."""
        if self.stepped and self.has_unstepped():
            left = self._measured_here(self._unoptimized(optimizers))
            self.sample.unoptimized = [w.name for w in left if id(w.tensor) in self._counted]
            self._read_updates(left)
        self.exchange()

    def unscale_activation_gradients(self, scale: LossScale) -> None:
        sample, kind = self.sample, "activation_gradients"
        if scale.is_unknown:  # which has had its warning
            sample.forget(kind)
        for key in sample.readings.get(kind, ()):
            sample.divide(kind, key, sample.facts.loss_scale or 1.0)

    def exchange(self) -> None:
        """Measure the distributed parameters given so far, together with the other ranks."""
        self._meter.exchange()

    def _read_frozen(self, frozen: FrozenWeights, notices: Notices) -> None:
        weights = [w for w in self._measured_here(self._weights) if not w.tensor.requires_grad]
        sample, memos = self.sample, {}
        if sample.is_scheduled:  # the search for a NaN trusts no earlier reading
            with notices.guard("compare the frozen weights with the last sample's"):
                memos = frozen.memos([each.tensor for each in weights])
        for name, tensor, placement in weights:
            memo = memos.get(id(tensor), {})
            if placement is Placement.DISTRIBUTED:
                values = partial(shards.local_part, tensor)
                sample.add("weights", name, Shard(tensor, values, memo=memo))
            else:
                known = memo.get(None)
                sample.add("weights", name, known if known and known.row else tensor)
                if sample.has("weights", name):
                    memo[None] = sample.readings["weights"][name]

    def _read_weights(self, weights: list[Weight]) -> None:
        self.trainable.update(id(each.tensor) for each in weights if each.tensor.requires_grad)
        measured = self._measured_here(weights)
        self.sample.before_update((name, each, each.requires_grad) for name, each, _ in measured)

    def _read_updates(self, weights: list[Weight]) -> None:
        self.sample.after_update((name, tensor) for name, tensor, _ in weights)
        self.exchange()

    def _read_state(self, optimizer: Optimizer, weights: list[Weight]) -> None:
        for name, weight, _ in self._measured_here(weights):
            for key, value in optimizer.state.get(weight, {}).items():
                if _is_moment(key, value, weight):
                    self.sample.add("optimizer_state", (*name, str(key)), value)

    def _read_gradients(self, weights: list[Weight], scale: float) -> None:
        for name, tensor, placement in self._measured_here(weights):
            if placement is Placement.DISTRIBUTED:
                self.sample.add("gradients", name, shards.gradient_shard(tensor))
            elif (gradient := tensor.grad) is not None:
                self.sample.add("gradients", name, gradient)
            self.sample.divide("gradients", name, scale)

    def _read_norms(
        self, weights: list[Weight], early: dict[int, Tensor] | None, scale: float
    ) -> None:
        """`early` has the norms from the end of the backward pass, if they are known."""
        self._counted.update(id(each.tensor) for each in weights if each.tensor.grad is not None)
        norms = gradient_norms(weights) if early is None else early
        groups: dict[object, list[Any]] = defaultdict(list)
        for weight in weights:
            groups[shards.layout_of(weight.tensor)].append(weight.tensor)
        for tensors in groups.values():
            found = [norms[id(each)] for each in tensors if id(each) in norms]
            vector: Any = torch.stack(found) if found else None
            if shards.is_sharded(tensors[0]):
                vector = Shard(tensors[0], partial(_same, vector))
            if vector is not None:
                readings = [self._meter.measure(vector)]
                part = NormPart(readings, early is not None, scale, summed_in_float32=True)
                self.sample.add_to_norm(part)

    def _measured_here(self, weights: Iterable[Weight]) -> list[Weight]:
        whole, distributed = Placement.WHOLE if self._is_first else None, Placement.DISTRIBUTED
        return [w for w in weights if w.placement is whole or w.placement is distributed]

    def _held(self, optimizer: Optimizer | None) -> list[Weight]:
        if optimizer is None:
            return self._weights
        held = held_by(optimizer)
        return [each for each in self._weights if id(each.tensor) in held]

    def _unoptimized(self, optimizers: Optimizers) -> list[Weight]:
        """Trainable parameters in no optimizer that we know of."""
        left = self.trainable - self.stepped - optimizers.held()
        return [each for each in self._weights if id(each.tensor) in left] if left else []


def _is_moment(key: object, value: object, weight: Tensor) -> bool:
    """Not a counter, a quantized moment, or LBFGS's vector for all parameters."""
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return False
    if value.ndim == 0:
        return weight.ndim == 0 and key not in ("step", "mu_product", "eta", "mu")
    return value.ndim > 1 or value.numel() <= weight.numel()


def _same(value: Tensor | None) -> Tensor | None:
    return value
