"""One model's sampled steps. A training loop or a trainer says when each begins and ends."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from layerboard.backends.torch.backward import BackwardWatch
from layerboard.backends.torch.evaluations import Evaluations
from layerboard.backends.torch.every_step import EveryStep
from layerboard.backends.torch.frozen import FrozenWeights
from layerboard.backends.torch.inventory import Inventory, Placement, Weight, activation_of
from layerboard.backends.torch.loss_scale import LossScale
from layerboard.backends.torch.meter import Meter
from layerboard.backends.torch.observer import Observer
from layerboard.backends.torch.omissions import Omissions
from layerboard.backends.torch.optimizers import Optimizers, recent
from layerboard.backends.torch.passes import Activations, activations_of, output_gradients_of
from layerboard.backends.torch.ranks import TorchRanks
from layerboard.backends.torch.step import StepSample
from layerboard.backends.torch.step_loss import StepLoss
from layerboard.model.layers import ROOT
from layerboard.model.tables import Facts
from layerboard.session.session import RunIdentity, Session
from layerboard.stats.reading import stack
from layerboard.tensors import Scalar


class StepNumbers(NamedTuple):
    """What is followed in every step."""

    loss: Scalar | None
    rates: Mapping[str, Scalar]
    norm: Scalar | None

    def log(self, session: Session, step: int) -> None:
        session.rates(step, self.rates)
        if self.norm is not None:
            session.gradient_norm(step, self.norm)
        if self.loss is not None:
            session.loss(step, self.loss)


class Sampler:
    """No method here lets a failure of ours reach the training loop."""

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        session: Session,
        rank: int,
        scaler: GradScaler | None = None,
        omitted: tuple[type, ...] = (),
    ) -> None:
        notices = session.notices
        self._session = session
        self._meter = Meter(notices=notices)
        self._frozen = FrozenWeights()
        self._guard = notices.guard("sample a step")
        self.inventory = inventory = Inventory(networks, session.selection, omitted)
        self._step: StepSample | None = None
        self._described: object = None
        names = "/".join(entry.name for entry in inventory.entries.values())
        self.ranks = TorchRanks(
            str(zlib.crc32(names.encode(errors="replace"))), rank, inventory.networks
        )
        self.optimizers = Optimizers(inventory, notices)
        self.loss_scale = LossScale(notices, scaler)
        self.backward = BackwardWatch(inventory, notices, session.wants("gradients"))
        self.step_loss = StepLoss(inventory, notices, is_wanted=not rank)
        self.every_step = EveryStep(inventory, session, is_first=not rank)
        meter = None if rank else self._meter
        self.observer = Observer(inventory, session, meter, self.backward, self.step_loss.listen)
        self._surroundings = self.observer.surroundings
        # Set for a loop whose own code has to switch the model's mode.
        self.evaluations: Evaluations | None = None
        self._omissions = Omissions(inventory, self.observer, session)

    @property
    def open_step(self) -> int | None:
        return self._step.sample.step if self._step else None

    @property
    def has_stepped(self) -> bool:
        return self._step is not None and bool(self._step.stepped)

    def identity(self, hparams: Mapping[str, Any] | None = None) -> RunIdentity:
        inventory = self.inventory
        is_whole = all(each.placement is not Placement.UNKNOWN_PIECE for each in inventory.weights)
        known = inventory.weights if is_whole and not inventory.is_lazy() else []
        structure: list[object] = [tuple(each.tensor.shape) for each in known]
        layers = inventory.entries.values() if known else ()
        structure += [activation_of(each) or each.kind for each in layers if each.is_layer]
        return RunIdentity(inventory.networks().get(ROOT), structure, hparams)

    def has_unstepped(self) -> bool:
        return self._step is not None and self._step.has_unstepped()

    def arm(self) -> None:
        """Watch the passes that lead to the next update."""
        with self._guard:
            self.backward.arm()
            self.observer.arm()
            self.step_loss.arm(self._surroundings.find_terms if self._surroundings else None)

    def disarm(self) -> None:
        self.observer.disarm()
        self.backward.disarm()
        self.step_loss.find_terms = None
        if self._surroundings:
            self._surroundings.reset()

    def close(self) -> None:
        """Let go of the weights now, rather than when the garbage collector next runs."""
        self.abandon()
        self.disarm()
        self.step_loss.close()
        self.every_step.close()
        if self.evaluations:
            self.evaluations.stop()
        self.inventory.weights = []
        self.observer.on_forward = self.observer.on_discard = self.backward.on_end = None

    def open(self, step: int) -> None:
        """Begin a sample, or begin it again, with the weights as they are now."""
        self.abandon()  # first, or there would be two copies of the weights
        with self._guard:
            weights = self._current_weights()
            self._step = StepSample(self._session, step, weights, self._meter, self._frozen)

    def take_passes(self, optimizer: Optimizer | None = None) -> None:
        """Add the passes since the last update. A later optimizer adds only layers not yet seen."""
        with self._guard:
            forwards = self.observer.take_passes()
            self._add_activations(activations_of(forwards))
            gradients = output_gradients_of(forwards, self.backward.without_effect)
            self._add_activations(gradients, "activation_gradients")
            if self._step is not None:
                self._step.add_inner([a for e in forwards if e.inner for a in e.inner.additions])
            if self._step is not None and not self._step.stepped and self._surroundings:
                sample = self._step.sample
                self._surroundings.add_passes(sample, forwards, self.step_loss.terms(optimizer))
                self._surroundings.reset()
                sample.facts.stale_gradients = self.step_loss.has_stale_gradients(optimizer)
            for each in forwards:
                each.inputs = []

    def take_numbers(self, optimizer: Optimizer | None) -> StepNumbers:
        """Call at the end of each step of the optimizer that leads, sampled or not."""
        if self.step_loss.find_terms and self._surroundings:
            self._surroundings.reset()
        scale = self.loss_scale
        loss = self.step_loss.end_step(
            optimizer, scale.without_waiting() if scale.may_exist else None
        )
        origin, self.step_loss.nan_origin = self.step_loss.nan_origin, None
        if origin and isinstance(loss, float) and not math.isfinite(loss):
            self._session.note_nan_origin(*origin)
        every_step = self.every_step
        return StepNumbers(None if scale.is_unknown else loss, every_step.rates, every_step.norm)

    def note_capture(self, remedy: str = "") -> None:
        self._session.notices.warn(
            "a training step has been captured in a CUDA graph, whose replays run no Python. They "
            "give no activations, gradients or loss, and a tensor logged during the capture has no "
            f"value. What you log after a replay is kept. {remedy}".strip()
        )

    def before_update(self, optimizer: Optimizer | None) -> None:
        if self._step is not None:
            with self._guard:
                self._step.before_update(optimizer, self.optimizers, self.backward, self.loss_scale)

    def after_update(self, optimizer: Optimizer | None) -> None:
        if self._step is not None:
            with self._guard:
                self._step.after_update(optimizer)

    def commit(self, skipped: bool = False, scale: float | None = None) -> None:
        """Store the open sample. It was `skipped` if a scaler, at `scale`, withheld the update."""
        step, self._step = self._step, None
        if step is not None:
            with self._guard:
                if skipped and scale:
                    step.skip(scale)
                step.finish(self.optimizers)
                step.unscale_activation_gradients(self.loss_scale)
                step.sample.facts.has_other_optimizers = len(recent()) > 1
                self._add_evaluations(step.sample.facts)
                self._describe(step.trainable)
                step.sample.commit(skipped)
                self._omissions.check(step.sample)

    def is_broken(self, activations: Activations) -> bool:
        with self._guard:
            self._meter.collect()
            rows = stack([each for parts in activations.values() for each in parts])
            return bool(rows["nan"].any() or rows["inf"].any())
        return False

    def commit_skipped(self, step: int, activations: Activations) -> None:
        """Store a step that has only a forward pass."""
        if not self.has_stepped and self.ranks.can_sample_alone():
            self.open(step)
            with self._guard:
                self._add_activations(activations)
            self.commit(skipped=True)

    def checksum(self) -> float:
        """It changes when the trainable weights do."""
        with self._guard:
            first = next(self._whole_trainable_weights(), None)
            return 0.0 if first is None else float(first.detach().sum().nan_to_num().real)
        return 0.0

    def sums_of_weights(self) -> list[float]:
        """Unlike `checksum`, they change when any weight does. A NaN never equals itself."""
        with self._guard:
            sums = [each.detach().sum().real for each in self._whole_trainable_weights()]
            return list(map(float, sums))  # only the first waits for a device
        return []

    def forget_weights(self) -> None:
        """Those that the open sample began with were not the step's own."""
        if self._step is not None:
            self._step.sample.forget("weights", "updates")

    def forget_gradients(self) -> None:
        if self._step is not None:
            self._step.forget_gradients()

    def abandon(self) -> None:
        self._step = None

    def write_final_weights(self, step: int, with_other_ranks: bool, idle_passes: int = 0) -> None:
        """`idle_passes` are the backward passes of a run that has made no update."""
        with self._guard:
            final = StepSample(
                self._session, step, self._current_weights(), self._meter, self._frozen, final=True
            )
            final.sample.facts.passes_without_update = idle_passes
            self._add_evaluations(final.sample.facts)
            if with_other_ranks:
                final.exchange()
            if self._described is None:
                self._describe(final.trainable)
            final.sample.commit()
        self.step_loss.drop_probes()

    def _add_activations(self, activations: Activations, kind: str = "activations") -> None:
        if self._step is not None:
            sample = self._step.sample
            for key, readings in activations.items():
                for reading in () if sample.has(kind, key) else readings:
                    sample.add(kind, key, reading)

    def _add_evaluations(self, facts: Facts) -> None:
        if self.evaluations is None:
            return
        self.evaluations.add_to(facts)
        model = self.inventory.networks().get(ROOT)
        if self.observer.saw_compiled:  # the compiler must not see a tap
            self.evaluations.stop()
        elif model is not None:
            names, entries = facts.layers_in_train_mode[:1], self.inventory.entries.values()
            layer = next((e.module() for name in names for e in entries if e.name == name), None)
            self.evaluations.start(model, layer, self.observer.saw_functional_dropout)

    def _whole_trainable_weights(self) -> Iterator[nn.Parameter]:
        whole = (each for each in self.inventory.weights if each.placement is Placement.WHOLE)
        return (each.tensor for each in whole if each.tensor.requires_grad)

    def _current_weights(self) -> list[Weight]:
        if not self.backward.has_found_weights:
            self.inventory.find_layers()
            self.inventory.find_weights()
        return self.inventory.weights

    def _describe(self, trainable: set[int]) -> None:
        inventory, calls = self.inventory, self.observer.calls
        sizes = len(calls), len(inventory.weights), len(inventory.with_inner_values)
        state = (inventory.entries, sizes, trainable)
        if state != self._described:
            self._described = state
            self._session.describe(inventory.layers(trainable), calls)
