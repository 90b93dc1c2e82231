"""Findings as text: for the console, and for TensorBoard's Text tab, too narrow for a table."""

import re
import shlex
from collections.abc import Sequence

from layerboard.diagnosis.finding import Finding, timing

TAG = "layerboard/findings"
_MARKUP = re.compile(r"[\\`*_\[\]<>&|#~\x00-\x1f]|^[^A-Za-z]")


def as_lines(finding: Finding, logdir: str) -> list[str]:
    return [
        f"{finding.rule} in {finding.label} {timing(finding)}",
        _with_consequences(finding),
        f"Try: {finding.advice}",
        f"To look: layerboard show {shlex.quote(logdir)}",
    ]


def as_markdown(findings: Sequence[Finding]) -> str:
    return "\n\n".join(map(_paragraph, findings))


def consequences_of(finding: Finding) -> str:
    """A sentence, or nothing."""
    rules = finding.evidence.get("consequences")
    return f"It led to: {', '.join(rules)}." if rules else ""


def _with_consequences(finding: Finding) -> str:
    return f"{finding.message} {consequences_of(finding)}".rstrip()


def _paragraph(finding: Finding) -> str:
    cleared = "" if finding.cleared_step is None else f", cleared at step {finding.cleared_step}"
    return (
        f"**{finding.severity}: {finding.rule}** in **{_escaped(finding.label)}** "
        f"{timing(finding)}{cleared}  \n{_escaped(_with_consequences(finding))}  \n"
        f"*{_escaped(finding.advice)}*"
    )


def _escaped(text: str) -> str:
    # Entities, unlike backslashes, work for every character.
    return _MARKUP.sub(lambda found: f"&#{max(ord(found[0]), 32)};", text)
