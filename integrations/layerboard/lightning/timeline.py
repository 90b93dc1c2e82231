"""One logger's run, over all the fits, tests and processes in which the logger is used."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only

from layerboard.diagnosis.finding import Finding
from layerboard.events import files
from layerboard.events.history import History
from layerboard.events.reader import to_run
from layerboard.events.writer import Writer
from layerboard.lightning.layout import Layout
from layerboard.notices import Notices
from layerboard.recorder import folders
from layerboard.recorder.options import Options
from layerboard.recorder.recorder import Recorder


def is_first_rank() -> bool:
    return not getattr(rank_zero_only, "rank", 0)


class Timeline:
    def __init__(self, layout: Layout, options: Options) -> None:
        # Added to Lightning's steps, which a new trainer counts from 0 again.
        self.offset = 0
        self.recorder: Recorder | None = None
        self.notices = Notices(options.strict)
        self._layout = layout
        self._options = options
        # The step after the last update, and the folder that the run really went to.
        self._reached = 0
        self._folder: str | None = None
        self._waiting: list[Callable[[Writer], object]] = []
        # Once a copy has gone to another process: the event files that were there before.
        self._files_before_copy: list[str] | None = None

    @property
    def logdir(self) -> str:
        return self._folder or self._run_of_copy() or files.checked_folder(self._layout.log_dir)

    @property
    def findings(self) -> list[Finding]:
        if self.recorder is not None:
            return self.recorder.findings
        return to_run(_history(folder)).findings if (folder := self._run_of_copy()) else []

    def begin_fit(self, step: int) -> Recorder:
        """Start, resume or go on with the run, given Lightning's step."""
        self._catch_up()
        if step == 0:
            self.offset = self._reached
        if self.recorder is None or step + self.offset < self._reached:
            self.flush()
            return self._start(step + self.offset)
        return self.recorder

    def end_fit(self, step: int) -> None:
        self._reached = step

    def open(self) -> Recorder:
        """The recorder, for logging outside a fit, which must never hide an earlier run's steps."""
        if self.recorder is not None:
            return self.recorder
        self._catch_up()
        return self._start(self._reached and self._reached + 1)

    def write(self, action: Callable[[Writer], object]) -> None:
        """Do `action` now, or once it is known whether a coming fit resumes the folder's run."""
        if not is_first_rank():
            return
        if self.recorder is None and (self._waiting or files.event_files(self.logdir)):
            self._waiting.append(action)
        elif writer := self.open().writer:
            action(writer)

    def flush(self, waiting_too: bool = False) -> None:
        if waiting_too and self._waiting:
            self.open()
        if self.recorder is not None:
            self.recorder.flush()

    def __getstate__(self) -> dict[str, Any]:
        # Spawned processes get a copy. This one finds out what they did from the files.
        self.flush()
        self._catch_up()
        self._files_before_copy = files.event_files(self._newest_run())
        self.recorder = None if self._reached else self.recorder
        return {**vars(self), "recorder": None, "_files_before_copy": None}

    def _start(self, step: int) -> Recorder:
        options = replace(self._options, logdir=self.logdir, hparams={})
        self.recorder = recorder = Recorder(options, "lightning")
        recorder.start(step, writes=is_first_rank())
        self._folder = recorder.logdir
        waiting, self._waiting = self._waiting, []
        for action in waiting if recorder.writer else ():
            action(recorder.writer)  # type: ignore[arg-type]
        return recorder

    def _newest_run(self) -> str:
        return folders.newest_run(self._folder or files.checked_folder(self._layout.log_dir))

    def _run_of_copy(self) -> str | None:
        """The folder to which a copy in another process has written, if one has."""
        if self._files_before_copy is None:
            return None
        newest = self._newest_run()
        return newest if files.event_files(newest) != self._files_before_copy else None

    def _catch_up(self) -> None:
        if self.recorder is None and (folder := self._run_of_copy()):
            self._folder, self._files_before_copy, self._waiting = folder, None, []
            self._reached = max((table.step for table in _history(folder).samples), default=0)


def _history(folder: str) -> History:
    history = History(folder, with_histograms=False)
    history.update()
    return history
