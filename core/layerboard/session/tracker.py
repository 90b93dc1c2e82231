"""Handing our own scalars to the user's `on_metrics`, for a tracker such as wandb or MLflow."""

import importlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from layerboard import lifetime
from layerboard.diagnosis.finding import Finding
from layerboard.model.tables import Table
from layerboard.notices import Notices

_FINDINGS, _STEP = "layerboard/findings", "layerboard/step"
# MLflow refuses a whole call if one name has any of these.
_REFUSED = re.compile(r"[^\w./ -]")


class Tracker:
    """One call for each sampled step, on the training thread, when that step has ended.

    No call names a step that training has not reached, since wandb would then drop what the user
    logs at the current one.
    """

    def __init__(self, on_metrics: Callable[..., object] | None, notices: Notices) -> None:
        self._on_metrics, self._notices = on_metrics, notices
        self._pending: dict[int, dict[str, float]] = {}
        self._findings = 0

    def add_sample(
        self, table: Table, scalars: Mapping[str, float], findings: Sequence[Finding]
    ) -> None:
        if not self._on_metrics:
            return
        count = sum(each.severity != "info" for each in findings)
        if not table.facts.final:
            self._pending[table.step] = {**scalars, _FINDINGS: count}
        elif count != self._findings:  # the final weights lie one step past the last update
            self._pending.setdefault(max(table.step - 1, 0), {})[_FINDINGS] = count
        self._findings = count

    def add_loss(self, step: int, value: float) -> None:
        if step in self._pending:
            self._pending[step]["layerboard/loss"] = value

    def deliver(self) -> None:
        if not (self._pending and self._on_metrics):
            return
        pending, self._pending = self._pending, {}
        if lifetime.exiting:  # the tracker's run has ended, and MLflow would begin another
            return
        for step, scalars in pending.items():
            with self._notices.guard("pass the metrics to on_metrics"):
                metrics = {_REFUSED.sub("_", tag): float(each) for tag, each in scalars.items()}
                self._on_metrics(metrics, step=step)


def adapted(on_metrics: Callable[..., object]) -> Callable[..., object]:
    """The function as it is, unless it is `wandb.log` or `mlflow.log_metrics`."""
    if on_metrics == getattr(sys.modules.get("wandb"), "log", None):
        return _log_to_wandb  # each `wandb.init` replaces `wandb.log`
    if on_metrics is getattr(sys.modules.get("mlflow"), "log_metrics", None):
        return _LogToMlflow()
    return on_metrics


class _LogToMlflow:
    """The closing count of findings may come after MLflow's run has ended, as under the Trainer.

    `log_metrics` would then start a run, and the user's next `start_run` would raise.
    """

    _run_id: str | None = None

    def __call__(self, metrics: dict[str, float], step: int) -> None:
        mlflow = importlib.import_module("mlflow")
        if self._run_id and metrics.keys() == {_FINDINGS}:
            mlflow.MlflowClient().log_metric(self._run_id, _FINDINGS, metrics[_FINDINGS], step=step)
        else:
            mlflow.log_metrics(metrics, step=step)
            self._run_id = mlflow.active_run().info.run_id


def _log_to_wandb(metrics: dict[str, float], step: int) -> None:
    wandb: Any = importlib.import_module("wandb")
    run, row = wandb.run, {**metrics, _STEP: step}
    for name in metrics if run else ():
        _chart_by_our_step(run.dir, name)
    # wandb drops a step below its own count, which every `log` without a step raises by one.
    if run and (run.settings.mode == "shared" or run.step > step):
        wandb.log(row, commit=False)
    else:
        wandb.log(row, step=step)


@lru_cache(maxsize=1 << 14)
def _chart_by_our_step(run_folder: str, name: str) -> None:
    sys.modules["wandb"].define_metric(name, step_metric=_STEP)
