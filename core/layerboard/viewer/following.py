"""Keeping up with a run's files.

They are read directly, since TensorBoard's own readers keep only a random few steps of each tag.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from layerboard.diagnosis.engine import Diagnosis
from layerboard.diagnosis.finding import Finding
from layerboard.events.histograms import Batch
from layerboard.events.history import History, Point
from layerboard.events.table import Model, Table
from layerboard.viewer.loss import Loss, loss_tag
from layerboard.viewer.views import Views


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

    def views(self, read_on: bool = False) -> Views:
        with self._lock:
            if self._views is None:
                self._history.update()
            elif not (read_on and self._has_news(self._views)):
                return self._views
            self._views = self._snapshot()
            return self._views

    def judge(self, views: Views, seconds: float = float("inf")) -> int:
        """Diagnose more samples, for about so long. Returns how many have been judged in all."""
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
            return len(self._judged)

    def _has_news(self, views: Views) -> bool:
        return self._history.update() or self._history.skipped != views.skipped

    def _snapshot(self) -> Views:
        history, loss = self._history, None
        if tag := loss_tag(tag for tag, points in history.scalars.items() if points):
            points = history.scalars[tag]
            steps, values = [p.step for p in points], [p.value for p in points]
            loss = Loss(tag, np.array(steps, np.int64), np.array(values, float))
        records = defaultdict(list)
        for point in history.histogram_records:
            records[point.step].append(point)
        histograms_at = partial(self._histograms_at, records)
        return Views(history.model.layers, history.samples, loss, history.skipped, histograms_at)

    def _histograms_at(self, records: Mapping[int, list[Point]], step: int) -> Iterator[Batch]:
        for point in records.get(step, ()):
            try:
                yield self._history.sample_histograms(point)
            except (OSError, ValueError):
                continue  # damaged or removed: the step still has its statistics
