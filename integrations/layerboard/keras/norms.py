"""Following the gradient's norm in each step that runs eagerly. A compiled one is not touched."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from layerboard.keras_common import taps
from layerboard.keras_common.engine import Engine
from layerboard.keras_common.norms import Norms
from layerboard.keras_common.watched import WatchedModel
from layerboard.session.session import Session


class StepNorms(taps.Listener):
    def __init__(self, watched: WatchedModel, engine: Engine, session: Session) -> None:
        self._watched, self._engine, self._session = watched, engine, session
        self._norms = Norms(watched, engine, session)
        self._guard = session.notices.guard("follow the gradient's norm")
        self._found: list[Any] = []
        self._is_sampled = False

    def are_wanted(self, is_sampled: bool) -> bool:
        norms = self._norms
        is_had = norms.optimizers_clip or norms.own.is_wanted(is_sampled)
        return is_had and norms.are_wanted and self._engine.eager

    @contextlib.contextmanager
    def following(self, is_sampled: bool) -> Iterator[None]:
        """Around an execution of one batch."""
        norms, watched, self._found = self._norms, self._watched, []
        self._is_sampled = is_sampled
        if norms.optimizers_clip:
            with norms.hearing(), norms.telling(self._found.append, eager=True):
                yield
        else:
            with taps.tapping([self], watched.library, watched.optimizers.all):
                yield
            norms.settle()

    def log(self, step: int) -> None:
        """Call after the step's sample."""
        if found := self._found:
            self._found = []
            with self._guard:
                norm = self._norms.of_step(list(map(self._engine.scalar, found)))
                if norm is not None:
                    self._session.gradient_norm(step, norm)

    def before_update(self, optimizer: Any, update: Callable[[], taps.Update]) -> None:
        with self._guard:
            norms, gradients = self._norms, update().gradients
            if self._is_sampled:
                norm = norms.timed(gradients, optimizer)
            else:
                norm = norms.before_update(optimizer, gradients, None)
            self._found += [] if norm is None else [norm]
