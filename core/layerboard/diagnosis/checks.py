"""Every check that a sample goes through, and which faults bring which others with them."""

from collections.abc import Callable
from dataclasses import dataclass

from layerboard.diagnosis import flow_rules, precision_rules, unit_rules, update_rules
from layerboard.diagnosis.snapshot import Past, Snapshot
from layerboard.diagnosis.symptom import Symptom


@dataclass(frozen=True, eq=False)
class Check:
    """One way in which a rule can be broken."""

    rule: str
    judge: Callable[[Snapshot, Past], Symptom | None]
    # The rules whose symptoms may be no more than its consequences.
    explains: frozenset[str] = frozenset()
    # It reaches only the layers that feed, or are fed by, the one that has it.
    is_local: bool = False
    # It wrecks the weights: what follows from it outlasts it, and may end in NaN.
    is_violent: bool = False
    # It is a lack of signal, which is never the cause where something else can be.
    is_lack: bool = False


_STARVED = frozenset({"vanishing-gradients", "no-gradient", "updates-too-small", "precision"})
_STUCK = _STARVED | {"dead-units", "saturation", "identical-units"}
_WRECKED = _STUCK | {"exploding", "updates-too-large"}

INITIAL_GROWTH = Check("exploding", flow_rules.exploding_forward, _WRECKED, is_violent=True)
# Of two symptoms that begin at the same step, the one listed first is taken for the cause.
CHECKS = (
    Check("identical-units", unit_rules.identical_units, _STUCK | {"exploding"}, is_local=True),
    Check("identical-units", unit_rules.constant_weights, _STUCK | {"exploding"}, is_local=True),
    Check("precision", precision_rules.near_overflow, _WRECKED, is_violent=True),
    INITIAL_GROWTH,
    Check("saturation", unit_rules.saturation, _WRECKED - {"dead-units"}, is_local=True),
    Check("exploding", flow_rules.exploding_backward, _WRECKED, is_violent=True),
    Check("updates-too-large", update_rules.updates_too_large, _WRECKED, is_violent=True),
    Check("updates-too-large", update_rules.weights_jumped, _WRECKED, is_violent=True),
    Check("exploding", flow_rules.exploding_over_time, _WRECKED, is_violent=True),
    Check("dead-units", unit_rules.dead_units, _STUCK - {"saturation"}, is_local=True),
    Check("precision", precision_rules.gradients_underflow, _STARVED, is_lack=True),
    Check("vanishing-gradients", flow_rules.vanishing_gradients, _STARVED, is_lack=True),
    Check("no-gradient", flow_rules.no_gradient, frozenset({"updates-too-small"}), is_lack=True),
    Check("not-updated", update_rules.not_updated, frozenset({"updates-too-small"}), is_lack=True),
    Check(
        "precision",
        precision_rules.updates_rounded_away,
        frozenset({"updates-too-small"}),
        is_lack=True,
    ),
    Check("updates-too-small", update_rules.updates_too_small, is_lack=True),
)
