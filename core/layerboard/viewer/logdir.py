"""The runs under TensorBoard's log folders, by the names that TensorBoard gives them."""

import os
import threading
import time
from collections.abc import Mapping
from functools import lru_cache

from layerboard.events.files import event_files, run_folders
from layerboard.viewer.following import FollowedRun

_MOST_IN_MEMORY = 6
_MOST_TRIED = 4
# Listing a large tree is slow, so it may take no more than this share of the time.
_LISTING_SHARE = 0.05


class Logdir:
    """`roots` maps each folder to the name that `--logdir_spec` gave it, if any."""

    def __init__(self, roots: Mapping[str, str | None]) -> None:
        self.roots = roots
        self._lock = threading.Lock()
        self._folders: dict[str, str] = {}
        self._listed_until = 0.0
        self._follow = lru_cache(_MOST_IN_MEMORY)(FollowedRun)

    def folders(self) -> dict[str, str]:
        with self._lock:
            if (began := time.monotonic()) >= self._listed_until:
                self._folders = self._list()
                self._listed_until = began + (time.monotonic() - began) / _LISTING_SHARE
            return self._folders

    def run(self, name: str) -> FollowedRun | None:
        """A name is only ever looked up, never joined to a path, so it cannot lead elsewhere."""
        folder = self._folders.get(name) or self.folders().get(name)
        with self._lock:
            return self._follow(folder) if folder else None

    def newest(self) -> str | None:
        """The run begun last, passing over a few that have no layer statistics."""
        folders = self.folders()
        names = sorted(folders, key=lambda name: _began(folders[name]), reverse=True)
        for name in names[:_MOST_TRIED]:
            if (run := self.run(name)) and run.views().samples:
                return name
        return names[0] if names else None

    def _list(self) -> dict[str, str]:
        return {
            run_name(folder, root, group): folder
            for root, group in self.roots.items()
            for folder in run_folders(root)
        }


def run_name(folder: str, root: str, group: str | None = None) -> str:
    name = folder.removeprefix(root.rstrip("/" + os.sep)).strip("/" + os.sep) or "."
    return f"{group}/{name}" if group else name


def _began(folder: str) -> tuple[str, str]:
    """An event file's name holds the time at which it was made."""
    stamps = (path.rpartition("tfevents.")[2].partition(".")[0] for path in event_files(folder))
    return max(stamps, default=""), folder
