"""Finds a mixture in which most experts get no tokens.

Example: the router of a mixture sends every token to the same two experts. The finding is:

    idle-experts in layers.0.mlp at step 32: 6 of its 8 experts (2, 3, 4, 5, 6, 7) get next to no
    tokens, so they do not learn. The busiest gets 50%, where an even share is 12%.

See Fedus et al., "Switch Transformers" (2022), on the load-balancing loss.
"""

from collections import deque

import numpy as np

from layerboard.diagnosis.network import Network
from layerboard.diagnosis.rule import Check, Explanation, Rule, Symptom, figure
from layerboard.diagnosis.snapshot import Past, Snapshot, State
from layerboard.model.arrays import Array

# An expert is idle with less than this part of an even share.
IDLE = 0.02
# Small batches are pooled until an even share is so many tokens.
TOKENS_PER_EXPERT = 16
# How long an expert must be idle. A new router often drops experts, and soon takes them up again.
STEPS, STEPS_IF_NEVER_USED = 100, 32
TIMES_LONGER_IN_WARM_UP = 3
_MOST_LISTED = 8
_ADVICE = (
    "Add a load-balancing loss or raise its weight (in Hugging Face, output_router_logits=True "
    "turns it on), add noise to the router's logits, and check that the router starts small and "
    "gets a gradient."
)


class _Load:
    """One mixture's tokens in the latest sample, and in earlier ones if it takes more."""

    def __init__(self, size: int, first_step: int) -> None:
        self.tokens = np.zeros(size, int)
        self._samples: deque[Array] = deque()
        # For each expert, the step since which it has had next to no tokens. NaN if it has some.
        self._since, self._first_step = np.full(size, np.nan), first_step
        self._enough = TOKENS_PER_EXPERT * size
        # Until a sample has used two experts, whole batches may be routed by their task.
        self._is_routed_by_token, self._was_used = False, np.zeros(size, bool)

    def add(self, step: int, tokens: Array) -> None:
        self._samples.append(tokens)
        self.tokens += tokens
        while self.tokens.sum() - self._samples[0].sum() >= self._enough:
            self.tokens -= self._samples.popleft()
        self._is_routed_by_token |= bool(np.count_nonzero(tokens) > 1)
        self._was_used |= tokens > 0
        is_scarce = self.tokens < IDLE * self.tokens.mean()
        is_idle = is_scarce if self._is_routed_by_token else ~self._was_used
        self._since = np.where(is_idle, np.fmin(self._since, step), np.nan)

    @property
    def idle(self) -> Array:
        idle: Array = ~np.isnan(self._since) & (self.tokens.sum() >= self._enough)
        return idle

    def has_lasted(self, step: int, factor: int) -> bool:
        needed = np.where(self._since == self._first_step, STEPS_IF_NEVER_USED, STEPS)
        return bool((step - self._since >= factor * needed).mean() >= 0.5)


class Loads(State):
    def __init__(self, network: Network) -> None:
        self.by_layer: dict[str, _Load] = {}

    def add(self, now: Snapshot) -> None:
        for layer, tokens in now.facts.expert_tokens.items():
            if layer not in self.by_layer or len(self.by_layer[layer].tokens) != len(tokens):
                self.by_layer[layer] = _Load(len(tokens), now.step)
            self.by_layer[layer].add(now.step, np.array(tokens))


def idle_experts(now: Snapshot, past: Past) -> Symptom | None:
    """Half of a mixture's experts are idle, or more, and they stay the same ones."""
    known, position = past.state(Loads).by_layer, now.network.position
    loads = {position[name]: load for name, load in known.items() if name in position}
    if not loads:
        return None
    layers = sorted(at for at, load in loads.items() if load.idle.mean() >= 0.5)

    def explain(index: int) -> Explanation:
        load = loads[layers[index]]
        idle, size = np.flatnonzero(load.idle).tolist(), len(load.tokens)
        listed = ", ".join(map(str, idle[:_MOST_LISTED])) + " …" * (len(idle) > _MOST_LISTED)
        busiest = load.tokens.max() / load.tokens.sum()
        return Explanation(
            f"{len(idle)} of its {size} experts ({listed}) get next to no tokens, so they do not "
            f"learn. The busiest gets {busiest:.0%}, where an even share is {1 / size:.0%}.",
            _ADVICE,
            {
                "idle_experts": idle,
                "experts": size,
                "largest_share": figure(busiest),
                "expected_share": figure(1 / size),
            },
        )

    factor = TIMES_LONGER_IN_WARM_UP if past.is_warming_up() else 1
    proven = np.array([loads[at].has_lasted(now.step, factor) for at in layers], bool)
    return Symptom(np.array(layers, int), explain, samples=2, proven=proven)


CHECKS = [Check(idle_experts, priority=105)]
RULE = Rule("idle-experts", CHECKS, measure="experts", state=Loads)
