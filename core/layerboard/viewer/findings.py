"""A finding as the page shows it: its words, its numbers, and the place that it leads to."""

from collections.abc import Iterable
from typing import Any

from layerboard.diagnosis.finding import Finding
from layerboard.diagnosis.rules import BY_NAME
from layerboard.model.layers import ROOT
from layerboard.model.setup import DATA
from layerboard.model.tables import Index
from layerboard.viewer.measures import MEASURES

# The finding's own words already say these.
_SAID = ("consequences", "also_in", "since_step", "sampled_step")
_MOVED_FIRST = {"rate": "learning_rate", "data": "data"}


def presented(finding: Finding, indexes: Iterable[Index]) -> dict[str, Any]:
    evidence = finding.evidence
    return vars(finding) | {
        "evidence": [
            [name.replace("_", " "), _as_text(value)]
            for name, value in evidence.items()
            if name not in _SAID and value is not None
        ],
        "consequences": evidence.get("consequences", []),
        "also_in": evidence.get("also_in", []),
        "measure": _measure_showing(finding, indexes),
        "section": _section_showing(finding),
    }


def spikes_in(findings: Iterable[Finding]) -> dict[int, int]:
    """The first and last step of each."""
    spikes = (each for each in findings if each.rule == "loss-spike")
    return {
        each.since_step or 0: each.evidence.get("recovered_step") or each.step for each in spikes
    }


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_as_text, value))})"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _measure_showing(finding: Finding, indexes: Iterable[Index]) -> str:
    evidence = finding.evidence
    if finding.rule == "non-finite":
        keys = (key for index in indexes for key in index.keys)
        kinds = (key.kind for key in keys if key.tag == evidence.get("tensor"))
        return next((kind for kind in kinds if kind in MEASURES), "non-finite")
    if evidence.get("phase") == "forward":
        return "activations"
    return BY_NAME[finding.rule].measure


def _section_showing(finding: Finding) -> str | None:
    """The part of the Training panel that has the evidence. None if the layer's panel has it."""
    if finding.rule == "loss-spike":
        return _MOVED_FIRST.get(finding.evidence.get("moved_first", ""), "loss")
    return BY_NAME[finding.rule].section or {DATA: "data", ROOT: "loss"}.get(finding.layer)
