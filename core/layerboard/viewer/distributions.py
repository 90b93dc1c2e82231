"""The histograms and statistics of some layers' tensors, over time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from layerboard.format.histograms import Batch
from layerboard.model.arrays import Array
from layerboard.model.kinds import KINDS, SCALED_KINDS
from layerboard.model.tables import STORED_ROW, Index, Key, Table
from layerboard.stats.reading import BUCKETS

_STATISTICS = ("min", "max", "mean", "std", "nan", "inf")


def tensors_by_layer(
    layers: Collection[str],
    tables: Sequence[Table],
    histograms_at: Callable[[int], Iterable[Batch]],
) -> dict[str, list[dict[str, Any]]]:
    """Each tensor's series. `edges` and `counts` have a row per step, padded with empty buckets."""
    wanted = {index: _rows_of(layers, index) for index in {table.index for table in tables}}
    tags = {key.tag for rows in wanted.values() for _, key in rows}
    series: dict[Key, _Series] = defaultdict(_Series)
    for table in tables:
        stored = {
            tag: (batch, row)
            for batch in histograms_at(table.step)
            for row, tag in enumerate(batch.tags)
            if tag in tags
        }
        for row, key in wanted[table.index]:
            if not (table.facts.skipped and key.kind in SCALED_KINDS):
                buckets = Batch.buckets(*stored[key.tag]) if key.tag in stored else None
                series[key].add(table.step, table.rows[row], buckets)
    by_layer = defaultdict(list)
    for key in (key for kind in KINDS for key in series if key.kind == kind):
        name = key.tag.removeprefix(f"{key.layer}/")
        by_layer[key.layer].append({"name": name, "kind": key.kind, **series[key].packed()})
    return by_layer


def tokens_by_expert(layer: str, tables: Sequence[Table]) -> list[dict[str, Any]]:
    """How a mixture has shared out its tokens, at each step."""
    counts = ((table.step, table.facts.expert_tokens.get(layer)) for table in tables)
    return [{"step": step, "tokens": tokens} for step, tokens in counts if tokens]


def widest_steps(layer: str, tables: Sequence[Table]) -> set[int]:
    """For each of a layer's tensors, the step of its largest value, and of its first NaN."""
    wanted = {index: _rows_of([layer], index) for index in {table.index for table in tables}}
    widest: dict[Key, tuple[float, int]] = {}
    spoiled: dict[Key, int] = {}
    for table in tables:
        for row, key in wanted[table.index]:
            stats = table.rows[row]
            if (reach := max(-stats["min"], stats["max"])) > widest.get(key, (-1, 0))[0]:
                widest[key] = reach, table.step
            if stats["nan"] or stats["inf"]:
                spoiled.setdefault(key, table.step)
    return {step for _, step in widest.values()} | set(spoiled.values())


def _rows_of(layers: Collection[str], index: Index) -> list[tuple[int, Key]]:
    return [(row, key) for row, key in enumerate(index.keys) if key.layer in layers]


class _Series:
    def __init__(self) -> None:
        self._steps: list[int] = []
        self._rows: list[bytes] = []
        self._buckets: list[Array | None] = []

    def add(self, step: int, row: Array, buckets: Array | None) -> None:
        self._steps.append(step)
        self._rows.append(row.tobytes())
        self._buckets.append(buckets)

    def packed(self) -> dict[str, Any]:
        edges = np.full((len(self._steps), BUCKETS + 1), np.nan)
        counts = np.zeros((len(self._steps), BUCKETS))
        for at, buckets in enumerate(self._buckets):
            if buckets is not None:
                used = len(buckets)
                edges[at, :used], edges[at, used:] = buckets[:, 0], buckets[-1, 1]
                counts[at, :used] = buckets[:, 2]
        rows = np.frombuffer(b"".join(self._rows), STORED_ROW)
        return {
            "steps": np.array(self._steps),
            "edges": edges,
            "counts": counts,
            "replayed": bool(rows["replayed"].any()),
            "sampled": bool(rows["sampled"].any()),
            **{name: rows[name] for name in _STATISTICS},
        }
