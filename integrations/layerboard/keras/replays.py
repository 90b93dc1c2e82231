"""Capturing a step that cannot be tapped, by running its batch beforehand and undoing that."""

from collections.abc import Iterator, Sequence
from typing import Any

from layerboard.keras_common.capture import Captured
from layerboard.keras_common.engine import Arguments, Engine, Replay
from layerboard.keras_common.sampler import Sampler
from layerboard.keras_common.step_counter import StepCounter
from layerboard.session.replays import ReplayPolicy
from layerboard.session.sample import SampleBuilder
from layerboard.session.session import Session


class Replays(ReplayPolicy):
    def __init__(
        self, engine: Engine, counter: StepCounter, sampler: Sampler, session: Session
    ) -> None:
        self._engine, self._counter, self._sampler = engine, counter, sampler
        self._asked = session.options.replay
        super().__init__(session.notices, self._asked)

    def build(self, batch: Any, arguments: Arguments) -> None:
        with self.attempt():
            self._engine.build(batch, arguments)

    def sample_batch(self, batch: Any) -> Captured | None:
        """The readings of a batch that is about to be trained on, and what was seen around it."""
        with self.attempt():
            with self._engine.replaying(runs_optimizer=False) as replay:
                captured = replay(batch)
            return self._sampler.measured(captured, replayed=True)
        return None

    def sample_execution(self, batches: Sequence[Any], due: Sequence[int]) -> list[SampleBuilder]:
        """Sample the steps of one execution, between which the real weights cannot be read."""
        counter, sampler = self._counter, self._sampler
        if self.enabled:
            with (
                self.attempt(),
                counter.provisionally(),
                self._engine.replaying(runs_optimizer=True) as replay,
            ):
                return list(self._samples(replay, batches, due))
        elif not self._asked:
            self._notices.warn(
                "with replay=False and steps_per_execution above 1, only the weights at the start "
                "of an execution are logged. Make `every` a multiple of steps_per_execution."
            )
        sampler.drop()
        return [sampler.weights_at(counter.step)] if counter.step in due else []

    def _samples(
        self, replay: Replay, batches: Sequence[Any], due: Sequence[int]
    ) -> Iterator[SampleBuilder]:
        counter, sampler = self._counter, self._sampler
        for position, batch in enumerate(batches):
            step, before = counter.step, counter.batches
            if step > due[-1]:
                return
            if step in due:
                sampler.begin(step, replayed=position > 0)
            counter.mark(batches_known=True)
            captured = replay(batch)
            counter.advance(1)
            if step in due and counter.batches > before:
                sampler.add_batch(batch, captured.seen)
                sampler.add(sampler.measured(captured, replayed=True))
            del captured  # or two batches' tensors would be held at once
            if counter.step > step and (sample := sampler.end(replayed=True)):
                yield sample
