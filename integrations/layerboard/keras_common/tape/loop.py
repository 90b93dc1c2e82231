"""Counting the steps of a loop that we do not control, and sampling those that are due."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from layerboard.keras_common.capture import Captured
from layerboard.keras_common.engine import Engine
from layerboard.keras_common.norms import Clipping, Norms
from layerboard.keras_common.optimizers import micro_batches_of, unwrapped
from layerboard.keras_common.rates import Rates
from layerboard.keras_common.sampler import Sampler
from layerboard.keras_common.tape.passes import Tensors, Traced
from layerboard.keras_common.watched import StepFacts, WatchedModel
from layerboard.model.layers import ParameterId
from layerboard.session.session import RunIdentity, Session
from layerboard.tensors import Scalar, combined

# After so many updates in a row by the others, the first optimizer is taken to have retired.
_LONGEST_PAUSE = 64
_NO_STEP = "Check that the loop calls the optimizer that was passed to `watch`."


class Site(NamedTuple):
    """Where the user's code calls optimizers, each with the number of variables that it gives."""

    optimizers: dict[int, int]
    is_first_replica: bool = True
    is_last_replica: bool = True
    # Whether it is in a graph, whose updates come with their rate.
    gives_rate: bool = False


class Call(NamedTuple):
    """Of an optimizer, with the step's own tensors."""

    site: Site
    loss: Any
    clipping: Clipping | None
    seen: tuple[Tensors, Traced] | None


class Update(NamedTuple):
    site: Site
    loss: Scalar | None = None
    # Of its gradient, before any clipping.
    norm: Scalar | None = None
    # Those that it has used, by name, where they are read with each update.
    rates: Mapping[str, Scalar] = {}


@dataclass
class _Step:
    """What the optimizers have done so far."""

    calls: dict[int, int] = field(default_factory=dict)
    losses: list[Scalar] = field(default_factory=list)
    norms: dict[int, Scalar] = field(default_factory=dict)
    rates: dict[str, Scalar] = field(default_factory=dict)
    # Only in a sample: the replicas' parts of the current update's gradients, and all others.
    parts: dict[ParameterId, list[Any]] = field(default_factory=dict)
    gradients: dict[ParameterId, Any] = field(default_factory=dict)
    clipped_by: dict[ParameterId, float] = field(default_factory=dict)
    facts: list[StepFacts] = field(default_factory=list)


