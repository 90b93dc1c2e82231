"""Choosing a run's folder, so that no run is ever written over or into another."""

import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator

from layerboard.events import files
from layerboard.notices import say

_LOCK_PATIENCE_SECONDS = 5.0


def default_folder() -> str:
    return os.path.abspath(os.path.join("logs", _now()))


@contextlib.contextmanager
def claim(logdir: str, step: int, is_default: bool) -> Iterator[str]:
    """The folder for a run that starts at `step`. Put its first file there before leaving."""
    with _locked(os.path.dirname(logdir) if is_default else logdir):
        try:
            folder = unused(logdir) if is_default else _numbered(logdir, is_new=step == 0)
        except OSError as error:
            folder = logdir  # the first write will report it
            if files.is_remote(logdir):
                # The store may come back, and turn out to hold a run.
                folder = files.join(logdir, f"run_{_now()}")
                say(f"could not see which runs {logdir} holds ({error}), so this one gets its own.")
        yield folder


def newest_run(logdir: str) -> str:
    return _numbered(logdir, is_new=False)


def unused(folder: str, is_taken: Callable[[str], object] = files.event_files) -> str:
    """The first of `folder`, `folder_2`, `folder_3` … that is not taken."""
    names = itertools.chain([folder], (f"{folder}_{number}" for number in itertools.count(2)))
    return next(name for name in names if not is_taken(name))


def _now() -> str:
    return time.strftime("%Y-%m-%d_%H-%M-%S")


def _numbered(logdir: str, is_new: bool) -> str:
    """The newest run in `logdir`, or the one after it. Its own is 1, and `run_2` is 2."""
    matches = (re.fullmatch(r"run_([2-9]|[1-9][0-9]+)", name) for name in files.subfolders(logdir))
    numbers = [*sorted((int(match[1]) for match in matches if match), reverse=True), 1]
    newest = next((each for each in numbers if files.event_files(_folder_of(logdir, each))), 0)
    return _folder_of(logdir, newest + is_new)


def _folder_of(logdir: str, number: int) -> str:
    return files.join(logdir, f"run_{number}") if number > 1 else logdir


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Keep out another job that starts at the same moment, where the file system has locks."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32" and not files.is_remote(folder):
            import fcntl

            with contextlib.suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
                while time.monotonic() < deadline:
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(0.01)
        yield
