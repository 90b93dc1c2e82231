"""Finds a jump in the training loss, and says what moved first and whether the loss recovered.

Example: a scheduler's bug sets a rate that is 100 times too high for three steps. The finding is:

    loss-spike in (root) at step 205, first seen at step 141: The loss jumped from 3.1 to 10.1. The
    learning rate moved first, from 0.003 to 0.3 at step 140. After 64 steps the loss is still 3.7.
"""

from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from layerboard.diagnosis.rule import Check, Explanation, Group, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot
from layerboard.diagnosis.spikes import Spike, Spikes
from layerboard.model.layers import ROOT
from layerboard.model.tables import Table

# A tensor has moved if its root mean square has changed by this factor.
MOVED = 1.5
_MOST_NAMED = 3

_ADVICE = {
    "rate": "Check the schedule at that step, and that a resume restores the scheduler's state. If "
    "the rise is meant, make it gradual. If harm remains, go back to an earlier checkpoint.",
    "data": "Look at the batches from that step on, for corrupt or unshuffled examples. If the "
    "data or the loss was meant to change there, ignore this rule.",
    "layers": "Clip the gradient's norm, or lower the learning rate or Adam's beta2. If the loss "
    "stays high, go back to a checkpoint from before that step.",
}


def loss_spike(now: Snapshot, past: Past, after_rate: bool) -> Symptom | None:
    """The finding waits until it is known whether the spike has done harm."""
    spikes = past.final_state(Spikes, now)
    spike = spikes.open
    is_known = bool(spike and (now.facts.final or spike.has_lasted))
    # Until then a new rate is only suspected, so that any damage in the layers is blamed on it.
    if not is_known and (spikes.ended or not (spike and spike.has_new_rate)):
        spike, is_known = spikes.ended, True
    if spike is None or (spike.rate is not None) != after_rate:
        return None
    cause, moved, evidence = _what_moved_first(spike)
    if spike.recovered is None:
        steps, loss = spike.last_step - spike.step, fmean(spike.recent)
        outcome = f"After {steps:,} steps the loss is still {loss:.3g}."
    else:
        outcome = f"The loss had recovered by step {spike.recovered:,}."
    evidence |= {"moved_first": cause, "peak": figure(spike.peak), "expected": figure(spike.level)}
    words = Explanation(
        f"The loss jumped from {spike.level:.3g} to {spike.peak:.3g}, beginning at step "
        f"{spike.step:,}. {moved} {outcome}",
        _ADVICE[cause],
        evidence | {"recovered_step": spike.recovered},
    )
    layers = now.network.at(evidence.get("layers", [ROOT])[0])
    passed = None if spike is spikes.open else spike.recovered or spike.last_step
    return Symptom.of(layers, words, began=spike.step, passed=passed, proven=is_known)


def _what_moved_first(spike: Spike) -> tuple[str, str, dict[str, Any]]:
    """The cause, a sentence on it, and its evidence."""
    if rate := spike.rate:
        sentence = (
            f"The learning rate moved first, from {rate.before:.3g} to {rate.after:.3g} at step "
            f"{rate.step:,}."
        )
        return "rate", sentence, {"learning_rate": figure(rate.after), "rate_step": rate.step}
    calm, during, norm = spike.calm, spike.during, spike.norm
    if calm and during and (data := _changes(calm, during, ("data",), 2 * MOVED)):
        return "data", f"The data moved first: {_sentence(data[0], calm, during)}", {}
    if norm is None and spike.high_steps == 1 and spike.recovered is not None:
        return "data", "The data moved first: only that step's batch had a high loss.", {}
    sentence = ""
    if norm:
        sentence = (
            f"The gradient's norm rose first, from {norm.before:.3g} to {norm.after:.3g} at step "
            f"{norm.step:,}. "
        )
    if calm and during and (grown := _changes(calm, during, ("weights", "activations"), MOVED)):
        layers = list(dict.fromkeys(each.layer for each in grown))[:_MOST_NAMED]
        sentence += f"The layers that moved most are {', '.join(layers)}: "
        return "layers", sentence + _sentence(grown[0], calm, during), {"layers": layers}
    if norm or not (calm and during):
        return "layers", sentence.strip() or "No sample shows what moved first.", {}
    return "data", "Neither the rate nor any layer moved much, which points to the data.", {}


class Change(NamedTuple):
    factor: float
    tag: str
    layer: str
    before: float
    after: float


def _changes(calm: Table, during: Table, kinds: tuple[str, ...], least: float) -> list[Change]:
    """The tensors that have moved, the most first. Biases begin at zero, so they are left out."""
    before, after = (_sizes(table, kinds) for table in (calm, during))
    changes = [
        Change(max(new / old, old / new), key.tag, key.layer, old, new)
        for key, new in after.items()
        if (old := before.get(key)) and new and key.tensor != "biases"
    ]
    return sorted((each for each in changes if each.factor >= least), reverse=True)


def _sizes(table: Table, kinds: tuple[str, ...]) -> dict[Any, float]:
    sizes = (table.rows["norm"] / table.rows["count"] ** 0.5).tolist()
    return {
        key: size for key, size in zip(table.index.keys, sizes, strict=True) if key.kind in kinds
    }


def _sentence(change: Change, calm: Table, during: Table) -> str:
    return (
        f"the root mean square of {change.tag} was {change.before:.3g} at step {calm.step:,} and "
        f"{change.after:.3g} at step {during.step:,}."
    )


CHECKS = [
    Check(
        partial(loss_spike, after_rate=True),
        priority=92,
        causes=[Group.UNIT_FAULTS, Group.WEAK_SIGNAL, "attention-collapse", "idle-experts"],
        damages_weights=True,
        runs_at_end=True,
    ),
    Check(
        partial(loss_spike, after_rate=False),
        priority=180,
        caused_by=[Group.UNIT_FAULTS],
        runs_at_end=True,
    ),
]
RULE = Rule("loss-spike", CHECKS, measure="activations", section="loss", state=Spikes)
