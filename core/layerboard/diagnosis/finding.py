"""What a diagnosis says."""

from dataclasses import dataclass
from typing import Any

# Each has a module in `rules`. The names are listed here so that `--help` need not load NumPy.
RULES = (
    "non-finite",
    "exploding",
    "vanishing-gradients",
    "dead-units",
    "saturation",
    "updates-too-large",
    "updates-too-small",
    "no-gradient",
    "not-updated",
    "identical-units",
    "precision",
    "output-mismatch",
    "target-mismatch",
    "data-scale",
    "batch-mixing",
    "stale-gradients",
    "wrong-mode",
    "unregistered-parameters",
    "learning-rate-collapse",
    "weight-decay",
    "not-learning",
    "overfitting",
    "attention-collapse",
    "idle-experts",
    "loss-spike",
)


@dataclass(frozen=True)
class Finding:
    """One fault, at the layer that causes it."""

    rule: str
    # "info", "warning" or "error".
    severity: str
    layer: str
    step: int
    # The numbers seen and the numbers expected.
    evidence: dict[str, Any]
    advice: str
    cleared_step: int | None = None
    # What is wrong, in one plain sentence.
    message: str = ""
    # The layer with its type and size, such as "2 (Linear 64→64)". By default, its name.
    label: str = ""
    # The first sampled step that showed it. By default `step`, at which it was confirmed.
    since_step: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", self.label or self.layer)
        if self.since_step is None:
            object.__setattr__(self, "since_step", self.step)

    def __str__(self) -> str:
        return f"{self.rule} in {self.label} {timing(self)}: {self.message} {self.advice}"


def timing(finding: Finding) -> str:
    """Such as "at step 312, first seen at step 300"."""
    since = (
        "" if finding.since_step == finding.step else f", first seen at step {finding.since_step}"
    )
    return f"at step {finding.step}{since}"
