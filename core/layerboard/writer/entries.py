"""A writer's way to its file."""

import time
from collections.abc import Callable
from typing import Any

from layerboard import tensors
from layerboard.format import summaries
from layerboard.notices import Notices
from layerboard.storage.sink import Destination

# A serialized summary, or a function that makes one on the writing thread.
Encoded = bytes | Callable[[], bytes]


class Entries:
    """Gives each summary its step and time, and keeps each tag to one kind of data."""

    def __init__(self, destination: Destination, notices: Notices) -> None:
        self.destination, self.notices = destination, notices
        self.default_step: int | None = None
        self.default_time: float | None = None
        self._kinds: dict[str, str] = {}

    def takes(self, tag: str) -> bool:
        """Check a tag, and say whether its data would be written, and so is worth reading."""
        if not isinstance(tag, str):
            raise TypeError(
                f"a tag must be a str, not {tag!r}: the order is (tag, value, global_step)"
            )
        if not tag:
            raise ValueError("a tag cannot be empty: give the value a name, such as 'loss'")
        return self.destination.writes

    def has_other_kind(self, tag: str, kind: str) -> bool:
        return self._kinds.get(tag, kind) != kind

    def add_as(
        self, kind: str, tag: str, summary: Encoded, step: Any, walltime: Any, size: int = 0
    ) -> None:
        """Add a summary, unless its tag already has another kind of data."""
        if (first := self._kinds.setdefault(tag, kind)) == kind:
            self.add(summary, step, walltime, size)
        else:
            self.notices.warn(
                f"{tag!r} is already the tag of a {first} series, and TensorBoard cannot show two "
                f"kinds under one tag. The {kind} is left out: give it a tag of its own."
            )

    def add(self, summary: Encoded, step: Any, walltime: Any, size: int = 0) -> None:
        """`size` is how many bytes a function holds until it is called."""
        at, walltime = self.step(step), self.default_time if walltime is None else walltime
        when = time.time() if walltime is None else tensors.as_number(walltime, "walltime")
        if callable(summary):
            self.destination.put(lambda: [summaries.event(at, when, summary())], size)
        else:
            self.add_event(summaries.event(at, when, summary))

    def add_event(self, event: bytes, essential: str | None = None) -> None:
        self.destination.put(lambda: [event], len(event), essential)

    def add_essential(self, name: str, summary: bytes) -> None:
        """One that describes the whole run, and is written again if it gets lost."""
        self.add_event(summaries.event(0, time.time(), summary), name)

    def step(self, step: Any) -> int:
        step = self.default_step if step is None else step
        try:
            return 0 if step is None else tensors.as_step(step, "global_step")
        except ValueError:
            if self.notices.strict or not abs(number := tensors.as_number(step, "step")) < 2**53:
                raise
        self.notices.warn(
            f"global_step is {number}, but TensorBoard's steps are whole numbers, so its fraction "
            "is dropped. Count batches or examples instead.",
            key="fractional step",
        )
        return int(number)  # as the stock writers do

    def settled_folder(self) -> str:
        """The run's folder, for files that lie beside the event file."""
        self.destination.open()
        return self.destination.folder
