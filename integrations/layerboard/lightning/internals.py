"""Every use of something that Lightning keeps private."""

import sys
import traceback
from typing import Any

from layerboard.notices import Notices

_TRAINER_PACKAGES = ("lightning.pytorch.trainer", "pytorch_lightning.trainer")


def logging_step(trainer: Any, notices: Notices) -> int:
    """The step that `self.log` uses. With several optimizers, `global_step` runs faster."""
    try:
        return int(trainer.fit_loop.epoch_loop._batches_that_stepped)
    except AttributeError:
        notices.warn(
            "this release of Lightning hides its logging step, so layers are logged at "
            "trainer.global_step, which runs ahead of it if there are several optimizers."
        )
        return int(trainer.global_step)


def is_resumed_within_step(trainer: Any, step: int) -> bool:
    """A checkpoint from inside an epoch was saved before its last step had been counted.

    Releases that have `restarted_on_last` count it on resuming. Older ones use that step again.
    """
    counts_it = hasattr(trainer.fit_loop.epoch_loop, "restarted_on_last")
    return counts_it and bool(trainer.global_step == max(len(trainer.optimizers), 1) * (step + 1))


def calling_trainer() -> Any:
    """The trainer that is reading `logger.experiment`, as it does on every rank during set-up.

    A logger is handed its trainer only through `log_graph`, which a trainer may skip.
    """
    caller = sys._getframe(2)
    is_lightning = caller.f_globals.get("__name__", "").endswith(".trainer.call")
    return caller.f_locals.get("trainer") if is_lightning else None


def is_called_by_trainer() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(_TRAINER_PACKAGES) for name in modules)


def is_compiled(module: Any) -> bool:
    """Given a compiled module, the trainer unwraps it and compiles its `training_step`."""
    return getattr(module, "_compiler_ctx", None) is not None
