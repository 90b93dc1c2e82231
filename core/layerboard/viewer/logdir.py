"""The runs under TensorBoard's log folders, by the names that TensorBoard gives them."""

import contextlib
import os
import threading
import time
from collections.abc import Mapping
from functools import lru_cache
from weakref import WeakValueDictionary

from layerboard.format.codec import MODEL_TAG
from layerboard.storage.files import event_files, normalized, open_file, run_folders
from layerboard.viewer.following import FollowedRun

_MOST_IN_MEMORY = 6
_MOST_TRIED, _BYTES_TRIED = 50, 1 << 18
# A listing that takes this long is kept, for so many times as long as it took.
_SLOW_SECONDS, _TIMES_KEPT = 2, 20


class Logdir:
    """`roots` maps each folder to the name that `--logdir_spec` gave it, if any."""

    def __init__(self, roots: Mapping[str, str | None]) -> None:
        self.roots = roots
        self._lock = threading.Lock()
        self._folders: dict[str, str] = {}
        self._listed_until = 0.0
        self._followed: WeakValueDictionary[str, FollowedRun] = WeakValueDictionary()
        self._viewed = lru_cache(_MOST_IN_MEMORY)(self.follow)

    def folders(self) -> dict[str, str]:
        with self._lock:
            if (began := time.monotonic()) >= self._listed_until:
                self._folders = self._list()
                if (took := time.monotonic() - began) > _SLOW_SECONDS:
                    self._listed_until = began + _TIMES_KEPT * took
            return self._folders

    def run(self, name: str) -> FollowedRun | None:
        """A name is only ever looked up, never joined to a path, so it cannot lead elsewhere."""
        folder = self._folders.get(name) or self.folders().get(name)
        return self._viewed(folder) if folder else None

    def follow(self, folder: str) -> FollowedRun:
        """It stays in memory only while it is held, and is shared until then."""
        with self._lock:
            return self._followed.setdefault(folder, FollowedRun(folder))

    def newest_of_ours(self) -> str | None:
        """The run begun last, among those that layerboard has written to."""
        folders = self.folders()
        names = sorted(folders, key=lambda name: _began(folders[name]), reverse=True)
        return next((name for name in names[:_MOST_TRIED] if _is_ours(folders[name])), None)

    def _list(self) -> dict[str, str]:
        # Only now, so that it is the tab which says if a URL's driver is missing.
        roots = {normalized(root): group for root, group in self.roots.items()}
        return {
            run_name(folder, root, group): folder
            for root, group in roots.items()
            for folder in run_folders(root)
        }


def run_name(folder: str, root: str, group: str | None = None) -> str:
    name = folder.removeprefix(root.rstrip("/" + os.sep)).strip("/" + os.sep) or "."
    return f"{group}/{name}" if group else name


def _began(folder: str) -> tuple[str, str]:
    """An event file's name holds the time at which it was made."""
    stamps = (path.rpartition("tfevents.")[2].partition(".")[0] for path in event_files(folder))
    return max(stamps, default=""), folder


def _is_ours(folder: str) -> bool:
    """A guess from each file's beginning, which spares reading the whole of a stranger's run."""
    for path in event_files(folder):
        with contextlib.suppress(OSError), open_file(path) as file:
            if MODEL_TAG.encode() in file.read(_BYTES_TRIED):
                return True
    return False
