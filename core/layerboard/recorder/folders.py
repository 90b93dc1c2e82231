"""Choosing a run's folder, so that no run is ever written over or into another."""

import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import Iterator

from layerboard.events.files import event_files

_LOCK_PATIENCE_SECONDS = 5.0


def default_folder() -> str:
    return os.path.abspath(os.path.join("logs", time.strftime("%Y-%m-%d_%H-%M-%S")))


@contextlib.contextmanager
def claim(logdir: str, step: int, is_default: bool) -> Iterator[str]:
    """The folder for a run that starts at `step`. Put its first file there before leaving."""
    with _locked(os.path.dirname(logdir) if is_default else logdir):
        if is_default:
            names = (f"{logdir}_{number}" for number in itertools.count(2))
            yield next(each for each in itertools.chain([logdir], names) if not _has_events(each))
        elif not (numbers := _run_numbers(logdir)):
            yield logdir
        else:
            number = max(numbers) + (step == 0)
            yield logdir if number == 1 else os.path.join(logdir, f"run_{number}")


def _has_events(folder: str) -> bool:
    try:
        return bool(event_files(folder))
    except OSError:  # the first write will report it
        return False


def _run_numbers(logdir: str) -> list[int]:
    """The runs that `logdir` holds: 1 for its own, and 2 for `run_2`."""
    numbers = [1] if _has_events(logdir) else []
    with contextlib.suppress(OSError):
        for name in os.listdir(logdir):
            numbered = re.fullmatch(r"run_([2-9]|[1-9][0-9]+)", name)
            if numbered and _has_events(os.path.join(logdir, name)):
                numbers.append(int(numbered[1]))
    return numbers


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Keep out another job that starts at the same moment, where the file system has locks."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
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
