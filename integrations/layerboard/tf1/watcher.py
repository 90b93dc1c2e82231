"""`Watcher`: the user's handle on a train op's run."""

from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from layerboard.session.handle import ClosableHandle
from layerboard.session.options import Options
from layerboard.tensors import Scalar
from layerboard.tf1 import replicas
from layerboard.tf1.monitor import Monitor, state_of
from layerboard.tf1.subgraph import op_of


class Watcher(ClosableHandle):
    """What `watcher_of` returns. `close` takes the final weights from the default session."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._session = monitor, monitor.run

    @property
    def logdir(self) -> str | None:  # type: ignore[override]
        """The folder really in use, which the first step settles. None without a `logdir`."""
        return super().logdir if self._session.options.logdir else None

    def sample(self) -> None:
        """Sample the next run of the train op, whatever the schedule."""
        self._monitor.request_sample()

    def finish(self, session: tf.Session) -> None:
        """Write the weights as `session` now has them, and flush. Training may go on afterwards."""
        if not hasattr(session, "run"):
            raise TypeError(f"finish needs the tf.Session that holds the weights, not {session!r}")
        self._monitor.finish(session, interrupted=False)

    def _log(self, values: Mapping[str, Scalar], step: int | None) -> None:
        self._monitor.log(values, step)

    def _close(self, interrupted: bool) -> None:
        self._monitor.finish(None, interrupted)


def register(fetch: tf.Tensor | tf.Operation, watcher: Watcher) -> None:
    """Let `watcher_of` find `watcher` from `fetch`."""
    state_of(fetch.graph).watchers[op_of(fetch).name] = watcher


def watcher_of(op: tf.Tensor | tf.Operation) -> Watcher:
    """The watcher of what `optimize_loss`, `create_train_op` or `summarize_layers` returned.

    Example:
        >>> watcher_of(train_op).finish(session)
    """
    first = replicas.copies(op)[0]
    if isinstance(first, tf.Operation) or tf.is_symbolic_tensor(first):
        state = state_of(first.graph)
        watcher: Watcher | None = state.watchers.get(op_of(first).name, state.idle_watcher)
        if watcher:
            return watcher
    raise ValueError(
        "watcher_of takes what optimize_loss, create_train_op or summarize_layers returned, not "
        f"{op!r}"
    )


def parse_options(keywords: Mapping[str, Any]) -> Options:
    options = Options.parse(keywords)
    for name in ("every", "trace_nan"):
        if getattr(options, name) and not options.logdir:
            raise ValueError(
                f"{name}={getattr(options, name)!r} needs a logdir. Without one, the layers are "
                "summarized whenever you fetch merge_all()."
            )
    return options


def checked_loss(loss: Any, function: str) -> tf.Tensor:
    tensor = None if callable(loss) else tf.convert_to_tensor(loss)
    if not tf.is_symbolic_tensor(tensor):
        raise RuntimeError(
            f"{function} needs the loss as a tensor of a graph, not {loss!r}. Build the model "
            "under `with tf.Graph().as_default():`, or call disable_eager_execution() first. For "
            "a Keras model, use layerboard.keras.Board."
        )
    return tensor
