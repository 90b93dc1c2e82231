"""Keeping the summaries of all runs up to date, with only a few of the runs in memory."""

import threading
import time
from dataclasses import dataclass

from layerboard.notices import cause_of
from layerboard.reading.status import UNREADABLE
from layerboard.storage.files import run_files
from layerboard.viewer.following import FollowedRun
from layerboard.viewer.logdir import Logdir
from layerboard.viewer.summary import Summary, table_of
from layerboard.viewer.views import Payload

# A run that is growing is held, so that only what is new has to be read and diagnosed.
_MOST_HELD, _HELD_SECONDS = 16, 600


@dataclass
class _Entry:
    summary: Summary | None = None
    # Of the files, as of the summary.
    sizes: dict[str, int] | None = None
    held: FollowedRun | None = None
    checked_at: float = 0.0
    changed_at: float = 0.0


class Sweep:
    def __init__(self, logdir: Logdir) -> None:
        self._logdir = logdir
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}

    def survey(self, seconds: float) -> Payload:
        """Work for about so long: on unread runs first, then on those checked longest ago."""
        folders = self._logdir.folders()
        with self._lock:
            deadline = time.monotonic() + seconds
            entries = {each: self._entries.get(each) or _Entry() for each in folders.values()}
            self._entries = entries
            for folder in sorted(entries, key=lambda each: entries[each].checked_at):
                self._check(folder, entries[folder], deadline)
                if time.monotonic() > deadline:
                    break
            held = [each for each in entries.values() if each.held and each.summary]
            for at, entry in enumerate(sorted(held, key=lambda each: -each.changed_at)):
                if at >= _MOST_HELD or time.monotonic() - entry.changed_at > _HELD_SECONDS:
                    entry.held = None
            return table_of({name: entries[folder].summary for name, folder in folders.items()})

    def _check(self, folder: str, entry: _Entry, deadline: float) -> None:
        try:
            if (sizes := run_files(folder)) != entry.sizes:
                entry.held = entry.held or self._logdir.follow(folder)
                entry.changed_at = time.monotonic()
                if not (summary := entry.held.summary(deadline - time.monotonic())):
                    return  # it keeps its turn
                if entry.sizes is None:  # most runs have ended, and will never be read again
                    entry.held = None
                entry.summary, entry.sizes = summary, sizes
        except Exception as error:  # one run must not hide the others
            entry.summary, entry.held = Summary(UNREADABLE, trouble=cause_of(error)), None
            entry.sizes = None  # so that it is read again, even if its files stay the same
        entry.checked_at = time.monotonic()
