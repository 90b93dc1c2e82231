"""Finds gradients that are not cleared after an update, so that each step adds to all before it.

Example: a loop has no `optimizer.zero_grad()`. The finding is:

    stale-gradients in (root) at step 2: The gradients of the last update were still there when this
    step's were added, so each update follows the sum of all gradients so far.
"""

from layerboard.diagnosis.rule import Check, Explanation, Group, Rule, Symptom
from layerboard.diagnosis.snapshot import Past, Snapshot

_WORDS = Explanation(
    "The gradients of the last update were still there when this step's were added, so each update "
    "follows the sum of all gradients so far.",
    "Call optimizer.zero_grad() once for each optimizer.step().",
    {"stale_gradients": True, "expected": False},
)


def stale_gradients(now: Snapshot, past: Past) -> Symptom | None:
    """Adding up micro-batches before an update is sound, and the adapter does not count it."""
    if now.facts.stale_gradients:
        return Symptom.of(now.network.whole_model, _WORDS, samples=2)
    # Gradients of zero, as in a model that has died, look as if they had been cleared.
    is_unknown = now.facts.stale_gradients is None or (now.gradients.norm == 0).any()
    return Symptom.lingering_in(now.network.whole_model) if is_unknown else None


CHECKS = [Check(stale_gradients, priority=4, causes=Group.ALL, is_setup=True)]
RULE = Rule("stale-gradients", CHECKS, section="gradient_norm")
