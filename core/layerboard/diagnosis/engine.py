"""Runs the rules over a run's samples, live or from its files."""

from collections.abc import Sequence

from layerboard.diagnosis.finding import Finding
from layerboard.events.table import Model, Table


class Diagnosis:
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def observe(self, model: Model, table: Table) -> list[Finding]:
        """Judge one more sample, and return the findings that are new."""
        return []


def diagnose(model: Model, tables: Sequence[Table]) -> list[Finding]:
    diagnosis = Diagnosis()
    for table in tables:
        diagnosis.observe(model, table)
    return diagnosis.findings
