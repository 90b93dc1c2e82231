"""The queue between training and the disk.

Events keep their order, and reach the file within a second. They are encoded and written on a
thread that exists only while there is work. A failure there is reported by the next call. The queue
is bounded: a caller waits for a disk that is slow, but not for one that has stalled, and what is
dropped then is counted.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence

from layerboard import lifetime
from layerboard.events.files import EventFile
from layerboard.notices import Notices

WRITE_EVERY_SECONDS = 1.0
STALLED_AFTER_SECONDS = 10.0
MOST_QUEUED_BYTES = 32 << 20
# What a queued job costs in memory beside its data.
_JOB_BYTES = 500
_IDLE_ROUNDS = 3

# Returns serialized events.
Job = Callable[[], Sequence[bytes]]


class Sink:
    def __init__(self, file: EventFile, notices: Notices) -> None:
        self.dropped = 0
        self._file = file
        self._notices = notices
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._jobs: list[Job] = []
        self._queued_bytes = 0
        self._accepted = self._finished = self._dropped_reported = 0
        self._hurry = False
        self._busy_since: float | None = None
        self._reports: dict[str, Callable[[], None]] = {}
        # What a run needs once, such as its layers: written again if it is lost.
        self._essentials: dict[str, Job] = {}
        self._essentials_lost = False
        self._write([])  # at once, so that the file claims its folder
        lifetime.at_exit(self.flush)
        self._report()

    def put(self, job: Job, size: int = 0, essential: str | None = None) -> None:
        """Queue a job that holds about `size` bytes."""
        if self._in_forked_child():
            self.dropped += 1
            self._notices.warn(
                f"a forked process wrote to its parent's log in {self._file.folder}, and what it "
                "writes is dropped. Make a Writer with a folder of its own in that process."
            )
            return
        with self._changed:
            if essential:
                self._essentials[essential] = job
            if self._wait_until(lambda: self._queued_bytes < MOST_QUEUED_BYTES):
                self._jobs.append(job)
                self._accepted += 1
                self._queued_bytes += size + _JOB_BYTES
                self._ensure_thread()
            else:
                self.dropped += 1
                self._essentials_lost |= bool(essential)
        if self._reports:
            self._report()

    def flush(self) -> None:
        """Wait until everything queued is in the file, unless the disk has stalled."""
        if self._in_forked_child():
            return
        with self._changed:
            goal = self._accepted
            self._wait_until(lambda: self._finished >= goal)
        self._report()
        if self.dropped > self._dropped_reported:
            self._dropped_reported = self.dropped
            self._notices.warn(
                f"{self.dropped:,} entries could not be written to {self._file.folder}, and are "
                "missing from the log."
            )

    def _in_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def _wait_until(self, ready: Callable[[], bool]) -> bool:
        while not ready():
            if self._busy_since and time.monotonic() - self._busy_since > STALLED_AFTER_SECONDS:
                self._warn_later(
                    f"writing to {self._file.folder} has stalled. Training goes on, and what does "
                    "not fit in the queue is dropped. Check that disk, or log to another."
                )
                return False
            self._hurry = True
            self._changed.notify_all()
            self._ensure_thread()
            self._changed.wait(0.05)
        return True

    def _ensure_thread(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="layerboard", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # the interpreter is exiting, or has no thread to spare
                self._thread = None
                self._write_queued()

    def _work(self) -> None:
        idle_rounds = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._hurry, WRITE_EVERY_SECONDS)
                self._hurry = False
                idle_rounds = 0 if self._jobs else idle_rounds + 1
                if idle_rounds >= _IDLE_ROUNDS:
                    self._thread = None
                    return
            self._write_queued()

    def _write_queued(self) -> None:
        with self._changed:
            jobs, self._jobs, size = self._jobs, [], self._queued_bytes
            self._busy_since = time.monotonic()
        if jobs:
            self._write(jobs)
        with self._changed:
            self._busy_since = None
            self._queued_bytes -= size
            self._finished += len(jobs)
            self._changed.notify_all()

    def _write(self, jobs: list[Job]) -> None:
        if self._file.is_gone():
            self._file.leave()
            self._essentials_lost = True
            self._warn_later(
                f"the log in {self._file.folder} was removed during the run. Logging goes on "
                "there, in a new file."
            )
        essentials = list(self._essentials.values())
        again = [job for job in essentials if job not in jobs] if self._essentials_lost else []
        payloads = [payload for job in (*again, *jobs) for payload in self._encode(job)]
        try:
            self._file.append(payloads)
        except OSError as error:
            self._essentials_lost |= any(job in jobs for job in essentials)
            remedy = "Free some space or mend the folder's permissions, and logging will resume."
            self._drop(len(jobs), f"write to {self._file.folder}", error, remedy)
        else:
            self._essentials_lost &= not again

    def _encode(self, job: Job) -> Sequence[bytes]:
        try:
            return job()
        except Exception as error:
            self._drop(1, "encode an entry", error, "The rest is logged.")
            return []

    def _drop(self, count: int, action: str, error: Exception, remedy: str) -> None:
        with self._changed:
            self.dropped += count
            self._reports[action] = lambda: self._notices.fail(action, error, remedy)

    def _warn_later(self, message: str) -> None:
        with self._changed:
            self._reports[message] = lambda: self._notices.warn(message)

    def _report(self) -> None:
        """Give the thread's warnings and errors on the caller's thread."""
        with self._changed:
            reports, self._reports = self._reports, {}
        for report in reports.values():
            report()
