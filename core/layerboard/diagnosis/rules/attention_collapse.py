"""Finds attention whose logits have grown until each query sees one key.

Example: a small GPT is trained with AdamW at a rate of 0.03. The finding is:

    attention-collapse in h.0.attn at step 100: Its logits have grown from 0.0913 to 359, so that
    each query sees about one key of 16: the entropy is 0.18, where even attention would have 2.8.

Neither large logits nor sharp heads are a fault by themselves. Pretrained models have heads that
rest on one token, and the last layers of Pythia work well with logits of 100,000.

See Zhai et al., "Stabilizing Transformer Training by Preventing Attention Entropy Collapse" (2023).
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from layerboard.diagnosis.network import Network
from layerboard.diagnosis.rule import Check, Explanation, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot, State
from layerboard.model.arrays import Array
from layerboard.model.kinds import ENTROPY, LOGITS
from layerboard.model.tables import Index

# Megatron clips logits at this size.
LARGE_LOGIT = 100
GROWTH = 10
# The mean entropy of a layer, as a share of that of even attention.
COLLAPSED, COLLAPSED_FROM_START = 0.1, 0.05
FEWEST_KEYS = 3
# A task such as copying is solved by attention that picks one key. Its loss falls to this share.
SOLVED = 0.1
_ADVICE = (
    "Normalize the queries and keys (QK-norm) or cap the logits, or else lower the learning rate, "
    "warm up for longer or add weight decay. Check that the logits are divided by the square root "
    "of the head's size."
)


class _Attention(NamedTuple):
    """An entry for each layer with attention, in forward order."""

    layers: Array
    peak: Array
    entropy: Array
    # How many keys a query may see, on average.
    keys: Array


class FirstPeaks(State):
    """By layer, the largest logit in the first sample that had any."""

    def __init__(self, network: Network) -> None:
        self.peaks: dict[str, float] = {}

    def add(self, now: Snapshot) -> None:
        if seen := _attention_in(now):
            for layer, peak in zip(seen.layers, seen.peak.tolist(), strict=True):
                self.peaks.setdefault(now.network.names[layer], peak)


def attention_collapse(now: Snapshot, past: Past) -> Symptom | None:
    """Large logits and next to no entropy, over all of a layer's heads.

    The logits must have grown in this run, unless the first layer has collapsed too.
    """
    seen = _attention_in(now)
    if seen is None or not (seen.peak > LARGE_LOGIT).any():
        return None
    if 0 <= past.recent_loss < SOLVED * past.first_loss:
        return None
    peaks = past.state(FirstPeaks).peaks
    first = np.array([peaks[now.network.names[each]] for each in seen.layers])
    even, is_large = np.log(seen.keys), (seen.peak > LARGE_LOGIT) & (seen.keys >= FEWEST_KEYS)
    share = np.where(is_large, seen.entropy / even, np.nan)
    has_grown = seen.peak > GROWTH * first
    counts = has_grown | (share[0] < COLLAPSED_FROM_START)
    found = np.flatnonzero(counts & (share < COLLAPSED))

    def explain(index: int) -> Explanation:
        at = found[index]
        peak, entropy = figure(seen.peak[at]), figure(seen.entropy[at])
        change = f"have grown from {figure(first[at]):,g} to" if has_grown[at] else "reach"
        return Explanation(
            f"Its logits {change} {peak:,.0f}, so that each query sees about one key of "
            f"{seen.keys[at]:,.0f}: the entropy is {entropy:.2g}, where even attention would have "
            f"{even[at]:.2g}.",
            _ADVICE,
            {
                "largest_logit": peak,
                "first_largest_logit": figure(first[at]),
                "entropy": entropy,
                "expected_above": figure(COLLAPSED * even[at]),
            },
        )

    near = seen.layers[counts & (share < 2 * COLLAPSED)]
    return Symptom(seen.layers[found], explain, samples=2, lingering=near)


def _attention_in(now: Snapshot) -> _Attention | None:
    if not len(now.table.index.rows_of["attention"]):
        return None
    layers, logit_rows, entropy_rows = _rows_in(now.table.index, now.network)
    logits, entropy = now.table.rows[logit_rows], now.table.rows[entropy_rows]
    peak = np.maximum(logits["max"], -logits["min"])
    return _Attention(layers, peak, entropy["mean"], logits["count"] / entropy["count"])


@lru_cache(maxsize=8)
def _rows_in(index: Index, network: Network) -> Array:
    rows = {(index.keys[at].layer, index.keys[at].tensor): at for at in index.rows_of["attention"]}
    found = [
        (at, rows[name, LOGITS], rows[name, ENTROPY])
        for at, name in enumerate(network.names)
        if (name, LOGITS) in rows and (name, ENTROPY) in rows
    ]
    return np.array(found, int).reshape(-1, 3).T


CHECKS = [Check(attention_collapse, priority=95, causes=["vanishing-gradients"], follows_up=True)]
RULE = Rule("attention-collapse", CHECKS, measure="attention_entropy", state=FirstPeaks)
