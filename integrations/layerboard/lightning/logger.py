"""`BoardLogger`."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from layerboard import lifetime
from layerboard.format.hparams import as_mapping
from layerboard.lightning import internals
from layerboard.lightning.callback import LayerCallback
from layerboard.lightning.layout import STOCK_NAME, Layout
from layerboard.lightning.namespaces import pass_as_stock_logger, pl
from layerboard.lightning.run import HPARAMS_FILE, LoggerRun
from layerboard.session.handle import Handle
from layerboard.session.options import Keywords, Options
from layerboard.session.session import Session
from layerboard.tensors import as_scalars, as_step, flattened
from layerboard.writer import Writer

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The stock logger passes these to its `SummaryWriter`, to tune a queue and a file name.
_WRITER_ARGUMENTS = ("comment", "purge_step", "max_queue", "flush_secs", "filename_suffix")


class BoardLogger(pl.loggers.Logger, Handle):
    """A replacement for `TensorBoardLogger` that also logs every layer.

    Args:
        save_dir, name, version, sub_dir: Lightning's layout, `save_dir/name/version/sub_dir`.
            Without any of them, the run goes to `logdir`.
        log_graph, default_hp_metric: Accepted and unused. The graph is always written, and the
            HParams tab shows the run's real metrics.
        prefix: Put before the name of each logged metric.
        **options: `logdir`, `every`, `include` and the others in docs/options.md.

    Example:
        >>> Trainer(logger=BoardLogger()).fit(model, batches)
    """

    LOGGER_JOIN_CHAR = "-"
    NAME_HPARAMS_FILE = HPARAMS_FILE

    def __init__(
        self,
        save_dir: "str | os.PathLike[str] | None" = None,
        name: str | None = STOCK_NAME,
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: "str | os.PathLike[str] | None" = None,
        **options: "Unpack[Keywords]",
    ) -> None:
        super().__init__()
        ours = {key: value for key, value in options.items() if key not in _WRITER_ARGUMENTS}
        parsed = Options.parse(ours)
        self._prefix = prefix + self.LOGGER_JOIN_CHAR if prefix else ""
        self._layout = Layout.of(parsed.logdir, save_dir, name, version, sub_dir)
        self._run = LoggerRun(self._layout, parsed, dict(as_mapping(options.get("hparams") or {})))
        self._has_trainer = False
        pass_as_stock_logger(BoardLogger)
        lifetime.at_exit(self._run.flush)

    @property
    def name(self) -> str:
        return self._layout.name

    @property
    def version(self) -> int | str:
        return self._layout.version

    @property
    def save_dir(self) -> str:
        return self._layout.save_dir

    @property
    def root_dir(self) -> str:
        return self._layout.root_dir

    @property
    def sub_dir(self) -> str | None:
        return self._layout.sub_dir

    @property
    def log_dir(self) -> str:
        """The folder asked for. Checkpoints stay in it, even if the log moves to `run_2`."""
        return self._layout.log_dir

    @property
    def hparams(self) -> dict[str, Any]:
        return self._run.hparams

    @hparams.setter
    def hparams(self, values: dict[str, Any]) -> None:
        self._run.hparams = values

    @property
    def experiment(self) -> Writer:
        """Has the methods of `SummaryWriter`."""
        self._attach(internals.calling_trainer())
        return self._session.writer

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        session = self._session
        if not (session.enabled and session.ranks.is_first):
            return
        session.open()
        at = as_step(step or 0, "step") + self._run.offset
        session.log(at, as_scalars(flattened(metrics, self._prefix)))

    def log_hyperparams(
        self,
        params: Mapping[str, Any] | Namespace | None,
        metrics: Any = None,
        step: int | None = None,
    ) -> None:
        self.hparams.update(as_mapping(params or {}))
        self._run.has_new_hparams = True
        if metrics is not None:
            named = metrics if isinstance(metrics, Mapping) else {"hp_metric": metrics}
            for name, value in named.items():
                self._session.writer.add_scalar(self._prefix + name, value, step)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """The graph comes from the first training batch, so this only finds the trainer."""
        with contextlib.suppress(AttributeError, RuntimeError):  # a module with no trainer
            self._attach(model.trainer)

    def finalize(self, status: str) -> None:
        self._run.flush()
        if status == "success" and not self._has_trainer and internals.is_called_by_trainer():
            self._session.notices.warn(
                "this release of Lightning did not let the logger find its trainer, so no layer "
                "was logged. Leave enable_autolog_hparams on, or upgrade layerboard."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        pass_as_stock_logger(BoardLogger)

    @property
    def _session(self) -> Session:  # type: ignore[override]
        return self._run.session

    def _attach(self, trainer: Any) -> None:
        if not hasattr(trainer, "callbacks"):  # Fabric's stand-in has none
            return
        pass_as_stock_logger(BoardLogger)
        self._has_trainer = self._session.output.expects_training = True
        if not self._session.enabled:
            return
        self._run.expect(trainer.lightning_module, is_fit=trainer.state.fn == "fit")
        ours = (each for each in trainer.callbacks if isinstance(each, LayerCallback))
        if not any(each.logger is self for each in ours):
            # Last, so that the final weights are those that other callbacks leave.
            trainer.callbacks.append(LayerCallback(self, self._run))
