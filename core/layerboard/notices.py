"""How layerboard speaks to the user, and how it keeps its own failures away from training."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from types import TracebackType

STRICT_HINT = "Pass strict=True to see the traceback."


class LayerboardWarning(UserWarning):
    """Something could not be logged or read as asked."""


def say(message: str) -> None:
    """Print one line to stderr, whatever its encoding, and even if it is closed."""
    line = f"layerboard: {message}".encode(errors="backslashreplace").decode()
    with contextlib.suppress(OSError, ValueError):
        print(line, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    warnings.warn(f"layerboard: {message}", LayerboardWarning, stacklevel=2)


@contextlib.contextmanager
def needs(extra: str, *packages: str) -> Iterator[None]:
    """Turn a failed import of one of `packages` into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in packages:
            raise
        raise ModuleNotFoundError(
            f"This part of layerboard needs {error.name}, which is not installed. Run "
            f'`pip install ".[{extra}]"` in a clone of layerboard, or `pip install {packages[0]}`.',
            name=error.name,
        ) from error


class Notices:
    """The warnings of one run: each is given once."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self._given: set[str] = set()

    def warn(self, message: str, key: str | None = None) -> None:
        """Warn about a limit or a likely mistake. Messages that share a `key` count as one."""
        key = key or message
        if key in self._given:
            return
        self._given.add(key)
        try:
            warn(message)
        except LayerboardWarning:
            # A warnings-as-errors filter must not let us end the run.
            if self.strict:
                raise
            say(message)

    def fail(self, action: str, error: Exception, remedy: str = STRICT_HINT) -> None:
        """Report that we could not do `action`: raise if strict, and otherwise warn once."""
        if self.strict:
            raise error
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
        self.warn(f"could not {action} ({cause}). Training goes on. {remedy}", key=action)

    def guard(self, action: str, remedy: str = STRICT_HINT) -> "Guard":
        """A reusable context in which any exception is a failure to do `action`."""
        return Guard(self, action, remedy)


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
