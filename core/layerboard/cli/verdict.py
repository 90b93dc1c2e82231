"""What `layerboard check` concludes about one run."""

from dataclasses import dataclass

from layerboard.diagnosis.finding import Finding


@dataclass(frozen=True)
class Verdict:
    """What is said about one run. `--json` prints these fields."""

    path: str
    status: str
    layers: int
    samples: int
    last_step: int | None
    findings: list[Finding]
    # A sentence for each rule that failed, and each part that could not be read or is hidden.
    skipped: list[str]
    # What is ordinary but worth knowing, such as a resume that replaces steps.
    notes: list[str]
    # Those of its hyperparameters that differ between the runs checked.
    hparams: dict[str, bool | float | str]
