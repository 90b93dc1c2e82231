"""Event files in a folder: finding them, naming a new one, and appending to it."""

import os
import re
import socket
import time
from collections.abc import Sequence

from layerboard.events import summaries
from layerboard.events.records import frame

_PREFIX = "events.out.tfevents."
_APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)


def checked_folder(logdir: object) -> str:
    """An absolute path, so that a later change of directory cannot move the run."""
    path = os.fspath(logdir) if isinstance(logdir, str | os.PathLike) else None
    if not isinstance(path, str):
        raise TypeError(f"logdir must be a str or a path, such as 'logs/run', not {logdir!r}")
    if not path or "\0" in path:
        raise ValueError(f"logdir must name a folder, such as 'logs/run', not {path!r}")
    path = os.path.abspath(os.path.expanduser(path))
    if os.path.isfile(path):
        raise ValueError(f"logdir {path!r} is a file. Pass a folder, which need not exist yet.")
    return path


def event_files(folder: str) -> list[str]:
    """The event files directly in `folder`, in the order in which TensorBoard loads them."""
    try:
        names = sorted(name for name in os.listdir(folder) if "tfevents" in name)
    except (FileNotFoundError, NotADirectoryError):
        return []
    paths = (os.path.join(folder, name) for name in names)
    return [path for path in paths if not os.path.isdir(path)]


def run_folders(root: str) -> list[str]:
    """Every folder at or under `root` that holds events."""
    return sorted(
        folder for folder, _, names in os.walk(root) if any("tfevents" in name for name in names)
    )


class EventFile:
    """A run's live file. It is open only during a write, so it holds no descriptor."""

    def __init__(self, folder: str, resume_at: int | None = None) -> None:
        self.folder = folder
        self.path: str | None = None
        self._started = False
        self._resume_marks = [] if resume_at is None else summaries.resume_marks(resume_at)

    def is_gone(self) -> bool:
        return self.path is not None and not os.path.exists(self.path)

    def leave(self) -> None:
        """Go on in a new file."""
        self.path, self._started = None, False

    def append(self, payloads: Sequence[bytes]) -> None:
        if self.path is None:
            self.path = self._create()
        if not self._started:
            payloads = [summaries.file_version(), *self._resume_marks, *payloads]
        descriptor = os.open(self.path, _APPEND)
        data = rest = memoryview(b"".join(map(frame, payloads)))
        try:
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        except OSError:
            # TensorBoard reads nothing past a torn record, so this file must end there.
            if len(rest) < len(data):
                self.leave()
            raise
        finally:
            os.close(descriptor)
        self._started, self._resume_marks = True, []

    def _create(self) -> str:
        os.makedirs(self.folder, exist_ok=True)
        # TensorBoard follows the file that sorts last, even if another machine's clock ran ahead.
        stamps = (
            re.search(r"tfevents\.(\d{10})\.[^/\\]*$", each) for each in event_files(self.folder)
        )
        seconds = max([int(time.time()), *(int(stamp[1]) + 1 for stamp in stamps if stamp)])
        host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
        while True:
            path = os.path.join(self.folder, f"{_PREFIX}{seconds:010d}.{host}.{os.getpid()}")
            try:
                os.close(os.open(path, _APPEND | os.O_CREAT | os.O_EXCL, 0o666))
            except FileExistsError:
                seconds += 1
            else:
                return path
