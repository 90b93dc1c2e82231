"""What a rule is made of: a `Rule` has `Check`s, each of which looks for a `Symptom`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from layerboard.diagnosis.snapshot import Past, Snapshot, State
from layerboard.model.arrays import Array

# In `causes` or `caused_by`, it matches every rule, in a group or not.
ANY_RULE = "any rule"


class Group:
    """Groups of rules. A relation that names a group also holds for rules that join it later."""

    DIVERGENCE = "divergence"  # values or updates are too large
    UNIT_FAULTS = "unit faults"  # a layer's units carry no information
    WEAK_SIGNAL = "weak signal"  # gradients or updates are too small, or missing
    ALL = (DIVERGENCE, UNIT_FAULTS, WEAK_SIGNAL)


class Explanation(NamedTuple):
    """The `message`, `advice` and `evidence` of a finding."""

    message: str
    advice: str
    evidence: dict[str, Any]


class Symptom(NamedTuple):
    """A fault as it shows in one sample. If it lasts and has no other cause, it is a finding."""

    # The positions of the layers that show it, the likeliest cause first. For a fault of the whole
    # model, such as one in the loss curve, it is `now.network.whole_model`.
    layers: Array
    # Takes an index into `layers`. It is called only for a finding, which most symptoms never are.
    explain: Callable[[int], Explanation]
    # For how many samples in a row it must show, and over how many steps.
    samples: int = 1
    steps: int = 0
    # Which of `layers` meet the check's own further demands for evidence.
    proven: Array | bool = True
    # Layers that are back within the limit, but too near it for their finding to clear.
    lingering: Array = np.zeros(0, int)
    # For an event between samples: its first step, and its last if it has passed without harm.
    began: int | None = None
    passed: int | None = None

    @classmethod
    def of(cls, layers: Array, words: Explanation, samples: int = 1, **rest: Any) -> "Symptom":
        """For a check whose words are cheap, and the same for each layer."""
        return cls(layers, lambda _: words._replace(evidence=dict(words.evidence)), samples, **rest)

    @classmethod
    def lingering_in(cls, layers: Array) -> "Symptom":
        """No symptom, but no reason for a finding to clear either."""
        return cls.of(layers[:0], Explanation("", "", {}), lingering=layers)


@dataclass(eq=False)
class Check:
    """One way in which a rule's fault shows, and how that relates to other faults."""

    # Returns what the sample shows, or None if it is far from any limit.
    judge: Callable[[Snapshot, Past], Symptom | None]
    # Of two symptoms that begin at the same step, the lower number is taken for the cause.
    priority: int
    # The rules or groups whose symptoms it can cause, and those that can cause its own. A symptom
    # with a cause is listed in the cause's finding, and gets none of its own.
    causes: Collection[str] = ()
    caused_by: Collection[str] = ()
    # Its symptom asks for the next sample sooner, which counts towards `Symptom.samples`. It suits
    # one that does not come and go with the batch or with the phase of the loop.
    follows_up: bool = False
    # It affects only the layers that feed, or are fed by, the one that has it.
    is_local: bool = False
    # Its effects outlast it and may end in NaN, so its finding comes first and lasts as they do.
    damages_weights: bool = False
    # It shows only that something is missing, so any other symptom is preferred as the cause.
    blame_last: bool = False
    # It also runs on a first sample whose forward pass overflows, to say what led there.
    explains_overflow: bool = False
    # It is a mistake in the set-up, so its finding comes first. Even if its symptom is not
    # `proven`, it is reported as soon as one that it causes would be.
    is_setup: bool = False
    # It also runs on the final weights, and is then reported at once.
    runs_at_end: bool = False
    rule: "Rule" = field(init=False, repr=False)

    def explains(self, effect: "Check") -> bool:
        """Whether either check declares that this one's symptom can cause that of `effect`."""
        is_cause = not effect.rule.labels.isdisjoint(self.causes)
        return is_cause or not self.rule.labels.isdisjoint(effect.caused_by)


@dataclass(eq=False)
class Rule:
    """One kind of fault. Each module in `rules` defines one, as `RULE`."""

    name: str
    checks: Sequence[Check]
    # Other rules' checks that cause this `Group` are taken to cause this rule too.
    group: str | None = None
    # The viewer's measure that shows the fault: a key of `viewer.measures.MEASURES`.
    measure: str = "gradients"
    # For a fault of the loss, the data or the loop, its place in the viewer's Training panel: one
    # of `viewer.training.SECTIONS`.
    section: str | None = None
    # What it remembers between samples. Its checks get it with `past.state(TheClass)`.
    state: type[State] | None = None
    severity: str = "warning"

    def __post_init__(self) -> None:
        # The names by which `causes` and `caused_by` can refer to it.
        self.labels = {self.name, self.group, ANY_RULE}
        for check in self.checks:
            check.rule = self


def figure(value: float) -> float:
    """A number as evidence: three significant digits, and finite, so that it is valid JSON."""
    return float(f"{np.clip(np.nan_to_num(value), -1e308, 1e308):.3g}")
