"""Finding and opening event files, on a disk or behind a URL."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from typing import BinaryIO

from layerboard.format import records
from layerboard.storage import remote, stalls

_MARK = "tfevents"
# As writers name their files, unless an archive, an export or a checksum has added its ending.
_USUAL_NAME = re.compile(
    r"events\.out\.tfevents\.(?!.*\.(t?gz|xz|bz2|zip|zst|tar|csv|jsonl?|txt|md5|sha256|crc|dvc)$).*"
)


def is_remote(path: str) -> bool:
    return remote.protocol_of(path) is not None


def normalized(path: str) -> str:
    """A local path with `~` expanded, or a URL whose driver is installed."""
    path = re.sub(r"(?i)^(s3|gs|file):/", lambda found: found[0].lower(), path)
    # pathlib turns "s3://bucket" into "s3:/bucket".
    path = re.sub(r"^(s3|gs):/(?!/)", r"\1://", path).removeprefix("file://")
    if not is_remote(path):
        return os.path.expanduser(path)
    scheme, _, rest = path.partition("://")
    if not rest.strip("/"):
        raise ValueError(f"{path} names no bucket. Pass a folder such as {scheme}://bucket/run.")
    remote.check_driver(path)
    return path.rstrip("/")


def checked_folder(logdir: object) -> str:
    """A URL or an absolute path, so that a later change of directory cannot move the run."""
    path = os.fspath(logdir) if isinstance(logdir, str | os.PathLike) else None
    if not isinstance(path, str):
        raise TypeError(f"logdir must be a str or a path, such as 'logs/run', not {logdir!r}")
    if not path or "\0" in path:
        raise ValueError(f"logdir must name a folder, such as 'logs/run', not {path!r}")
    path = normalized(path)
    try:
        path.encode() if is_remote(path) else os.fsencode(path)
    except UnicodeError:
        raise ValueError(f"logdir {path!r} is not valid Unicode. Give it another name.") from None
    if is_remote(path):
        return path
    folder = absolute(path)
    with contextlib.suppress(TimeoutError):  # the first write will report it
        if stalls.ask(folder, lambda: os.path.isfile(folder)):
            raise ValueError(f"logdir {path!r} is a file. Pass a folder, which need not exist yet.")
    return folder


def absolute(path: str) -> str:
    """If the working directory was deleted, the path stays as it is, and the first write warns."""
    try:
        return os.path.abspath(path)
    except OSError:
        return path


def join(folder: str, *names: str) -> str:
    """A URL is joined by `/`, on Windows too."""
    return posixpath.join(folder, *names) if is_remote(folder) else os.path.join(folder, *names)


def split(path: str) -> tuple[str, str]:
    return posixpath.split(path) if is_remote(path) else os.path.split(path)


def subfolders(folder: str) -> list[str]:
    """The names of the folders directly in `folder`."""
    return [name for name, size in _entries(folder).items() if size is None]


def event_files(folder: str) -> list[str]:
    """The event files directly in `folder`, in the order in which TensorBoard loads them."""
    return list(_event_sizes(folder))


def run_files(path: str) -> dict[str, int]:
    """The size of each file of a run, which is a folder or one event file."""
    sizes = _event_sizes(path)
    if not sizes and _MARK in os.path.basename(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if is_remote(path):
                size = remote.size_of(path)
            else:
                size = os.path.getsize(path) if os.path.isfile(path) else None
            return {} if size is None else {path: size}
    return sizes


def run_folders(root: str) -> list[str]:
    """Every folder at or under `root` that holds events, with `run_2` before `run_10`."""
    if is_remote(root):
        parts = (url.rpartition("/") for url in remote.files_under(root) if url != root)
        folders = {folder for folder, _, name in parts if _holds_events(folder, name)}
    else:
        folders = set(_local_run_folders(root))
    return sorted(folders, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path))


def open_file(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    return remote.opened(path) if is_remote(path) else open(path, "rb")


def write(path: str, content: bytes) -> None:
    """Write a whole file, and make its folder."""
    if is_remote(path):
        remote.upload(path, content)
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(content)


def _event_sizes(folder: str) -> dict[str, int]:
    return {
        join(folder, name): size
        for name, size in sorted(_entries(folder).items())
        if size is not None and _holds_events(folder, name)
    }


def _holds_events(folder: str, name: str) -> bool:
    """A file with the usual name counts even if damaged. `parse_tfevents.py` does not."""
    if _MARK not in name:
        return False
    if _USUAL_NAME.fullmatch(name):
        return True
    try:
        with open_file(join(folder, name)) as file:
            return records.starts_with_record(file)
    except OSError:
        return True  # the reader will report it


def _entries(folder: str) -> dict[str, int | None]:
    """The sizes of files by name, and None for folders. A pipe is neither: opening one blocks."""
    found: dict[str, int | None] = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if is_remote(folder):
            return remote.entries(folder)
        for entry in list(os.scandir(folder)):
            with contextlib.suppress(OSError):  # removed meanwhile, or a loop of links
                if entry.is_dir():
                    found[entry.name] = None
                elif _MARK in entry.name and entry.is_file():
                    found[entry.name] = os.path.getsize(entry.path)
    return found


def _local_run_folders(root: str) -> Iterator[str]:
    """Links are followed, as in TensorBoard, but a run that has its own path is known by that."""
    seen: set[str] = set()
    roots = [root]
    for top in roots:
        for folder, inside, names in os.walk(top):
            if (real := os.path.realpath(folder)) in seen:
                inside.clear()
                continue
            seen.add(real)
            roots += filter(os.path.islink, (os.path.join(folder, name) for name in sorted(inside)))
            if any(_MARK in name for name in names) and _event_sizes(folder):
                yield folder
