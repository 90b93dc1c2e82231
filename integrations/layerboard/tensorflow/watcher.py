"""`watch`, and the handle that it returns."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from layerboard import lifetime
from layerboard.keras_common.internals import is_from_keras
from layerboard.keras_common.optimizers import unwrapped
from layerboard.keras_common.tape import hooks
from layerboard.keras_common.tape.replay import is_replayable
from layerboard.session.handle import ClosableHandle
from layerboard.session.options import Keywords, Options
from layerboard.session.session import Session
from layerboard.tensorflow.follower import Follower
from layerboard.tensorflow.wrapped import Wrapped
from layerboard.tensors import Scalar

if TYPE_CHECKING:
    from typing_extensions import Unpack


def watch(model: Any, optimizer: Any = None, **options: "Unpack[Keywords]") -> "Watcher":
    """Log every layer of `model` while `optimizer` trains it. The loop needs no change.

    Args:
        model: A Keras model or a `tf.Module`; or several by name, as in `{"generator": G}`.
        optimizer: A Keras optimizer, or a list of them, of which the first counts the steps. By
            default it is the one that the model was compiled with.
        **options: `logdir`, `every`, `include` and the others in docs/options.md.

    Example:
        >>> watcher = watch(model, optimizer)
        >>> for x, y in dataset:
        ...     loss = train_step(x, y)
    """
    parsed = Options.parse(options)
    if not tf.executing_eagerly():
        raise RuntimeError(
            "call watch() outside any tf.function. For graphs and sessions, use layerboard.tf1."
        )
    return Watcher(_root_of(model), _optimizers_of(model, optimizer), parsed)


class Watcher(ClosableHandle):
    """Made by `watch`. It works until it is closed, or it and the optimizer are freed."""

    def __init__(self, model: Any, optimizers: Sequence[Any], options: Options) -> None:
        self._session = Session(options, "tensorflow")
        self._follower: Follower | None = None
        if not self._session.enabled:
            return
        for earlier in hooks.listeners():
            if any(id(each) in earlier.indexes for each in optimizers):
                earlier.close(interrupted=True)
        self._follower = Follower(model, optimizers, self._session)
        lifetime.at_exit(self._follower.close)

    def wrap(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """A step with `jit_compile=True` that can be sampled. Call the result in its place.

        `step` is the outermost `tf.function`, or a model's `train_on_batch`.
        """
        step = step.__wrapped__ if isinstance(step, Wrapped) else step
        if not is_replayable(step):
            raise TypeError(
                f"wrap() takes a tf.function or a model's train_on_batch, not {step!r}. Any other "
                "function is seen without it."
            )
        return Wrapped(step, self._follower) if self._follower else step

    def sample(self) -> None:
        """Sample the next step, whatever the schedule. With several processes, call it in all."""
        if follower := self._follower:
            with follower.replanning():
                session = self._session
                session.request_sample(follower.loop.next_step if session.started else None)

    def flush(self) -> None:
        """Wait until everything logged so far is in the file."""
        if self._follower:
            self._follower.catch_up()
        super().flush()

    def __reduce__(self) -> tuple[Any, ...]:
        # A model or a checkpoint may hold its watcher, and a copy must log nothing.
        return type(None), ()

    def _log(self, values: Mapping[str, Scalar], step: int | None) -> None:
        # A loss may call for a sample.
        with self._follower.replanning() if self._follower else contextlib.nullcontext():
            super()._log(values, step)

    def _close(self, interrupted: bool) -> None:
        if follower := self._follower:
            self._follower = None
            follower.close(interrupted)
        else:
            self._session.flush()


class _Networks(tf.Module):  # type: ignore[misc]
    """Holds several models, under their names."""


def _root_of(model: Any) -> Any:
    networks = model if isinstance(model, Mapping) and model else {"model": model}
    for name, each in networks.items():
        if not isinstance(name, str) or not (isinstance(each, tf.Module) or _is_a("Layer", each)):
            raise TypeError(
                f"watch() needs a Keras model or a tf.Module, not {type(each).__name__}. For "
                "several networks, pass a dict, such as {'generator': G, 'critic': D}."
            )
    if networks is not model:
        return model
    root: Any = _Networks()
    vars(root).update(networks)
    return root


def _optimizers_of(model: Any, given: Any) -> list[Any]:
    given = getattr(model, "optimizer", None) if given is None else given
    optimizers = list(given) if isinstance(given, list | tuple) and given else [given]
    for each in optimizers:
        if not (any(map(is_from_keras, type(each).__mro__)) and hasattr(each, "apply_gradients")):
            raise TypeError(
                f"watch() needs the Keras optimizer that trains the model, or a list of them, as "
                f"in watch(model, optimizer). It got {each!r}. Options go by keyword."
            )
        if hasattr(each, "stateless_apply") and not _is_a("TFOptimizer", unwrapped(each)):
            raise ValueError("Keras is not on its TensorFlow backend. Use layerboard.keras.Board.")
    return list({id(each): each for each in optimizers}.values())


def _is_a(name: str, value: Any) -> bool:
    return any(is_from_keras(base) and base.__name__ == name for base in type(value).__mro__)
