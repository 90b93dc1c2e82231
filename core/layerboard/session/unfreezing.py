"""Noticing that frozen weights have begun to train."""

from collections.abc import Callable, Iterable
from typing import Any

# A weight that is frozen for less long is taking turns with others, as in a GAN.
_STEPS_BETWEEN_LOOKS = 32


class Unfreezing:
    """Each step asks only the weights that are known to be frozen, which are usually none."""

    def __init__(self, is_trainable: Callable[[Any], bool]) -> None:
        self._is_trainable, self._steps = is_trainable, 0
        # Those that have been frozen from the start or for a while, and those since the last look.
        self._frozen: list[Any] = []
        self._recent: list[Any] = []

    def has_happened(self, all_weights: Callable[[], Iterable[Any]]) -> bool:
        """Call once in each step."""
        has_happened = any(map(self._is_trainable, self._frozen))
        if has_happened:
            self._frozen = self._not_trainable(self._frozen)
        if self._recent:
            self._recent = self._not_trainable(self._recent)
        if not self._steps:
            self._frozen = self._not_trainable(all_weights())
        elif not self._steps % _STEPS_BETWEEN_LOOKS:
            self._frozen += self._recent
            known = set(map(id, self._frozen))
            self._recent = [x for x in self._not_trainable(all_weights()) if id(x) not in known]
        self._steps += 1
        return has_happened

    def _not_trainable(self, weights: Iterable[Any]) -> list[Any]:
        return [each for each in weights if not self._is_trainable(each)]
