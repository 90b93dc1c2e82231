"""Noticing updates that no hook can see, by the optimizer's own count of them."""

from layerboard.keras_common.tape.loop import Loop
from layerboard.session.session import Session

_WRAP = "Write train_step = watcher.wrap(train_step), or wrap model.train_on_batch."
_XLA = f"a step with jit_compile=True cannot be seen into, so no sample is taken. {_WRAP}"
_TRACED = (
    "the optimizer makes updates that cannot be seen, as in a tf.function that was traced before "
    f"`watch`, so no sample is taken. Call `watch` before the first step. Or else: {_WRAP}"
)


class UnseenUpdates:
    def __init__(self, loop: Loop, session: Session) -> None:
        self._loop, self._session = loop, session
        self.are_known = False
        # The optimizer's latest count, and what it was before it first moved.
        self._counted = loop.counter()
        self._moved_from: int | None = None

    def note_xla(self) -> None:
        self._tell(_XLA)

    def count(self, is_last: bool = False) -> None:
        loop = self._loop
        if loop.has_seen_an_update:
            return
        before, now = self._counted, loop.counter()
        self._counted = now
        if now == before and not (is_last and self._moved_from is not None):
            return
        if self.are_known or self._moved_from is not None or is_last:
            self._tell(_TRACED)
            loop.start(self._moved_from if now == before else before)
            loop.skip(now - loop.step)
        else:  # the first time, a checkpoint may have been restored
            self._moved_from, self._session.step = before, max(now - 1, 0)

    def _tell(self, message: str) -> None:
        self.are_known = True
        self._session.notices.warn(message, key="no sample")
