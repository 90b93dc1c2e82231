"""`Summarizer`: a session that hands each sample back, for a writer of the user's own."""

from collections.abc import Callable, Mapping, Sequence

from layerboard.format import summaries
from layerboard.format.messages import Event
from layerboard.model.layers import Call, Layer
from layerboard.session.log import RunLog
from layerboard.session.sample import SampleBuilder
from layerboard.session.session import Session
from layerboard.storage.off import Discard
from layerboard.storage.sink import Job
from layerboard.tensors import Scalar
from layerboard.writer import SessionWriter, Writer


class Summarizer(Session):
    """It makes no folder and has no schedule."""

    @property
    def writer(self) -> Writer:
        self._refuse()
        return SessionWriter(Discard(""), self.notices)

    def log(self, step: int, values: Mapping[str, Scalar], once: bool = False) -> None:
        self._refuse()

    def is_scheduled(self, step: int) -> bool:
        return True

    def describe(
        self,
        layers: Sequence[Layer],
        calls: Sequence[Call] = (),
        graph_def: Callable[[], bytes] | None = None,
    ) -> None:
        super().describe(layers, calls)
        self._graph = None  # a summary cannot hold one

    def summary(self, sample: SampleBuilder) -> bytes:
        """Commit a sample, as a serialized `Summary` that needs no earlier one to be read."""
        collected = _Collected("")
        collected.parts = [summaries.hparams(self.options.hparams)] if self.options.hparams else []
        self._recording.log = RunLog(collected, self.options.layer_scalars)
        sample.commit()
        return b"".join(collected.parts)

    def _refuse(self) -> None:
        if self.enabled:
            self.notices.warn(
                "log() and writer need a logdir, and what they are given is left out. Pass one, "
                "or write the values with your own FileWriter."
            )


class _Collected(Discard):
    """Takes the place of the queue to the disk."""

    parts: list[bytes]

    def put(self, job: Job, size: int = 0, essential: str | None = None) -> None:
        self.parts += [Event.FromString(event).summary.SerializeToString() for event in job()]
