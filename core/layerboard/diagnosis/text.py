"""Findings as an entry in TensorBoard's Text tab, which is too narrow for a table."""

import re
from collections.abc import Sequence

from layerboard.diagnosis.finding import Finding

TAG = "layerboard/findings"
_MARKUP = re.compile(r"[\\`*_\[\]<>&|#~\x00-\x1f]|^[^A-Za-z]")


def as_markdown(findings: Sequence[Finding]) -> str:
    return "\n\n".join(map(_paragraph, findings))


def _paragraph(finding: Finding) -> str:
    cleared = "" if finding.cleared_step is None else f", cleared at step {finding.cleared_step}"
    return (
        f"**{finding.severity}: {finding.rule}** in **{_escaped(finding.layer)}** at step "
        f"{finding.step}{cleared}  \n{_escaped(finding.message)}  \n*{_escaped(finding.advice)}*"
    )


def _escaped(text: str) -> str:
    # Entities, unlike backslashes, work for every character.
    return _MARKUP.sub(lambda found: f"&#{max(ord(found[0]), 32)};", text)
