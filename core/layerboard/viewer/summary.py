"""A run as one row in the table of all runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from layerboard.diagnosis.finding import Finding
from layerboard.format.hparams import HParam
from layerboard.reading.history import History
from layerboard.reading.hparams import as_text, differing
from layerboard.reading.status import status_of
from layerboard.viewer.loss import Loss, thinned
from layerboard.viewer.views import Payload, Views

_LOSS_STRETCHES = 40


@dataclass(frozen=True)
class Summary:
    status: str
    findings: Sequence[Finding] = ()
    last_step: int | None = None
    # The time of the first sample.
    began: float | None = None
    loss: Loss | None = None
    hparams: Mapping[str, HParam] = field(default_factory=dict)
    # Why all of the run, or a part, could not be read.
    trouble: str = ""


def summary_of(history: History, views: Views, findings: Sequence[Finding]) -> Summary:
    steps = [table.step for table in views.samples if not table.facts.final]
    loss = thinned(views.loss, np.zeros(0), _LOSS_STRETCHES) if views.loss else None
    last_step = max([*steps, *(loss.steps[-1:].tolist() if loss else ())], default=None)
    status, trouble = status_of(history, findings), next(iter(views.damage), "")
    began = views.samples[0].wall_time if views.samples else None
    return Summary(status, findings, last_step, began, loss, dict(history.hparams), trouble)


def table_of(summaries: Mapping[str, Summary | None]) -> Payload:
    """A run with no summary has yet to be read."""
    names = differing([each.hparams for each in summaries.values() if each])
    rows = [_row(each or Summary("pending"), names) | {"name": n} for n, each in summaries.items()]
    return {"hparams": names, "runs": rows}


def _row(summary: Summary, hparams: Sequence[str]) -> Payload:
    shown = ("rule", "severity", "layer", "step", "message")
    return vars(summary) | {
        "findings": [{name: getattr(each, name) for name in shown} for each in summary.findings],
        "loss": summary.loss._asdict() if summary.loss else None,
        "hparams": [as_text(summary.hparams.get(name, "")) for name in hparams],
    }
