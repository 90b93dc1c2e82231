"""One model's sampled steps. `watch` and the Lightning logger say when a step begins and ends."""

import math
import zlib
from dataclasses import dataclass, field

import torch
from layerboard.devices.torch import Meter
from layerboard.events.table import Facts
from layerboard.recorder.recorder import Recorder
from layerboard.recorder.sample import Sample
from layerboard.stats.reading import stack
from layerboard.torch import internals, shards
from layerboard.torch.backward import BackwardWatch, gradient_norms
from layerboard.torch.inventory import Inventory, Route, Weight
from layerboard.torch.observer import Activations, Observer
from layerboard.torch.optimizers import Optimizers, held_by
from layerboard.torch.parameters import ParameterReader
from layerboard.torch.ranks import Ranks
from torch import nn
from torch.optim import Optimizer

# Norms are summed in float32, whose squares leave its range beyond these.
_FLOAT32_NORMS = (1e-18, 1e18)


@dataclass
class _Step:
    reader: ParameterReader
    trainable: list[Weight]
    # The ids of the parameters whose optimizer has stepped.
    stepped: set[int] = field(default_factory=set)


class Capture:
    def __init__(self, model: nn.Module, recorder: Recorder, rank: int) -> None:
        self.inventory = Inventory(model, recorder.selection)
        self.optimizers = Optimizers(self.inventory)
        names = "/".join(entry.name for entry in self.inventory.entries.values())
        self.ranks = Ranks(str(zlib.crc32(names.encode(errors="replace"))), rank)
        self.saw_scaler = False
        self._recorder = recorder
        self._meter = Meter()
        self._guard = recorder.notices.guard("sample a step")
        self.backward = BackwardWatch(
            self.inventory, recorder.notices, "gradients" in recorder.options.kinds
        )
        self.observer = Observer(
            self.inventory, recorder, self._meter if rank == 0 else None, self.backward
        )
        self._step: _Step | None = None
        self._described: object = None
        self._steps_unseen = 0
        if internals.missing:
            recorder.notices.warn(
                f"torch {torch.__version__} lacks {', '.join(internals.missing)}, so "
                f"{' and '.join(sorted(set(internals.missing.values())))} cannot be logged. The "
                "rest is. Upgrade layerboard, or use a release of torch that it names."
            )

    @property
    def is_open(self) -> bool:
        return self._step is not None

    @property
    def has_stepped(self) -> bool:
        return self._step is not None and bool(self._step.stepped)

    def is_shared(self, step: int) -> bool:
        """Whether every rank knows that this step is looked at."""
        return self._recorder.options.trace_nan or self._recorder.is_scheduled(step)

    def is_due(self, step: int) -> bool:
        if self.is_shared(step):
            return True
        # Only the first rank hears of a NaN loss, and it cannot measure shards alone.
        return self._recorder.is_due(step) and self.ranks.is_first and not self.is_sharded()

    def arm(self) -> None:
        """Watch the passes that lead to the next update."""
        with self._guard:
            self.backward.arm()
            self.observer.arm()

    def disarm(self) -> None:
        self.observer.disarm()
        self.backward.disarm()

    def open(self, step: int) -> None:
        """Begin a sample, or begin it again, with the weights as they are now."""
        with self._guard:
            weights = self._current_weights()
            reader = self._reader(Sample(step, Facts(clipping="after")))
            self._step = _Step(reader, [each for each in weights if each.tensor.requires_grad])
            reader.read_weights(weights)
            reader.keep(self._step.trainable)

    def before_update(self, optimizer: Optimizer | None) -> None:
        """Read the gradients that `optimizer` is about to apply; all of them, if there is none."""
        if (step := self._step) is None:
            return
        with self._guard:
            reader, facts = step.reader, step.reader.sample.facts
            held = self._held(step, optimizer)
            fresh = [each for each in held if id(each.tensor) not in step.stepped]
            reader.sample.disconnected += [
                each.name
                for each in fresh
                if each.tensor.grad is None and each.route is not Route.EXCLUDED
            ]
            if optimizer is not None and not step.stepped:
                facts.learning_rate = _learning_rate(optimizer)
                if scaler := internals.stepping_scaler():
                    facts.loss_scale, self.saw_scaler = scaler.get_scale(), True
            # A fused optimizer unscales the gradients itself.
            scale = getattr(optimizer, "grad_scale", None)
            if optimizer is not None and not step.stepped:
                fresh += self._strays(step)
            reader.read_gradients(fresh, scale)
            if "gradients" in self._recorder.options.kinds:
                norms = self.backward.norms
                facts.norm_before_clipping = bool(norms)
                if norms or scale is None:
                    reader.read_norms(fresh, norms or gradient_norms(fresh))
            reader.exchange()

    def take_activations(self) -> None:
        """Add the passes since the last update. A later optimizer adds only layers not yet seen."""
        with self._guard:
            self._add_activations(self.observer.take())

    def after_update(self, optimizer: Optimizer | None) -> None:
        if (step := self._step) is None:
            return
        with self._guard:
            held = self._held(step, optimizer)
            step.stepped.update(id(each.tensor) for each in held)
            step.reader.read_updates(held)
            step.reader.exchange()

    def awaits(self, unknown_optimizers: bool) -> bool:
        """Whether an optimizer may yet update other parameters in the open step."""
        if (step := self._step) is None:
            return False
        rest = {id(each.tensor) for each in step.trainable} - step.stepped
        return bool(rest) and (unknown_optimizers or not rest.isdisjoint(self.optimizers.held()))

    def commit(self, skipped: bool = False) -> None:
        """Store the open sample. It was `skipped` if the loss scaler withheld the update."""
        step, self._step = self._step, None
        if step is None:
            return
        with self._guard:
            sample = step.reader.sample
            sample.facts.skipped = skipped
            if step.stepped:
                self._settle_strays(step)
            step.reader.exchange()
            self._meter.collect()
            _set_gradient_norm(sample, step.reader)
            if self._recorder.is_due(sample.step):
                self._commit(sample)
                self._notice_unseen()

    def commit_if_broken(self, step: int, activations: Activations) -> None:
        """Keep a skipped step whose forward pass overflowed: there may be no other step."""
        with self._guard:
            self._meter.collect()
            readings = [each for parts in activations.values() for each in parts]
            rows = stack(readings)
            if (rows["nan"].any() or rows["inf"].any()) and not (
                self.has_stepped or self.is_sharded()
            ):
                self.open(step)
                self._add_activations(activations)
                self.commit(skipped=True)

    def abandon(self) -> None:
        self._step = None

    def write_final_weights(self, step: int, with_other_ranks: bool) -> None:
        with self._guard:
            reader = self._reader(Sample(step, Facts(final=True)))
            reader.read_weights(self._current_weights())
            if with_other_ranks:
                reader.exchange()
            self._meter.collect()
            self._commit(reader.sample)

    def deliver(self, step: int) -> None:
        """Run the user's `on_finding`. At a step that all ranks share, what it raises stops all."""
        if self._recorder.options.on_finding and self.is_shared(step):
            self.ranks.run_on_first(self._recorder.deliver)
        else:
            self._recorder.deliver()

    def _add_activations(self, activations: Activations) -> None:
        if self._step is not None:
            for key, readings in activations.items():
                self._step.reader.sample.activations.setdefault(key, readings)

    def _reader(self, sample: Sample) -> ParameterReader:
        return ParameterReader(sample, self._recorder, self._meter, self.ranks)

    def _current_weights(self) -> list[Weight]:
        if not self.backward.has_found_weights:
            self.inventory.find_layers()
            self.inventory.find_weights()
        return self.inventory.weights

    def is_sharded(self) -> bool:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return False
        return any(shards.is_sharded(each.tensor) for each in self._current_weights())

    def _held(self, step: _Step, optimizer: Optimizer | None) -> list[Weight]:
        if optimizer is None:
            return step.trainable
        held = held_by(optimizer)
        return [each for each in step.trainable if id(each.tensor) in held]

    def _strays(self, step: _Step) -> list[Weight]:
        """Trainable parameters in no optimizer that we know of."""
        held = step.stepped | self.optimizers.held()
        return [each for each in step.trainable if id(each.tensor) not in held]

    def _settle_strays(self, step: _Step) -> None:
        if len(step.stepped) < len(step.trainable):
            sample, strays = step.reader.sample, self._strays(step)
            sample.unoptimized = [each.name for each in strays if each.name in sample.gradients]
            step.reader.read_updates(strays)

    def _commit(self, sample: Sample) -> None:
        weights = self.inventory.weights
        state = (
            self.inventory.entries,
            len(self.observer.calls),
            [(each.name, each.tensor.requires_grad) for each in weights],
        )
        if state != self._described:
            self._described = state
            self._recorder.describe(self.inventory.layers(), self.observer.calls)
        self._recorder.commit(sample)

    def _notice_unseen(self) -> None:
        options = self._recorder.options
        expected = "activations" in options.kinds and options.replay and not internals.missing
        self._steps_unseen += expected and self.ranks.is_first and not self.observer.saw_forward
        if self._steps_unseen > 1:
            self._recorder.notices.warn(
                "no forward pass of the model was seen, so there are no activations. Call it as "
                "model(x), and compile the model rather than a function around it; or leave "
                "'activations' out of kinds=."
            )


def _learning_rate(optimizer: Optimizer) -> float | None:
    rate = optimizer.param_groups[0].get("lr")
    return None if rate is None else float(rate)


def _set_gradient_norm(sample: Sample, reader: ParameterReader) -> None:
    facts = sample.facts
    if not reader.norms:
        return
    norm = math.hypot(*(each["norm"] for each in reader.norms))
    if any(each["nan"] for each in reader.norms):
        norm = math.nan
    elif any(each["inf"] for each in reader.norms):
        norm = math.inf
    if facts.norm_before_clipping:
        norm /= facts.loss_scale or 1.0
    if not _FLOAT32_NORMS[0] < norm < _FLOAT32_NORMS[1]:
        exact = math.hypot(*(each["norm"] for each in sample.gradients.values()))
        if not _FLOAT32_NORMS[0] < exact < _FLOAT32_NORMS[1] and sample.gradients:
            return  # the rows give it, with no such limit
    facts.gradient_norm = norm
