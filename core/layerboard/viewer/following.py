"""Keeping up with a run's files.

They are read directly, since TensorBoard's own readers keep only a random few steps of each tag.
"""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator

from layerboard.diagnosis.engine import Diagnosis
from layerboard.diagnosis.finding import Finding
from layerboard.format.histograms import Batch
from layerboard.model.tables import Model, Table
from layerboard.reading.history import History
from layerboard.reading.series import scalars_by_tag
from layerboard.viewer import training
from layerboard.viewer.summary import Summary, summary_of
from layerboard.viewer.views import Payload, Views


class FollowedRun:
    """One run, for any number of threads."""

    def __init__(self, path: str) -> None:
        self._history = History(path, with_histograms=False)
        self._lock = threading.Lock()
        self._views: Views | None = None
        self._diagnosis = Diagnosis()
        self._judged_model = Model()
        self._judged: list[Table] = []

    @property
    def findings(self) -> list[Finding]:
        """Those of the samples judged so far."""
        with self._lock:
            return list(self._diagnosis.findings)

    def overview(self, seconds: float) -> Payload:
        """Read on, and diagnose for about so long."""
        views = self.views(read_on=True)
        unjudged = self.judge(views, seconds)
        with self._lock:
            return views.overview(self._diagnosis.findings, unjudged, self._diagnosis.spikes)

    def summary(self, seconds: float) -> Summary | None:
        """Read on, and diagnose for about so long. None if that was not enough."""
        views = self.views(read_on=True)
        if self.judge(views, seconds):
            return None
        with self._lock:
            return summary_of(self._history, views, self._diagnosis.findings)

    def views(self, read_on: bool = False) -> Views:
        if self._views and not read_on:
            return self._views
        with self._lock:
            changed = self._history.update()
            if not self._views or changed or _damage(self._history) != self._views.damage:
                self._views = views_of(self._history)
            return self._views

    def judge(self, views: Views, seconds: float) -> int:
        """Diagnose more samples, for about so long. Returns how many are left."""
        deadline = time.monotonic() + seconds
        with self._lock:
            model, judged = self._history.model, self._judged
            # A resumed run abandons samples, and their findings go with them.
            kept = len(judged) <= len(views.samples) and all(
                old is new for old, new in zip(judged, views.samples, strict=False)
            )
            if not kept or model != self._judged_model:
                self._diagnosis, self._judged_model, self._judged = Diagnosis(), model, []
            for table in views.samples[len(self._judged) :]:
                self._diagnosis.observe(model, table)
                self._judged.append(table)
                if time.monotonic() > deadline:
                    break
            return len(views.samples) - len(self._judged)


def views_of(history: History) -> Views:
    """The run as it stands, unaffected by what `history` reads later."""
    tags = [tag for tag, points in history.scalars.items() if points]
    scalars = scalars_by_tag({tag: history.scalars[tag] for tag in training.wanted(tags)})
    loss, curves = training.split(scalars)
    records = defaultdict(list)
    for point in history.histogram_records:
        records[point.step].append(point)

    def histograms_at(step: int) -> Iterator[Batch]:
        for point in records.get(step, ()):
            # If they are damaged or removed, the step still has its statistics.
            with contextlib.suppress(OSError, ValueError):
                yield history.sample_histograms(point)

    layers, damage = history.model.layers, _damage(history)
    return Views(layers, history.samples, loss, damage, histograms_at, curves)


def _damage(history: History) -> list[str]:
    """Without the run's full path, which a shared report should not give away."""
    name = os.path.basename(history.path)
    return [note.replace(history.path, name) for note in history.warnings]
