"""The model that is being trained, and what all parts of the adapter know about it."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from layerboard.keras_common.internals import Internals, is_from_keras
from layerboard.keras_common.inventory import Inventory
from layerboard.keras_common.optimizers import Optimizers, optimizers_of
from layerboard.model.flow import DataFlow
from layerboard.session.session import Session

_OF_PASSES = ("activations", "gradients", "data", "attention", "activation_gradients")


class StepFacts(NamedTuple):
    """What a step shows when its Python runs: for a compiled one, only when it is traced."""

    in_train_mode: Sequence[str] = ()
    in_eval_mode: Sequence[str] = ()
    # The `id` of each variable that is not meant to learn, such as a target network's.
    only_consulted: Collection[int] = ()
    # By the `id` of each optimizer that was called: the variables that it was given.
    updated: Mapping[int, Sequence[Any]] = {}
    # The values per example that the first layer computes with, or 0 if it looks them up.
    first_size: int = 0


class WatchedModel:
    def __init__(self, model: Any, session: Session, optimizers: Sequence[Any] = ()) -> None:
        """A loop of the user's own names its `optimizers`, and its model may be a `tf.Module`."""
        self.model = model
        self.notices, self.wants = session.notices, session.wants
        # `keras` or `tf_keras`: a process may hold models of both.
        bases = (base for each in (model, *optimizers) for base in type(each).__mro__)
        base = next(filter(is_from_keras, bases))
        self.library: Any = sys.modules[base.__module__.partition(".")[0]]
        self.is_keras_2 = not hasattr(self.library, "ops")
        self.backend = "tensorflow" if self.is_keras_2 else self.library.backend.backend()
        stock = self.library.Model.train_step
        self.has_stock_step = (
            not optimizers and getattr(model.train_step, "__func__", None) is stock
        )
        self.internals = Internals(self.library, self.notices)
        self.inventory = Inventory(model, self.library, session.selection, self.internals)
        traits = self.has_stock_step, self.is_keras_2
        found = optimizers or optimizers_of(self.inventory.layers, *traits)
        self.optimizers = Optimizers(found, *traits)
        self.wants_output_gradients = session.wants("activation_gradients")
        if self.wants_output_gradients and self.backend == "jax" and not session.options.replay:
            self.wants_output_gradients = False
            self.notices.warn(
                "on JAX, activation_gradients come only from a replay, so with replay=False they "
                "are not logged. To silence this, leave them out of `kinds`."
            )
        # Whether any kind needs a look into the forward or the backward pass.
        self.wants_passes = any(map(session.wants, _OF_PASSES))
        # Known once a step has been captured.
        self.flow: DataFlow | None = None
        self.step_facts = StepFacts()
        # The layers that have been called, each with the reason if its output could not be read.
        self.called: dict[str, str | None] = {}
