"""`watch`, and the function that it returns."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from layerboard import lifetime
from layerboard.backends.jax.step.replay import is_jitted
from layerboard.backends.jax.step.trees import is_module
from layerboard.jax.loop import Loop
from layerboard.session.handle import ClosableHandle
from layerboard.session.options import Keywords, Options
from layerboard.session.session import Session
from layerboard.tensors import as_step

if TYPE_CHECKING:
    from typing_extensions import Unpack


def watch(
    step: Callable[..., Any], /, *, start_step: int | None = None, **options: "Unpack[Keywords]"
) -> "Watcher":
    """Log every layer of the model that `step` trains. Call the result in its place.

    Args:
        step: A jitted function that makes one update. Its first argument is the model: a Flax NNX
            module, a `TrainState` or a pytree of parameters.
        start_step: The number of updates already made. By default it is read from the state.
        **options: `logdir`, `every`, `include` and the others in docs/options.md.

    Example:
        >>> train_step = watch(train_step)
        >>> for batch in batches:
        ...     state, loss = train_step(state, batch)
    """
    parsed = Options.parse(options)
    if not callable(step) or is_module(step):
        raise TypeError(
            f"watch() needs the function that makes one update, not a {type(step).__name__}. "
            "Write train_step = watch(train_step)."
        )
    start = None if start_step is None else as_step(start_step, "start_step")
    if start is not None and start < 0:
        raise ValueError(f"start_step counts the updates made, so it cannot be {start}")
    if isinstance(step, Watcher):  # as when a notebook's cell is run again
        step._close(interrupted=True)  # noqa: SLF001 - of this very class
        step = step.__wrapped__
    # Tracing a function with side effects, such as a list of losses, would leave tracers in them.
    return Watcher(step, start, parsed, bool(options.get("replay", is_jitted(step))))


class Watcher(ClosableHandle):
    """The step, with the members of a handle. It logs until it is closed or freed."""

    __wrapped__: Callable[..., Any]
    _loop: Loop | None = None

    def __init__(
        self, step: Callable[..., Any], start: int | None, options: Options, replays: bool
    ) -> None:
        functools.update_wrapper(self, step, updated=())
        self._session = session = Session(options, "jax")
        self._thread = threading.current_thread()
        if not session.enabled:
            return
        self._loop = Loop(step, session, start, replays)
        lifetime.at_exit(self.close)
        if options.replay and not replays:
            session.notices.warn(
                "the step is not a jitted function, so it is not replayed, and only its weights "
                "and updates are logged. Watch what `jax.jit` or `nnx.jit` returns, or pass "
                "replay=True if the step has no side effects, or replay=False to silence this."
            )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._loop is None:
            return self.__wrapped__(*args, **kwargs)
        return self._loop.run(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """Such as `lower`, of the jitted function."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"<Watcher of {self.__wrapped__!r}>"

    def __del__(self) -> None:
        # The collector may run on the very thread that a flush would wait for.
        if self._loop and threading.current_thread() is self._thread:
            with contextlib.suppress(Exception):
                self.close()

    def _close(self, interrupted: bool) -> None:
        loop, self._loop = self._loop, None
        if loop:
            loop.end(interrupted)
        else:
            self._session.flush()
