"""The three questions that the page asks about a run: its overview, one measure, and one layer."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from layerboard.diagnosis.finding import Finding
from layerboard.events.histograms import Batch
from layerboard.events.table import Table
from layerboard.layers import Layer
from layerboard.viewer.distributions import tensors_by_layer, widest_steps
from layerboard.viewer.loss import Loss, thinned
from layerboard.viewer.measures import MEASURES, measure_map

Payload = dict[str, Any]

_MOST_STEPS = 500
# Where each rule's fault shows, best first.
_MEASURES_OF_RULE: dict[str, tuple[str, ...]] = {
    "non-finite": ("weights", "activations", "gradients", "updates"),
    "exploding": ("gradients", "activations"),
    "dead-units": ("dead", "activations"),
    "saturation": ("activations",),
    "updates-too-large": ("updates",),
    "updates-too-small": ("updates",),
    "not-updated": ("updates",),
    "identical-units": ("weights", "activations"),
}
# These name the tensor that shows it.
_RULES_OF_ANY_KIND = ("non-finite", "exploding", "precision")


@dataclass(frozen=True)
class Views:
    """A run as it stood at one moment."""

    described: Sequence[Layer]
    samples: Sequence[Table]
    loss: Loss | None
    skipped: Sequence[str]
    histograms_at: Callable[[int], Iterable[Batch]] = lambda step: ()

    @cached_property
    def tables(self) -> list[Table]:
        """One table per step: a second fit's sample stands in for the first one's final weights."""
        return list({table.step: table for table in self.samples}.values())

    @cached_property
    def layers(self) -> list[Layer]:
        """The described layers, and then any that only the tables name."""
        layers = {layer.name: layer for layer in self.described}
        for index in dict.fromkeys(table.index for table in self.tables):
            for name in dict.fromkeys(key.layer for key in index.keys if key.layer not in layers):
                layers[name] = Layer(name, "")
        return list(layers.values())

    def overview(self, findings: Sequence[Finding], judged: int | None = None) -> Payload:
        """`judged` is how many of the samples the findings cover, if not all."""
        latest = self.samples[-1].wall_time if self.samples else 0
        return {
            # Changes whenever the answers to the other two questions do.
            "version": f"{len(self.samples)} {latest}",
            "samples": len(self.samples),
            "judged": len(self.samples) if judged is None else judged,
            "types": [[layer.name, layer.type] for layer in self.layers],
            "overflows": [table.step for table in self.tables if table.facts.skipped],
            "loss": self._thinned_loss,
            "findings": [self._finding(finding) for finding in findings],
            "skipped": list(self.skipped),
        }

    def measure(self, name: str) -> Payload:
        return measure_map(MEASURES[name], self.layers, self.tables)._asdict()

    def details(
        self, names: Collection[str], findings: Sequence[Finding], most_histograms: int
    ) -> dict[str, Payload]:
        """Each named layer in full, at as many steps as `most_histograms` in all allow."""
        notable = {finding.step for finding in findings}
        if len(names) == 1:
            notable |= widest_steps(*names, self.tables)
        tensors = tensors_by_layer(names, self._some(notable, most_histograms), self.histograms_at)
        curves: dict[str, Payload] = {name: {} for name in names}
        for key, measure in MEASURES.items():
            layers, steps, values = measure_map(measure, self.layers, self.tables, only=names)
            for name, row in zip(layers, values, strict=True):
                curves[name][key] = {"steps": steps, "values": row}
        return {
            layer.name: {
                "layer": layer.as_json() | {"parameter_count": layer.parameter_count},
                "curves": curves[layer.name],
                "tensors": tensors.get(layer.name, []),
            }
            for layer in self.layers
            if layer.name in names
        }

    @cached_property
    def _thinned_loss(self) -> Payload | None:
        steps = np.array([table.step for table in self.tables], np.int64)
        return thinned(self.loss, steps)._asdict() if self.loss else None

    def _some(self, notable: Collection[int], most_histograms: int) -> list[Table]:
        """Tables from the first to the last, evenly spread, and those of the notable steps."""
        rows = max((len(table.rows) for table in self.tables), default=1)
        count = min(max(most_histograms // max(rows, 1), 4), _MOST_STEPS)
        trained = sum(not table.facts.final for table in self.tables[-2:])
        # The last full sample counts as an end too, when only the final weights follow it.
        ends = range(len(self.tables) - 3 + trained, len(self.tables))
        chosen = {*np.linspace(0, len(self.tables) - 1, count).round().astype(int).tolist(), *ends}
        return [t for at, t in enumerate(self.tables) if at in chosen or t.step in notable]

    def _finding(self, finding: Finding) -> Payload:
        shown = ("rule", "severity", "layer", "step", "cleared_step", "message", "advice")
        return {name: getattr(finding, name) for name in shown} | {
            "measure": self._measure_showing(finding)
        }

    def _measure_showing(self, finding: Finding) -> str:
        """The first of the rule's measures that this layer has, or in which it is not finite."""
        tables = [table for table in self.tables if table.step >= finding.step][:1]
        candidates = _MEASURES_OF_RULE.get(finding.rule, ("gradients",))
        if finding.rule in _RULES_OF_ANY_KIND and (tag := finding.evidence.get("tensor")):
            keys = (key for table in tables for key in table.index.keys)
            candidates = (*(key.kind for key in keys if key.tag == tag), *candidates)
        for key in candidates:
            values = measure_map(MEASURES[key], self.layers, tables, only=[finding.layer]).values
            if np.isinf(values).any() if finding.rule == "non-finite" else values.size:
                return key
        return "non-finite" if finding.rule == "non-finite" else candidates[0]


def catalogue(runs: Sequence[str], first: str | None, logdir: str) -> Payload:
    """What there is to choose from. `first` is the run to open."""
    measures = [
        {"key": key, **{f: getattr(measure, f) for f in ("title", "scale", "meaning", "missing")}}
        for key, measure in MEASURES.items()
    ]
    return {"runs": list(runs), "first": first, "logdir": logdir, "measures": measures}
