"""Where a session writes: the run's folder and file, which depend on the step that it starts at."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from typing import Any

from layerboard import children, lifetime
from layerboard.notices import Notices, say
from layerboard.session.ranks import Ranks
from layerboard.session.resuming import Choice, StoredRun
from layerboard.storage import files, folders, stalls
from layerboard.storage.live import stem_of
from layerboard.storage.off import Discard
from layerboard.storage.sink import Job, Sink, open_sink

# For what a trainer logs outside a fit, in a folder that holds an earlier run.
_EVALUATION_FOLDER = "evaluation"


class Output:
    """Takes entries at any time and on any rank. Those of ranks above 0 are dropped.

    Before training starts, it is not known whether it will resume a run that the folder holds.
    Entries then wait for the start, or for a flush.
    """

    def __init__(
        self, logdir: str | None, notices: Notices, ranks: Ranks | None, enabled: bool = True
    ) -> None:
        """`ranks` is None if they are not known until training starts."""
        self.ranks = ranks or Ranks()
        # Whether a trainer may resume the folder's run later on.
        self.expects_training = False
        # The folder of this session's run, once it has one.
        self.run_folder: str | None = None
        self._wanted, self._is_default = logdir or folders.default_folder(), logdir is None
        self._notices, self._knows_rank = notices, ranks is not None
        self._sink: Sink | None = None
        self._waiting: list[tuple[Job, int, str | None]] = []
        self._is_enabled, self._is_muted = enabled, False
        # The writers that had files when a copy of the session was made.
        self._known_writers: set[str] | None = None
        lifetime.at_exit(self._open_if_waiting)

    @property
    def folder(self) -> str:
        own = self._sink.folder if self._sink else self.run_folder or self._wanted
        return own if self.ranks.is_first else self.ranks.share_logdir(own)

    @property
    def writes(self) -> bool:
        return self._is_enabled and self.ranks.is_first and not self._is_muted

    @property
    def is_open(self) -> bool:
        return self._sink is not None

    def stored_runs(self) -> list[StoredRun]:
        """Those that a resume might continue. Empty if the folder cannot be listed."""

        def listed() -> list[str]:
            others = [] if self._is_default else folders.runs_in(self._wanted)
            known = dict.fromkeys(filter(None, [self.run_folder, *others]))
            return list(filter(folders.holds_a_run, known))

        self.flush(waiting_too=False)
        try:
            return list(map(StoredRun, stalls.ask(self._wanted, listed)))
        except OSError:
            return []

    def start(self, resume_at: int | None, choice: Choice | None) -> None:
        """Have a file for training. With no `choice`, that is the one opened beforehand."""
        self._known_writers = None
        if not self.ranks.is_first:
            return
        self.flush(waiting_too=False)
        if choice and choice.run:
            self.run_folder = choice.run.folder
            self._open(self.run_folder, self.run_folder, resume_at)
        elif choice or self.run_folder is None:
            self.run_folder = self._claim(self._wanted, resume_at, choice.reason if choice else "")
        elif self._sink is None:
            self._open(self.run_folder, self.run_folder, resume_at)
        with self._notices.guard("tell the other ranks where the log is"):
            self.ranks.share_logdir(self.run_folder)

    def open(self) -> None:
        """Open a file outside training, in a place where it hides no earlier run's steps."""
        if self._sink or not (self._is_enabled and self.ranks.is_first):
            return
        self._known_writers = None
        if self.run_folder:
            self._open(self.run_folder, self.run_folder, None)
        elif self.expects_training and self.holds_a_run():
            # A `run_2` would be taken for the run to resume.
            self._claim(files.join(self._wanted, _EVALUATION_FOLDER), None)
        else:
            self.run_folder = self._claim(self._wanted, None)

    def leave(self) -> None:
        """Write no more to this run."""
        self.close()
        self._sink = self.run_folder = None

    def holds_a_run(self) -> bool:
        """A folder that cannot be listed may hold one."""
        folder = self.run_folder or self._wanted
        try:
            return stalls.ask(folder, lambda: folders.holds_a_run(folder))
        except OSError:
            return True

    def put(self, job: Job, size: int = 0, essential: str | None = None) -> None:
        if not self.writes:
            return
        if not self._sink and self._knows_rank and not self._waiting and not self.holds_a_run():
            self.open()
        if self._sink:
            self._sink.put(job, size, essential)
        else:
            self._waiting.append((job, size, essential))
            children.before_result(self.close)

    def flush(self, waiting_too: bool = True) -> None:
        if waiting_too:
            self._open_if_waiting()
        if self._sink:
            self._sink.flush()

    def close(self) -> None:
        self._open_if_waiting()
        if self._sink:
            self._sink.close()

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def expect_copy(self) -> None:
        """A copy of the session may train in another process, and only its files will show it."""
        if self._is_enabled:
            self._known_writers = set(self._writers())

    def follow_copy(self) -> bool:
        """Take over the run that a copy has written to since `expect_copy`, if there is one."""
        if self._known_writers is None:
            return False
        writers = self._writers()
        if new := sorted(writers.keys() - self._known_writers, key=os.path.basename):
            self._sink, self.run_folder, self._known_writers = None, writers[new[-1]], set(writers)
        return bool(new)

    def __reduce__(self) -> tuple[Any, ...]:
        """A `DataLoader` may send `writer` to its workers, where a copied sink says what to do."""
        return _as_it_is, (self._sink or Discard(self.folder),)

    def _writers(self) -> dict[str, str]:
        """The folder of each writer that has a file in a run under the wanted folder."""
        runs = folders.runs_in(self._wanted)
        return {stem_of(path): run for run in runs for path in files.event_files(run)}

    def _open_if_waiting(self) -> None:
        if self._waiting:
            self.open()

    def _claim(self, wanted: str, resume_at: int | None, reason: str = "") -> str:
        with folders.claim(wanted, self._is_default) as folder:
            self._open(folder, wanted, resume_at, reason)
        return folder

    def _open(self, folder: str, wanted: str, resume_at: int | None, reason: str = "") -> None:
        self._sink = open_sink(folder, resume_at, self._notices)
        root = shortest(os.path.dirname(wanted) if self._is_default else wanted)
        where = f"logging to {shortest(folder)}"
        if folder != wanted and (reason or not (self._is_default or folders.is_dated(folder))):
            parts = (
                f"{root} already holds a run",
                reason,
                f"so this one goes to {shortest(folder)}",
            )
            where = ", ".join(filter(None, parts))
        if resume_at is not None:
            where += f", from step {resume_at}"
        say(f"{where}. To look: tensorboard --logdir {shlex.quote(root)}")
        waiting, self._waiting = self._waiting, []
        for entry in waiting:
            self._sink.put(*entry)


def _as_it_is(destination: object) -> object:
    return destination


def shortest(path: str) -> str:
    return path.removeprefix(files.absolute(os.curdir) + os.sep)
