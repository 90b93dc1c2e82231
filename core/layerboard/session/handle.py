"""What the user gets from every adapter."""

from collections.abc import Mapping
from functools import lru_cache
from types import NoneType, TracebackType
from typing import Any, TypeVar

from layerboard.diagnosis.finding import Finding
from layerboard.session.session import Session
from layerboard.tensors import Scalar, as_scalars, as_step, flattened
from layerboard.writer import Writer

_Self = TypeVar("_Self", bound="ClosableHandle")


class Handle:
    """The same members in every framework. A subclass provides `_session`."""

    _session: Session

    @property
    def logdir(self) -> str:
        """The folder really in use, which is settled when training starts."""
        return self._session.logdir

    @property
    def findings(self) -> list[Finding]:
        """What the diagnosis has found so far, the likeliest cause first."""
        return self._session.findings

    @property
    def writer(self) -> Writer:
        """The run's `Writer`, for text, images and the like. It is silent on ranks above 0."""
        writer: Writer = vars(self).get("writer") or self._session.writer
        return writer

    @writer.setter
    def writer(self, writer: Any) -> None:
        vars(self)["writer"] = writer  # a user's subclass may keep one of its own under this name

    def log(
        self,
        values: Mapping[str, Any] | None = None,
        /,
        step: int | None = None,
        commit: bool | None = None,
        **named: Any,
    ) -> None:
        """Log numbers and text at the update just made, or at `step`.

        It takes what `wandb.log` does. Nested names are joined by `/`, None is left out, and
        `commit` changes nothing, as values of one step need not come in one call.
        """
        if values is None and isinstance(named.get("data"), Mapping):  # wandb's name for them
            values = named.pop("data")
        if values is not None and not isinstance(values, Mapping):
            raise TypeError(
                f"log() takes names with its values, as in log(loss=loss) or "
                f"log({{'train/loss': loss}}), not a bare {type(values).__name__}"
            )
        at = None if step is None else as_step(step, "step")
        if not self._session.enabled:
            return
        numbers = flattened({**values, **named} if values else named)
        others = {tag: each for tag, each in numbers.items() if _is_no_number(each.__class__)}
        for tag, value in others.items():
            del numbers[tag]
            self._log_other(tag, value, self._latest_step() if at is None else at)
        self._log(as_scalars(numbers), at)

    def sample(self) -> None:
        """Sample the next step, whatever the schedule. With several processes, call it in all."""
        self._session.request_sample()

    def flush(self) -> None:
        """Wait until everything logged so far is in the file."""
        self._session.flush()

    def _log(self, values: Mapping[str, Scalar], step: int | None) -> None:
        self._session.log(self._session.step if step is None else step, values)

    def _latest_step(self) -> int:
        return self._session.step

    def _log_other(self, tag: str, value: Any, step: int) -> None:
        writer = self._session.writer
        if isinstance(value, str):
            writer.add_text(tag, value, step)
        elif hasattr(value, "savefig"):
            writer.add_figure(tag, value, step, close=False)
        elif hasattr(getattr(value, "image", None), "convert"):  # a wandb.Image
            writer.add_image(tag, value.image.convert("RGBA"), step, dataformats="HWC")
        elif value is not None:
            self._session.notices.warn(
                f"log() leaves out {tag!r}, which is a {type(value).__name__}. The methods of "
                "`writer` take histograms, sound, video and the like."
            )


class ClosableHandle(Handle):
    """For a training loop whose end only the user knows. It is a context manager."""

    def close(self) -> None:
        """Write the final weights, and flush."""
        self._close(interrupted=False)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(interrupted=error is not None)

    def _close(self, interrupted: bool) -> None:
        """If `interrupted`, the other ranks may not be closing, and must not be waited for."""
        raise NotImplementedError


@lru_cache(maxsize=64)
def _is_no_number(kind: type) -> bool:
    """Of those that `wandb.log` takes. Any other value must be a number, or it raises."""
    library = kind.__module__.partition(".")[0]
    return issubclass(kind, str | NoneType) or library in ("wandb", "matplotlib")
