"""Findings as an entry in TensorBoard's Text tab."""

import re
from collections.abc import Sequence

from layerboard.diagnosis.finding import Finding

TAG = "layerboard/findings"
_MARKUP = re.compile(r"[\\`*_\[\]<>&|#~\x00-\x1f]")


def as_markdown(findings: Sequence[Finding]) -> str:
    rows = [("Severity", "Rule", "Layer", "Step", "What is wrong", "What to try"), ("---",) * 6]
    for each in findings:
        cleared = "" if each.cleared_step is None else f" (cleared at {each.cleared_step})"
        step = f"{each.step}{cleared}"
        rows.append((each.severity, each.rule, each.layer, step, each.message, each.advice))
    return "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in rows)


def _escaped(text: str) -> str:
    # Entities, unlike backslashes, work for every character and keep a table's cells apart.
    return _MARKUP.sub(lambda found: f"&#{max(ord(found[0]), 32)};", text)
