"""The switch that turns all logging off, and the destination that is used then."""

import os

from layerboard.storage.sink import Job


def is_switched_off() -> bool:
    return os.environ.get("LAYERBOARD", "").strip().lower() in ("off", "0", "false", "no")


class Discard:
    """A destination that writes nothing."""

    writes = False

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def put(self, job: Job, size: int = 0, essential: str | None = None) -> None:
        pass

    def flush(self) -> None:
        pass

    open = close = flush
