"""What the page asks about a run: its overview, one measure, one layer, and its training."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from layerboard.diagnosis.finding import Finding
from layerboard.format.histograms import Batch
from layerboard.model.arrays import Array
from layerboard.model.layers import Layer
from layerboard.model.setup import DATA
from layerboard.model.tables import Index, Table
from layerboard.viewer import training
from layerboard.viewer.distributions import tensors_by_layer, tokens_by_expert, widest_steps
from layerboard.viewer.findings import presented, spikes_in
from layerboard.viewer.loss import Loss, peaks, thinned
from layerboard.viewer.measures import MEASURES, Map, Measure, measure_map, measures_in

Payload = dict[str, Any]

_MOST_STEPS = 500


@dataclass(frozen=True, eq=False)
class Views:
    """A run as it stood at one moment."""

    described: Sequence[Layer]
    samples: Sequence[Table]
    loss: Loss | None
    damage: Sequence[str]
    histograms_at: Callable[[int], Iterable[Batch]] = lambda step: ()
    # The other scalars that the Training panel shows.
    curves: Sequence[Loss] = ()
    _maps: dict[str, Map] = field(default_factory=dict, init=False)

    @cached_property
    def tables(self) -> list[Table]:
        """One table per step: a second fit's sample stands in for the first one's final weights."""
        return list({table.step: table for table in self.samples}.values())

    @cached_property
    def layers(self) -> list[Layer]:
        """The batch, the described layers, and then any that only the tables name."""
        layers = {layer.name: layer for layer in self.described}
        for index in self._indexes:
            for name in dict.fromkeys(key.layer for key in index.keys if key.layer not in layers):
                layers[name] = Layer(name, "")
        return sorted(layers.values(), key=lambda layer: layer.name != DATA)

    @cached_property
    def measures(self) -> dict[str, Measure]:
        return measures_in(self._indexes)

    def overview(
        self,
        findings: Sequence[Finding],
        unjudged: int = 0,
        spikes: Mapping[int, int] | None = None,
    ) -> Payload:
        """`unjudged` is how many of the samples the findings do not cover yet."""
        latest = self.samples[-1].wall_time if self.samples else 0
        # A spike after the last sample is known only by its finding.
        spans = spikes_in(findings) | dict(spikes or {})
        return {
            # Changes whenever the answers about a measure or a layer do.
            "version": f"{len(self.samples)} {latest} {sorted({f.step for f in findings})}",
            # The training's also changes between samples, as its curves grow.
            "curves_version": [len(each.steps) for each in (self.loss, *self.curves) if each],
            "has_statistics": bool(self.samples),
            "samples": sum(not table.facts.final for table in self.samples),
            "unjudged": unjudged,
            "types": [[layer.name, layer.type] for layer in self.layers],
            "disconnected": self._disconnected,
            "measures": [each.described(key) for key, each in self.measures.items() if each.needs],
            "overflows": [table.step for table in self.tables if table.facts.skipped],
            "clipped": any(table.facts.clipping == "after" for table in self.tables),
            "loss": self._thinned_loss,
            "spikes": peaks(self.loss, spans) if self.loss else [],
            "findings": [self._finding(finding) for finding in findings],
            "damage": list(self.damage),
        }

    def measure(self, name: str) -> Payload:
        """The map of a measure that the run lacks has steps, but no layers."""
        if name not in self.measures:
            steps = self.measure("gradients")["steps"]
            return Map([], steps, np.zeros((0, len(steps))))._asdict()
        if name not in self._maps:
            self._maps[name] = measure_map(self.measures[name], self.layers, self.tables)
        return self._maps[name]._asdict()

    def details(
        self,
        names: Collection[str],
        findings: Sequence[Finding],
        most_histograms: int,
        with_curves: bool = True,
    ) -> dict[str, Payload]:
        """Each named layer in full, at as many steps as `most_histograms` in all allow."""
        notable = {finding.step for finding in findings}
        if len(names) == 1:  # those of many layers together would be every step
            notable |= widest_steps(next(iter(names)), self.tables)
        tables = self._some(notable, most_histograms)
        tensors = tensors_by_layer(names, tables, self.histograms_at)
        curves = self._curves(names) if with_curves else {}
        return {
            layer.name: {
                "layer": asdict(layer) | {"parameter_count": layer.parameter_count},
                "curves": curves.get(layer.name),
                "tensors": tensors.get(layer.name, []),
                "experts": tokens_by_expert(layer.name, tables),
            }
            for layer in self.layers
            if layer.name in names
        }

    def training(self, findings: Sequence[Finding], most_histograms: int, points: int) -> Payload:
        """What lies around the layers. A curve is thinned to about so many `points`."""
        tables = self._some({finding.step for finding in findings}, most_histograms)
        curves = training.curves_by_section(self.loss, self.curves, self.tables)
        return {
            "curves": {
                section: [thinned(each, self._steps, points // 2)._asdict() for each in own]
                for section, own in curves.items()
            },
            "facts": [training.facts_of(table) for table in tables if not table.facts.final],
        }

    def _curves(self, names: Collection[str]) -> dict[str, Payload]:
        curves: dict[str, Payload] = {name: {} for name in names}
        for key, measure in self.measures.items():
            layers, steps, values = measure_map(measure, self.layers, self.tables, only=names)
            for name, row in zip(layers, values, strict=True):
                curves[name][key] = {"steps": steps, "values": row}
        return curves

    @cached_property
    def _indexes(self) -> list[Index]:
        return list(dict.fromkeys(table.index for table in self.tables))

    @cached_property
    def _disconnected(self) -> list[str]:
        """The layers with a trainable parameter that has been without a gradient."""
        tags = {tag for table in self.tables for tag in table.facts.disconnected}
        return [each.name for each in self.layers if any(p.tag in tags for p in each.parameters)]

    @cached_property
    def _steps(self) -> Array:
        return np.array([table.step for table in self.tables], np.int64)

    @cached_property
    def _thinned_loss(self) -> Payload | None:
        return thinned(self.loss, self._steps)._asdict() if self.loss else None

    def _some(self, notable: Collection[int], most_histograms: int) -> list[Table]:
        """Tables from the first to the last, evenly spread, and those of the notable steps."""
        rows = max((len(table.rows) for table in self.tables), default=1)
        count = min(max(most_histograms // max(rows, 1), 4), _MOST_STEPS)
        last = len(self.tables) - 1
        # The last table may hold only the final weights, so the one before it counts as an end too.
        chosen = {*np.linspace(0, last, count).round().astype(int).tolist(), last - 1}
        steps = set(map(self._sampled_from, notable))
        return [each for at, each in enumerate(self.tables) if at in chosen or each.step in steps]

    def _sampled_from(self, step: int) -> int:
        """The first sampled step from this one on: a NaN in the loss is sampled only afterwards."""
        return next((table.step for table in self.tables if table.step >= step), step)

    def _finding(self, finding: Finding) -> Payload:
        # A spike is reported long after the step that shows it.
        step = finding.since_step if finding.rule == "loss-spike" else None
        sampled_step = self._sampled_from(finding.step if step is None else step)
        return presented(finding, self._indexes) | {"sampled_step": sampled_step}


def catalogue(runs: Sequence[str], first: str | None, logdir: str) -> Payload:
    """What there is to choose from in every run. `first` is the likeliest run to be wanted."""
    measures = [each.described(key) for key, each in MEASURES.items() if not each.needs]
    return {"runs": list(runs), "first": first, "logdir": logdir, "measures": measures}
