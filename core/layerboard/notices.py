"""How layerboard speaks to the user, and how it keeps its own failures away from training."""

import contextlib
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType, TracebackType
from typing import Any

STRICT_HINT = "Pass strict=True to see the traceback."
REPLAY_HINT = (
    "What needs no replay is still logged. Pass replay=False to silence this, or strict=True to "
    "see the traceback."
)
_PREFIX = "layerboard: "
_NOT_THE_USER = frozenset(
    {"layerboard", "contextlib", "torch", "lightning", "pytorch_lightning"}
    | {"keras", "tf_keras", "tensorflow", "jax", "transformers", "accelerate"}
)
# Control characters, line separators, overrides of the writing direction, and surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class LayerboardWarning(UserWarning):
    """Something could not be logged or read as asked."""


def say(*lines: str) -> None:
    """Print to stderr, or to the original one if that is unusable. Never raises."""
    text = _PREFIX + _block(lines)
    for name in ("stderr", "__stderr__"):
        stream: Any = getattr(sys, name, None)
        with contextlib.suppress(Exception):  # it may be closed, None, or anything of the user's
            encoding = getattr(stream, "encoding", None) or "utf-8"
            try:
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            finally:
                flush_or_discard(stream)
            return


def flush_or_discard(stream: Any) -> None:
    """Text that a broken stream still holds at exit makes Python's exit status 120."""
    with contextlib.suppress(Exception):
        try:
            stream.flush()
        except OSError:
            raw = stream.buffer.raw
            raw.write = len  # a buffer has no other way to be emptied
            try:
                stream.flush()
            finally:
                del raw.write


def one_line(text: str) -> str:
    """Names are the user's text: they must not break a line or drive the terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def warn(*lines: str, at: tuple[str, int] | None = None) -> None:
    """Warn at the user's own line, such as the one that calls `fit` or `optimizer.step`.

    A finding is about a run and not a line of code, so it is `at` the run's folder and the step.
    Python's record of warnings given is left out, or a notebook's second run would get none.
    """
    frame = sys._getframe()
    while frame.f_back and _module_of(frame).partition(".")[0] in _NOT_THE_USER:
        frame = frame.f_back
    text = _block(lines) if at else _PREFIX + _block(lines)
    file, line = (one_line(at[0]), at[1]) if at else (frame.f_code.co_filename, frame.f_lineno or 0)
    try:
        warnings.warn_explicit(text, LayerboardWarning, file, line, _module_of(frame))
    except LayerboardWarning:
        raise
    except Exception:  # stderr is closed, or the user's own `showwarning` has failed
        say(*lines)
    flush_or_discard(getattr(sys, "stderr", None))


@contextlib.contextmanager
def needs(extra: str, *packages: str, also: str | None = None) -> Iterator[None]:
    """Turn a failed import of one of `packages` into the command that installs it, and `also`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in packages:
            raise
        more = f" {also}" if also else ""
        raise ModuleNotFoundError(
            f"This part of layerboard needs {error.name}, which is not installed. Run "
            f'`pip install ".[{extra}]"{more}` in a clone of layerboard, or '
            f"`pip install {packages[0]}{more}`.",
            name=error.name,
        ) from error


def cause_of(error: Exception) -> str:
    try:
        return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:300]
    except Exception:  # its `__str__` may be the user's
        return type(error).__name__


def _block(lines: Sequence[str]) -> str:
    return "\n  ".join(map(one_line, lines))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class Notices:
    """The warnings of one run: each is given once."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self._given: set[str] = set()

    def warn(self, message: str, key: str | None = None) -> None:
        """Warn about a limit or a likely mistake. Messages that share a `key` count as one."""
        key = key or message
        if key not in self._given:
            self._given.add(key)
            self.tell([message])

    def tell(self, lines: Sequence[str], at: tuple[str, int] | None = None) -> None:
        """Warn, even if the same has been said before."""
        try:
            warn(*lines, at=at)
        except LayerboardWarning:
            # A warnings-as-errors filter must not let us end the run.
            if self.strict:
                raise
            say(*lines)

    def fail(self, action: str, error: Exception, remedy: str = STRICT_HINT) -> None:
        """Report that we could not do `action`: raise if strict, and otherwise warn once."""
        if self.strict:
            raise error
        if action in self._given:
            return
        self.warn(f"could not {action} ({cause_of(error)}). Training goes on. {remedy}", key=action)

    def guard(self, action: str, remedy: str = STRICT_HINT) -> "Guard":
        """A reusable context in which any exception is a failure to do `action`."""
        return Guard(self, action, remedy)


class Mailbox:
    """Notices from a background thread, held until the user's thread can be given them."""

    def __init__(self, notices: Notices) -> None:
        self.notices = notices
        self._held: dict[str, Callable[[], None]] = {}

    def __bool__(self) -> bool:
        return bool(self._held)

    def warn(self, message: str) -> None:
        self._held[message] = partial(self.notices.warn, message)

    def fail(self, action: str, error: Exception, remedy: str) -> None:
        self._held.setdefault(action, partial(self.notices.fail, action, error, remedy))

    def deliver(self) -> None:
        for key in list(self._held):
            if give := self._held.pop(key, None):
                give()


class Guard:
    # A class rather than a generator: it is entered once per tensor.
    __slots__ = ("_action", "_notices", "_remedy")

    def __init__(self, notices: Notices, action: str, remedy: str) -> None:
        self._notices, self._action, self._remedy = notices, action, remedy

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or self._notices.strict:
            return False
        self._notices.fail(self._action, error, self._remedy)
        return True
