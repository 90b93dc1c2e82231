"""The queue between training and the disk.

Entries keep their order, and reach the file within about a second. They are encoded and written on
another thread, whose failures the next call reports. The queue is bounded: a caller waits for a
disk that is slow, but not for one that has stalled, and what is dropped then is counted.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from layerboard import children, lifetime
from layerboard.format.records import frame
from layerboard.notices import Mailbox, Notices
from layerboard.storage import stalls
from layerboard.storage.files import is_remote
from layerboard.storage.live import LiveFile
from layerboard.storage.worker import Worker

WRITE_EVERY_SECONDS = 1.0
MOST_QUEUED_BYTES = 16 << 20
# What a queued job costs in memory beside its data.
_JOB_BYTES = 700

# Returns the serialized events of one entry.
Job = Callable[[], Sequence[bytes]]

# Sinks that have lost something stay alive until they have said so, at exit if not before.
_unreported: "set[Sink]" = set()
# Each folder's newest sink in this process.
_newest: "weakref.WeakValueDictionary[str, Sink]" = weakref.WeakValueDictionary()


class Destination(Protocol):
    """A `Sink`, or what stands before one."""

    @property
    def folder(self) -> str: ...

    @property
    def writes(self) -> bool:
        """If not, what is put is dropped, so there is no need to make it."""

    def open(self) -> None:
        """Settle the folder."""

    def put(self, job: Job, size: int = 0, essential: str | None = None) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class Sink:
    writes = True

    def __init__(self, file: LiveFile, mailbox: Mailbox) -> None:
        self.dropped = 0
        self._file, self._mailbox = file, mailbox
        self._pid = os.getpid()
        self._worker = Worker(self._write_queued, lambda: WRITE_EVERY_SECONDS)
        self._jobs: deque[Job] = deque()
        self._queued_bytes = self._in_hand = self._dropped_reported = 0
        self._counting = threading.RLock()
        # What a run needs once, such as its layers, and which of those the folder lacks.
        self._essentials: dict[str, Job] = {}
        self._lost: set[Job] = set()
        self._is_new = True
        lifetime.at_exit(self.close)
        # What an earlier writer left in its queue must not look like a second live writer's.
        if earlier := _newest.get(file.folder):
            earlier.flush_quietly()
        _newest[file.folder] = self
        # The first round makes the file, which claims its folder.
        if self._drain(briefly=not is_remote(file.folder) and stalls.is_stalled(file.folder)):
            self._worker.retire()
            file.publish(last=False)
        mailbox.deliver()

    @property
    def folder(self) -> str:
        return self._file.folder

    def open(self) -> None:
        """It is open from the start."""

    def put(self, job: Job, size: int = 0, essential: str | None = None) -> None:
        """Queue a job that holds about `size` bytes. An `essential` one is repeated if lost."""
        if os.getpid() != self._pid:
            self._refuse_copy()
            return
        if essential:
            self._essentials[essential] = job
        if self._queued_bytes < MOST_QUEUED_BYTES or self._drain():
            self._jobs.append(job)
            self._queued_bytes += size + _JOB_BYTES
            self._worker.request()
        else:
            self._drop([job])
        if children.can_reach_parent():
            children.before_message(self._drain)
            children.before_result(self.close)
        elif children.is_daemon():  # it may be ended at any time
            self._drain()
        if lifetime.exiting:  # nothing will flush after this
            self.flush()
        elif self._mailbox or self._file.is_shared:
            self._deliver()

    def flush(self) -> None:
        """Wait until everything queued is in the folder, unless the disk has stalled."""
        if os.getpid() == self._pid:
            self.flush_quietly()
            self._deliver()

    def flush_quietly(self) -> None:
        """Flush, but give no notices."""
        if os.getpid() == self._pid and self._drain():
            self._file.publish(last=False)

    def close(self) -> None:
        """Flush, and say how much is missing. The sink stays usable."""
        folder = self._file.folder
        if os.getpid() == self._pid:
            if self._drain():
                self._file.publish(last=True)
                self._worker.retire()
            else:
                self._mailbox.warn(
                    f"the log was closed with {_entries(self._in_hand + len(self._jobs))} still "
                    f"waiting for {folder}, and lost unless it answers before this process ends."
                )
            self._deliver()
        _unreported.discard(self)
        if self.dropped > self._dropped_reported:
            self._dropped_reported = self.dropped
            self._mailbox.notices.warn(
                f"{_entries(self.dropped)} could not be written to {folder}."
            )

    def __getstate__(self) -> dict[str, object]:
        """A pickled copy, as a spawned `DataLoader` worker gets, does as a forked one does."""
        file, mailbox = LiveFile(self._file.folder), Mailbox(Notices(self._mailbox.notices.strict))
        counts = {"dropped": 0, "_dropped_reported": 0}
        return {"_pid": None, "_file": file, "_mailbox": mailbox, **counts}

    def _refuse_copy(self) -> None:
        # No lock may be taken here: a fork may have copied it while it was held.
        self.dropped += 1
        self._mailbox.notices.warn(
            f"a child process, or a copy of the writer, wrote to the log in {self._file.folder}, "
            "and what it writes is dropped. Give it a Writer with a folder of its own."
        )

    def _deliver(self) -> None:
        if self._file.is_shared:
            self._mailbox.warn(
                f"another writer is also logging to {self._file.folder}. Readers show both as one "
                "run, and TensorBoard's Python reader follows only the newer file until it is "
                "restarted. Share one writer, or give each a folder of its own."
            )
        self._mailbox.deliver()

    def _drain(self, briefly: bool = False) -> bool:
        if self._worker.wait(stalls.BRIEF_SECONDS if briefly else stalls.DISK_SECONDS):
            return True
        self._mailbox.warn(
            f"writing to {self._file.folder} has stalled. Training goes on, and what does not fit "
            "in the queue is dropped. Check that disk, or log to another."
        )
        return False

    def _write_queued(self) -> None:
        self._queued_bytes = 0
        jobs = [self._jobs.popleft() for _ in range(len(self._jobs))]
        if jobs or self._lost or self._is_new:
            self._is_new = False
            self._write(jobs)

    def _write(self, jobs: list[Job]) -> None:
        self._in_hand = len(jobs)
        if self._file.leave_if_gone():
            self._lost.update(self._essentials.copy().values())
            self._mailbox.warn(
                f"the log in {self._file.folder} was removed during the run. Logging goes on "
                "there, in a new file."
            )
        lost, self._lost = self._lost, set()
        again = [job for job in self._essentials.copy().values() if job in lost and job not in jobs]
        jobs = again + jobs
        entries = [self._encode(job) for job in jobs]
        before = self._file.entries_written
        try:
            self._file.append(entries, self._worker.note_progress)
            self._file.look_for_others()
        except Exception as error:
            self._drop(jobs[self._file.entries_written - before :])
            self._mailbox.fail(f"write to {self._file.folder}", error, self._file.REMEDY)
        self._in_hand = 0

    def _encode(self, job: Job) -> bytes:
        self._worker.note_progress()
        try:
            return b"".join(map(frame, job()))
        except Exception as error:
            self._count_dropped(1)
            self._mailbox.fail("encode an entry", error, "The rest is logged.")
            return b""

    def _drop(self, jobs: list[Job]) -> None:
        essentials = set(self._essentials.copy().values()).intersection(jobs)
        self._lost |= essentials
        self._count_dropped(len(jobs) - len(essentials))

    def _count_dropped(self, count: int) -> None:
        with self._counting:
            self.dropped += count
        _unreported.add(self)


def open_sink(folder: str, resume_at: int | None, notices: Notices) -> Sink:
    """Begin a new file. With `resume_at`, readers hide what older files hold from that step on."""
    mailbox = Mailbox(notices)
    if not is_remote(folder):
        return Sink(LiveFile(folder, resume_at), mailbox)
    from layerboard.storage.uploads import UploadedFile

    return Sink(UploadedFile(folder, resume_at, mailbox), mailbox)


def _entries(count: int) -> str:
    return "1 entry" if count == 1 else f"{count:,} entries"
