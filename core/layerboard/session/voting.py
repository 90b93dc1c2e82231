"""Voting through a job's key-value store. Unlike a collective, it can give up on absent ranks."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from layerboard.session.ranks import KEPT_POSTS, Ranks

PATIENCE_SECONDS = 60.0
_YES, _NO, _OFF = "yes", "no", "off"
_ROUNDS_KEPT = 100

_numbers = itertools.count()


class Store(NamedTuple):
    """`put` fails for a key that is set, and `get` after so many milliseconds without one."""

    put: Callable[[str, str], object]
    get: Callable[[str, int], str]
    # A key and all below it.
    delete: Callable[[str], object]


class VotingRanks(Ranks):
    """`members` names the ranks, and `name` this one. Without a store, a collective is used."""

    def __init__(self, store: Store | None, name: str, members: Sequence[str]) -> None:
        self._store, self._name, self._members = store, name, members
        self._prefix, self._round = f"layerboard/{next(_numbers)}", 0
        self._is_broken = False

    def all_agree(self, vote: bool) -> bool:
        """False, from then on, if a rank does not answer."""
        if self.is_alone:
            return vote
        if self._store is None:
            return self._agree_by_collective(vote)
        verdict = _OFF if self._is_broken else self._verdict(self._store, vote)
        self._is_broken = verdict == _OFF
        return verdict == _YES

    def share_failure(self, failure: str | None) -> str | None:
        shared = super().share_failure(failure)
        return failure if self._is_broken else shared

    def can_post(self) -> bool:
        return self._store is not None and not self.is_alone

    def post(self, number: int, text: str) -> None:
        if self._store:
            self._store.put(f"{self._prefix}/post/{number}", text)
            self._store.delete(f"{self._prefix}/post/{number - KEPT_POSTS}")

    def read(self, number: int) -> str | None:
        if self._store is None or self._is_broken:
            return None
        return self._store.get(f"{self._prefix}/post/{number}", int(PATIENCE_SECONDS * 1e3))

    def _agree_by_collective(self, vote: bool) -> bool:
        raise NotImplementedError

    def _verdict(self, store: Store, vote: bool) -> str:
        """Whoever writes one first decides, so all that answer read the same."""
        self._round += 1
        key, patience, verdict = f"{self._prefix}/{self._round}", int(PATIENCE_SECONDS * 1e3), _OFF
        # Each library has errors of its own for a timeout, and for a key that is set.
        with contextlib.suppress(Exception):
            store.put(f"{key}/{self._name}", _YES if vote else _NO)
            if not self.is_first:
                return store.get(f"{key}/verdict", patience)
            votes = [store.get(f"{key}/{each}", patience) for each in self._members]
            verdict = _NO if _NO in votes else _YES
            if self._round > _ROUNDS_KEPT:
                store.delete(f"{self._prefix}/{self._round - _ROUNDS_KEPT}/")
        with contextlib.suppress(Exception):
            store.put(f"{key}/verdict", verdict)
        return store.get(f"{key}/verdict", patience)
