"""Every use of something that Lightning keeps private."""

import sys
from typing import Any

from layerboard.notices import Notices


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


def calling_trainer() -> Any:
    """The trainer that is reading `logger.experiment`, as it does on every rank during set-up.

    A logger is handed its trainer only through `log_graph`, which a trainer may skip.
    """
    caller = sys._getframe(2)
    is_lightning = caller.f_globals.get("__name__", "").endswith(".trainer.call")
    return caller.f_locals.get("trainer") if is_lightning else None


def is_compiled(module: Any) -> bool:
    """Given a compiled module, the trainer unwraps it and compiles its `training_step`."""
    return getattr(module, "_compiler_ctx", None) is not None
