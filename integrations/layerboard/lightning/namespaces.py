"""Lightning comes under two names, with the same classes twice. Ours serve both."""

import importlib
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def _chosen() -> str:
    loaded = (name for name in _NAMESPACES if name in sys.modules)
    installed = (name for name in _NAMESPACES if find_spec(name.partition(".")[0]))
    return next(loaded, None) or next(installed, _NAMESPACES[0])


if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    pl = importlib.import_module(_chosen())

__all__ = ["pass_as_stock_logger", "pl"]


def pass_as_stock_logger(logger_class: type) -> None:
    """`Trainer.log_dir`, and much users' code, asks whether a logger is a `TensorBoardLogger`."""
    for name in _NAMESPACES:
        if name in sys.modules:
            sys.modules[name].loggers.TensorBoardLogger.register(logger_class)