class Loop:
    """A step ends when all optimizers have made an update, or the first is about to make another.

    It hears of each update `before` and `after` it. For a step that is not due, that may be late.
    """

    def __init__(self, watched: WatchedModel, engine: Engine, session: Session) -> None:
        self._watched, self._engine, self._session = watched, engine, session
        self._sampler = Sampler(watched, engine, session)
        self._optimizers = watched.optimizers.all
        self._micro_batches = [micro_batches_of(each) for each in self._optimizers]
        self._total = partial(_total, self._micro_batches[0])
        self.rates = Rates(watched, engine)
        self.norms = Norms(watched, engine, session)
        # How many variables each optimizer was last given.
        self.sizes: dict[int, int] = {}
        self._now, self._leaders_pause = _Step(), 0
        self._ended: list[tuple[int, _Step]] = []
        self.step, self.has_seen_an_update = 0, False

    @property
    def next_step(self) -> int:
        """The first that has not begun."""
        return self.step + bool(self._now.calls)

    def counter(self) -> int:
        """The first optimizer's own count of its updates."""
        return int(self._engine.number(unwrapped(self._optimizers[0]).iterations))

    def start(self, step: int | None = None) -> None:
        """As late as can be, since a checkpoint may be restored after `watch`."""
        if not self._session.started:
            watched, self.step = self._watched, self.counter() if step is None else step
            if within := self._batches_within(0):
                self._now.calls[0] = within
            watched.inventory.scan()
            identity = RunIdentity(None, watched.inventory.structure())
            self._session.start(self.step, self._engine.ranks, identity)

    def steps_until_due(self) -> int:
        self.start()
        if self._sampler.step is not None:
            return 0
        if not self._now.calls and self._session.is_due(self.step):
            return 0
        return self._session.next_due(self.step + 1) - self.step

    def may_be_due(self) -> bool:
        """Whether the next update may be sampled. It may also be the first of the next step."""
        distance = self.steps_until_due()
        if self._now.calls and len(self._optimizers) > 1:
            return distance <= 1 or self._session.is_due(self.step + 1)
        return not distance

    def before(
        self,
        site: Site,
        seen: Sequence[tuple[Tensors, Traced]] | None,
        replayed: bool = False,
        is_latest: bool = True,
    ) -> None:
        """`seen` is None if the update was not captured."""
        if site.is_first_replica:
            self.start()
            if self._begins_step(site):
                self._end_step()
                if seen is not None:
                    self.report()
            self._note_sizes(site)
            is_due = seen is not None and not self._now.calls and self._session.is_due(self.step)
            if not site.gives_rate and not self._now.calls:
                self._read_rates(is_due, is_latest)
            if is_due or (self._sampler.step is not None and 0 in site.optimizers):
                self._sampler.begin(self.step)
        if self._sampler.step is not None:
            for tensors, traced in seen or ():
                self._add(tensors, traced, replayed)

    def after(self, update: Update, replayed: bool = False) -> None:
        site, now, self.has_seen_an_update = update.site, self._now, True
        if update.loss is not None and 0 in site.optimizers:
            now.losses.append(update.loss)
        if update.norm is not None:
            now.norms[min(site.optimizers)] = update.norm
        if update.rates:
            now.rates = {**now.rates, **update.rates}
        if not site.is_last_replica:
            return
        if now.parts and not replayed and self.norms.own.is_wanted(is_sampled=True):
            own = self.norms.timed([parts[0] for parts in now.parts.values()])
            if own is not None and self.norms.own.fits is None and not now.clipped_by:
                now.norms[min(site.optimizers)] = self._engine.scalar(own)
        for key, parts in now.parts.items():
            now.gradients[key] = self._reading(parts, replayed)
        now.parts.clear()
        for index in site.optimizers:
            now.calls[index] = now.calls.get(index, 0) + 1
            if self._sampler.step is not None and self._micro_batches[index] > 1:
                # A batch that the loss scaler skips puts off the update.
                now.calls[index] = self._batches_within(index) or self._micro_batches[index]
        self._leaders_pause = 0 if 0 in site.optimizers else self._leaders_pause + 1
        self._session.step = self.step
        if all(map(self._has_updated, range(len(self._optimizers)))):
            self._end_step()

    def skip(self, steps: int) -> None:
        """Count steps that could not be seen."""
        self.step += steps
        self._session.step = self.step - 1

    def report(self) -> None:
        """Tell the session of the steps that have ended."""
        if ended := self._ended:
            session, self._ended = self._session, []
            if len(ended) > 1:
                session.is_due(self.step - 1)  # so that it plans no sample in the past
            for step, done in ended:
                if done.losses and (loss := combined(self._total, *done.losses)) is not None:
                    session.loss(step, loss)
                is_whole = len(done.norms) == len(done.calls)
                if is_whole and (norm := self.norms.of_step([*done.norms.values()])) is not None:
                    session.gradient_norm(step, norm)
                if len(done.rates) == len(names := self.rates.names):
                    session.rates(step, {each: done.rates[each] for each in names})
            session.end_step(ended[-1][0], deliver=False)

    def end(self, interrupted: bool) -> None:
        with self._session.notices.guard("log the final weights"):
            self.start()
            if any(map(self._has_updated, self._now.calls)):
                self._end_step()
            self.report()
            self._sampler.drop()
            self._watched.inventory.scan()
            self._sampler.commit(self._sampler.weights_at(self.step, final=True))
        self._session.finish(_NO_STEP, interrupted)

    def _has_updated(self, index: int) -> bool:
        return self._now.calls.get(index, 0) >= self._micro_batches[index]

    def _begins_step(self, site: Site) -> bool:
        counts = 0 in site.optimizers or self._leaders_pause >= _LONGEST_PAUSE
        return counts and self._has_updated(min(site.optimizers))

    def _batches_within(self, index: int) -> int:
        if (size := self._micro_batches[index]) == 1:
            return 0
        counter = self._watched.internals.micro_batch_counter(unwrapped(self._optimizers[index]))
        return 0 if counter is None else int(self._engine.number(counter)) % size

    def _read_rates(self, is_due: bool, is_latest: bool) -> None:
        rates, per_step = self.rates, self._micro_batches[0]
        if is_latest:
            rates.read(self.step * per_step, is_due)
        if is_latest or rates.are_known_ahead:
            self._now.rates = rates.used_by((self.step + 1) * per_step - 1)

    def _note_sizes(self, site: Site) -> None:
        for index, size in site.optimizers.items():
            if self.sizes.get(index) != size:
                self.sizes[index] = size
                self._session.training_changed(self.step + 1)

    def _add(self, tensors: Tensors, traced: Traced, replayed: bool) -> None:
        watched, sampler, now = self._watched, self._sampler, self._now
        watched.step_facts = traced.facts
        now.facts.append(traced.facts)
        for flow in traced.flows:
            known = watched.flow or flow
            fuller = flow if len(flow.shapes) > len(known.shapes) else known
            watched.flow = replace(fuller, in_training=known.in_training | flow.in_training)
        for captured in tensors.passes:
            if tensors.inputs and captured.seen:
                targets = [each[0] for _, each in sorted(captured.seen.losses.items())[:1]]
                sampler.add_batch((tensors.inputs, targets), captured.seen)
            sampler.add_activations(sampler.measured(captured._replace(gradients={}), replayed))
        for key, gradient in tensors.passes[-1].gradients.items():
            now.parts.setdefault(key, []).append(gradient)
        if tensors.clipping:
            norm, limit = map(float, tensors.clipping)
            factor = limit / norm if limit < norm < math.inf else 1.0
            now.clipped_by |= dict.fromkeys(tensors.passes[-1].gradients, factor)

    def _reading(self, parts: list[Any], replayed: bool) -> Any:
        """Of the sum of the replicas' gradients, which is what the optimizer applies."""
        if not (parts := [each for each in parts if each is not None]):
            return None
        reading = self._engine.measure(parts[0] if len(parts) == 1 else tf.add_n(parts))
        reading.replayed = replayed
        return reading

    def _end_step(self) -> None:
        now, self._now, sampler = self._now, _Step(), self._sampler
        self._ended.append((self.step, now))
        self.step += 1
        if sampler.step is not None:
            self.norms.settle()
            if now.facts:
                self._watched.step_facts = self._joined(now)
                sampler.add(Captured({}, now.gradients))
            if sample := sampler.end(clipped_by=now.clipped_by):
                sampler.commit(sample)

    def _joined(self, step: _Step) -> StepFacts:
        updated = {key: each for facts in step.facts for key, each in facts.updated.items()}
        consulted = {each for facts in step.facts for each in facts.only_consulted}
        if len(step.calls) < len(self._optimizers):  # the rest may be the others' to train
            consulted = set(self._watched.inventory.weights)
        return StepFacts(
            list(dict.fromkeys(x for facts in step.facts for x in facts.in_train_mode)),
            list(dict.fromkeys(x for facts in step.facts for x in facts.in_eval_mode)),
            consulted,
            updated,
        )


def _total(micro_batches: int, *losses: float) -> float:
    """Those of replicas add up, and those of accumulated batches are averaged."""
    return sum(losses) / micro_batches
