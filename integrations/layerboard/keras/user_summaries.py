"""Taking the user's `tf.summary` calls into the run, while a `fit` has no other default writer.

TensorFlow's ops write only to a file of their own, and TensorBoard follows one file of a run. So
they write to a temporary one, from which their events are copied. It lasts as long as the process,
since a traced step keeps its writer.
"""

import contextlib
import sys
import tempfile
from functools import cache
from typing import Any

import numpy as np

from layerboard.backends.tensorflow import internals
from layerboard.format import records
from layerboard.format.messages import Event
from layerboard.session.session import Session
from layerboard.storage import files

# Stands in for the step of a call that gives none, until the event is copied.
_NO_STEP = -(2**62)


class UserSummaries:
    def __init__(self, session: Session, every: int) -> None:
        """A compiled step writes its own on each `every`th step, or with 0 on none."""
        self._session, self._every, self._is_xla = session, every, False
        self._default = contextlib.ExitStack()
        # The step that is running, or None between steps.
        self.step: int | None = None

    def start(self, model: Any) -> None:
        """Become the default writer, unless there is one. It may be called again."""
        spool, self._is_xla = _spool(), bool(getattr(model, "jit_compile", False))
        if spool.owner is self or not sys.modules.get("tensorflow"):
            return
        with self._session.notices.guard("prepare for your tf.summary calls"):
            if not internals.has_summary_writer(other_than=spool.writer):
                spool.read()  # what came with no `fit` to take it
                spool.owner = self
                self._default.enter_context(
                    internals.default_summary_writer(spool.writer, spool.records, _NO_STEP)
                )

    def stop(self) -> None:
        self.copy()
        self._default.close()
        if _spool().owner is self:
            _spool().owner = None

    def copy(self) -> None:
        """Add what has been written since the last call to the run."""
        spool, session = _spool(), self._session
        if spool.may_have_news and spool.owner is self:
            with session.notices.guard("log your tf.summary calls"):
                for event in spool.read():
                    step = session.step if event.step == _NO_STEP else event.step
                    session.writer.add_summary(event.summary, step, event.wall_time)

    def may_trace(self, tf: Any) -> bool:
        """Only the step may: a model that is exported, say, must not hold our writer."""
        if self.step is None or not self._every:
            return False
        if self._is_xla or tf.__internal__.get_enclosing_xla_context():
            self._session.notices.warn(
                "the tf.summary calls inside the step are not logged, as XLA cannot run them. "
                "Compile the model with jit_compile=False, or make them in a callback."
            )
            return False
        return True

    def is_due(self) -> bool:
        return self.step is not None and self._every > 0 and self.step % self._every == 0


class _Spool:
    """The temporary file, which is made when the first summary comes."""

    def __init__(self) -> None:
        self.owner: UserSummaries | None = None
        self.may_have_news = False
        self.writer = internals.LazySummaryWriter(self._open)
        self._file_writer: Any = None
        self._offset = 0

    def records(self) -> Any:
        """TensorFlow asks this at each summary, when it is made or traced."""
        tf = sys.modules["tensorflow"]
        if self.owner is None:
            return False
        if tf.executing_eagerly():
            return True
        if not self.owner.may_trace(tf):
            return False
        return tf.reshape(tf.numpy_function(self._is_due, [], tf.bool), [])

    def read(self) -> list[Any]:
        self.may_have_news = False
        if self._file_writer is None:
            return []
        self._file_writer.flush()
        events = []
        with files.open_file(self._path) as file:
            for found in records.scan(file, self._offset):
                if isinstance(found, records.Record):
                    events.append(Event.FromString(found.payload))
                    self._offset = found.end
        return [each for each in events if each.HasField("summary")]

    def _is_due(self) -> np.bool_:
        is_due = self.owner is not None and self.owner.is_due()
        self.may_have_news |= is_due
        return np.bool_(is_due)

    def _open(self) -> Any:
        self.may_have_news = True
        if self._file_writer is None:
            tf = sys.modules["tensorflow"]
            self._folder = tempfile.TemporaryDirectory(
                prefix="layerboard-", ignore_cleanup_errors=True
            )
            with tf.init_scope():
                self._file_writer = tf.summary.create_file_writer(self._folder.name)
                self._file_writer.flush()
            (self._path,) = files.event_files(self._folder.name)
        return self._file_writer


_spool = cache(_Spool)
