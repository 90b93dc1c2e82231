"""Agreeing with the other processes of a job, through its store, so that no wait is endless."""

import contextlib
import os
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn

from layerboard.backends.torch import internals
from layerboard.backends.torch.shards import is_sharded
from layerboard.session.ranks import KEPT_POSTS, Ranks

PATIENCE_SECONDS = 60.0
_GO, _DIFFER, _OFF = b"go", b"differ", b"off"

_watched: Counter[str] = Counter()


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def current_rank() -> int:
    # A launcher sets RANK before the script joins its process group.
    launched = os.environ.get("RANK", "") if "WORLD_SIZE" in os.environ else ""
    return dist.get_rank() if _is_distributed() else int(launched) if launched.isdigit() else 0


class TorchRanks(Ranks):
    """The ranks that watch the same model. `name` must be the same on all of them.

    Rank 0 can sample `networks` alone unless they are sharded. Without any, it never does.
    """

    def __init__(
        self, name: str, rank: int, networks: Callable[[], Mapping[str, nn.Module]] = dict
    ) -> None:
        self._rank = rank
        self._networks = networks
        _watched[name] += 1
        self._prefix = f"layerboard/{name}/{_watched[name]}"
        self._rounds: Counter[str] = Counter()
        # The topics on which some rank has failed to answer.
        self._broken: set[str] = set()

    @property
    def is_first(self) -> bool:
        return self._rank == 0

    @property
    def is_alone(self) -> bool:
        return not _is_distributed()

    def can_sample_alone(self) -> bool:
        if not (dist.is_available() and dist.is_initialized()):
            return True
        if not (networks := self._networks().values()):
            return self.is_alone
        return not any(is_sharded(weight) for each in networks for weight in each.parameters())

    def all_agree(self, vote: bool) -> bool:
        """A rank votes no by not answering, so one that never gets here cannot hang the others."""
        if not vote or not _is_distributed():
            return vote and dist.is_available() and dist.is_initialized()
        return bool(self.all_propose("", range(dist.get_world_size())))

    def all_propose(self, proposal: str, members: Sequence[int]) -> bool | None:
        """Whether these ranks all propose the same. None, from then on, if one does not answer."""
        if not _is_distributed():
            return (dist.is_available() and dist.is_initialized()) or None
        topic = f"vote/{zlib.crc32(str(list(members)).encode())}"
        if topic in self._broken or internals.default_store is None:
            return None
        store, key = self._next_key(topic)
        digest = str(zlib.crc32(proposal.encode())).encode()
        differs = store.compare_set(f"{key}/first", b"", digest) != digest
        # One number counts the ranks and, in its higher digits, those that differ.
        base = len(members) + 1
        differing, count = divmod(store.add(f"{key}/count", 1 + base * differs), base)
        if count == len(members):
            store.compare_set(key, b"", _DIFFER if differing else _GO)
        _wait(store, key)
        if (verdict := store.compare_set(key, b"", _OFF)) == _OFF:
            self._broken.add(topic)
            return None
        return bool(verdict == _GO)

    def share_failure(self, failure: str | None) -> str | None:
        if not _is_distributed() or internals.default_store is None:
            return failure
        store, key = self._next_key("failure")
        if self.is_first:
            store.set(key, failure or _GO)
            if failure:  # the store lives in this process, which is about to end
                _wait(store, f"{key}/heard", PATIENCE_SECONDS / 6)
            return failure
        if self._broken - {"post"} or not _wait(store, key):
            self._broken.add("failure")
            return None
        if (shared := store.get(key)) == _GO:
            return None
        if store.add(f"{key}/count", 1) == dist.get_world_size() - 1:
            store.set(f"{key}/heard", _GO)
        return str(shared.decode())

    def can_post(self) -> bool:
        return _is_distributed() and internals.default_store is not None

    def post(self, number: int, text: str) -> None:
        store: Any = internals.default_store and internals.default_store()
        store.set(f"{self._prefix}/post/{number}", text)
        with contextlib.suppress(RuntimeError):  # not every store can delete
            store.delete_key(f"{self._prefix}/post/{number - KEPT_POSTS}")

    def read(self, number: int) -> str | None:
        store: Any = internals.default_store and internals.default_store()
        key = f"{self._prefix}/post/{number}"
        # Rank 0 has given its folder by now, unless it watches no model, or another one.
        if (
            "post" not in self._broken
            and store.check([f"{self._prefix}/logdir"])
            and _wait(store, key)
        ):
            return str(store.get(key).decode())
        self._broken.add("post")
        return None

    def share_logdir(self, logdir: str) -> str:
        if not _is_distributed() or internals.default_store is None:
            return logdir
        store, key = internals.default_store(), f"{self._prefix}/logdir"
        if self.is_first:
            store.set(key, os.fsencode(logdir))
        return os.fsdecode(store.get(key)) if store.check([key]) else logdir

    def _next_key(self, topic: str) -> tuple[Any, str]:
        store: Any = internals.default_store and internals.default_store()
        self._rounds[topic] += 1
        round_number = self._rounds[topic]
        if self.is_first and round_number > 100:
            with contextlib.suppress(RuntimeError):  # not every store can delete
                for suffix in ("", "/count", "/first"):
                    store.delete_key(f"{self._prefix}/{topic}/{round_number - 100}{suffix}")
        return store, f"{self._prefix}/{topic}/{round_number}"


def _wait(store: Any, key: str, seconds: float | None = None) -> bool:
    try:
        store.wait([key], timedelta(seconds=seconds or PATIENCE_SECONDS))
    except RuntimeError:
        return False
    return True
