"""A run's event file, as a session writes it: none of our own tags gets one step twice."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from layerboard.diagnosis import text
from layerboard.format import histograms, stretches, summaries
from layerboard.format.codec import encode_model, encode_table
from layerboard.format.stretches import Stretch
from layerboard.model.arrays import Array
from layerboard.model.kinds import KINDS
from layerboard.model.tables import Index, Model, Table, total_norm
from layerboard.storage.sink import Destination

# A step, its time, and its scalars by tag.
Point = tuple[int, float, dict[str, float]]


class RunLog:
    def __init__(self, sink: Destination, layer_scalars: bool) -> None:
        self._sink = sink
        self._layer_scalars = layer_scalars
        # The latest step of each of our own scalars.
        self._steps: dict[str, int] = {}
        self._final: Table | None = None
        self._model: Model | None = None
        self._has_graph = False
        self._position = (-1, True)
        self._model_step = self._findings_step = -1

    def scalars(
        self, step: int, values: Mapping[str, float], once: bool = False, at: float | None = None
    ) -> None:
        if once:
            values = self._not_repeated(step, values)
        if values:
            at = at or time.time()
            self._sink.put(
                lambda: [summaries.event(step, at, summaries.scalars(values))], 100 * len(values)
            )

    def series(self, points: Sequence[Point]) -> None:
        """No tag's step is repeated."""
        new = [(step, at, self._not_repeated(step, values)) for step, at, values in points]

        def encode() -> list[bytes]:
            return [summaries.event(step, at, summaries.scalars(e)) for step, at, e in new if e]

        self._sink.put(encode, 100 * len(new))

    def model(self, step: int, model: Model) -> None:
        """Write the model, unless it is the same as the last time."""
        written, self._model = self._model, model
        if model is written or model == written:
            return
        self._model_step = step = max(step, self._model_step + 1)
        now = time.time()
        self._sink.put(lambda: [summaries.event(step, now, encode_model(model))], essential="model")

    def stretch(self, step: int, stretch: Stretch) -> None:
        event = stretches.encode(stretch, step)
        self._sink.put(lambda: [event], len(event))

    def findings(self, step: int, markdown: str) -> None:
        """Write all the findings so far to the Text tab."""
        self._findings_step = step = max(step, self._findings_step + 1)
        entry = summaries.text(text.TAG, markdown)
        event = summaries.event(step, time.time(), entry)
        self._sink.put(lambda: [event], len(event))

    def graph(self, step: int, encode: Callable[[], bytes]) -> None:
        """Write the run's one graph, unless it has been written."""
        if not self._has_graph:
            self._has_graph = True
            self._sink.put(lambda: [summaries.graph_event(step, encode())], essential="graph")

    def is_new(self, table: Table) -> bool:
        """Whether it follows the last table, as a step's sample does that step's final weights."""
        return (table.step, not table.facts.final) > self._position

    def sample(self, table: Table, measured: Array) -> dict[str, float]:
        """Returns the scalars that it has logged beside the table."""
        self._position = (table.step, not table.facts.final)
        tags: Sequence[str] = table.index.tags
        if self._final and self._final.step == table.step:
            # A second fit starts from the weights that ended the first.
            written = set(self._final.index.tags)
            fresh = [row for row, tag in enumerate(tags) if tag not in written]
            tags, measured = [tags[row] for row in fresh], measured[fresh]
        self._final = table if table.facts.final else None

        def encode() -> list[bytes]:
            return [
                summaries.event(table.step, table.wall_time, encode_table(table)),
                histograms.sample_event(table.step, table.wall_time, tags, measured),
            ]

        self._sink.put(encode, measured.nbytes + table.rows.nbytes)
        self.scalars(table.step, scalars := self.scalars_of(table), once=True)
        return scalars

    def scalars_of(self, table: Table) -> dict[str, float]:
        facts, rows_of = table.facts, table.index.rows_of
        weights, updates = table.rows[rows_of["weights"]], table.rows[rows_of["updates"]]
        trained_norm = total_norm(table.rows[_updated_weights(table.index)])
        ours = {
            "learning_rate": facts.learning_rate,
            "gradient_norm": None if facts.skipped else facts.gradient_norm,
            "weight_norm": total_norm(weights) if len(weights) else None,
            "update_ratio": total_norm(updates) / trained_norm if trained_norm else None,
        }
        values = {f"layerboard/{name}": value for name, value in ours.items() if value is not None}
        if self._layer_scalars:
            rows = table.rows
            norms = np.where(rows["nan"], np.nan, np.where(rows["inf"], np.inf, rows["norm"]))
            values |= zip((f"{tag}/norm" for tag in table.index.tags), norms.tolist(), strict=True)
        return values

    def _not_repeated(self, step: int, values: Mapping[str, float]) -> dict[str, float]:
        new, steps = {}, self._steps
        for tag, value in values.items():
            if step > steps.get(tag, -1):
                new[tag], steps[tag] = value, step
        return new


@lru_cache(maxsize=8)
def _updated_weights(index: Index) -> list[int]:
    """The rows of the weights that have an update, which frozen ones do not."""
    tags, suffix = set(index.tags), KINDS["updates"].suffix
    return [row for row in index.rows_of["weights"] if index.tags[row] + suffix in tags]
