"""Disks that fail, in ways that work for root too."""

import contextlib
import os
import resource

from layerboard.events import sink
from tests.core.logs import only_file
from tests.faults.processes import TIMEOUT

_NOBODY = 65534


@contextlib.contextmanager
def full(at=0):
    """No file of this process can grow past `at` bytes. Not for pytest's own process."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (at, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def read_only(folder):
    file, user = only_file(folder), os.geteuid()
    file.chmod(0o444)
    os.seteuid(user or _NOBODY)  # root ignores permissions
    try:
        yield
    finally:
        os.seteuid(user)
        file.chmod(0o644)


@contextlib.contextmanager
def stalled(folder, monkeypatch):
    """The run's file becomes a pipe that nobody reads. The one write that it held up is lost."""
    file = only_file(folder)
    aside = file.rename("aside")
    os.mkfifo(file)
    monkeypatch.setattr(sink, "STALLED_AFTER_SECONDS", 0.2)
    try:
        yield
    finally:
        monkeypatch.setattr(sink, "STALLED_AFTER_SECONDS", TIMEOUT)
        pipe = file.rename("pipe")
        aside.rename(file)
        with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reading:
            os.set_blocking(reading.fileno(), True)
            reading.read()
