"""`Board`: the callback."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from layerboard.keras.fit import Fit, numbers_in
from layerboard.keras.interception import on_first_train_function, train_function_of
from layerboard.keras.stock import BoardKeywords, StockOptions
from layerboard.keras.user_summaries import UserSummaries
from layerboard.keras_common.internals import Keras2Callback, frame_of_fit, synced
from layerboard.lifetime import at_exit
from layerboard.notices import needs
from layerboard.session.handle import Handle
from layerboard.session.options import Options
from layerboard.session.session import Session

with needs("keras", "keras"):
    # Either Keras accepts the other's callbacks, so the older one is used only where it is alone.
    if find_spec("keras") is None and find_spec("tf_keras"):
        from tf_keras.callbacks import Callback
    else:
        from keras.callbacks import Callback

if TYPE_CHECKING:
    from typing_extensions import Unpack

Logs = Mapping[str, Any] | None

_NO_EPOCH = "`fit` ran no epoch. Check `epochs` and `initial_epoch`."
_BY_HAND = (
    "Outside `fit`, Board needs `set_model`, and follows each `train_on_batch` that comes after "
    "its `on_train_batch_begin`. For a step of your own, use `watch` from layerboard.tensorflow, "
    "layerboard.jax or layerboard.torch."
)
_NO_STEP = "`fit` completed no update. Check the data, and any `gradient_accumulation_steps`."


class Board(Keras2Callback, Callback, Handle):  # type: ignore[misc]
    """Logs every layer's weights, activations, gradients and updates during `fit`.

        model.fit(x, y, callbacks=[Board()])

    It needs no data of its own. docs/options.md explains the options. It also takes the keywords
    of `keras.callbacks.TensorBoard`, but for `profile_batch`.
    """

    def __init__(self, logdir: Any = None, /, **options: "Unpack[BoardKeywords]") -> None:
        super().__init__()
        self._given: dict[str, Any] = {"logdir": logdir, **options}
        common = dict(self._given)
        self._stock = StockOptions.take_from(common)
        self._session = Session(Options.parse(common), "keras")
        self.log_dir = self.logdir  # the folder asked for, under the stock callback's name for it
        self._summaries = UserSummaries(self._session, self._stock.update_freq)
        if self._session.options.hparams:  # what held them may not survive being copied
            self._given["hparams"] = self._session.options.hparams
        # Weak, so that a Board that is kept for its findings keeps no model alive.
        self._fitted: Callable[[], Any] = lambda: None
        # Held only during a `fit`.
        self._fit: Fit | None = None
        self._next_step = self._epoch = 0
        self._stop_waiting: Callable[[], None] | None = None
        self._stage: Literal["idle", "training", "failed"] = "idle"

    # Tuners copy their callbacks for each trial. A copy has the options, and a run of its own.
    def __getstate__(self) -> dict[str, Any]:
        return self._given

    def __setstate__(self, given: dict[str, Any]) -> None:
        Board.__init__(self, **given)

    def __deepcopy__(self, memo: object) -> "Board":
        return copy.copy(self)  # `on_metrics` and `on_finding` must still reach their objects

    @property
    def model(self) -> Any:
        """The model that is or was being trained, unless it has been freed."""
        return synced(self._fitted(), Callback)

    @model.setter
    def model(self, model: Any) -> None:
        self._fitted = (lambda: None) if model is None else weakref.ref(model)

    def set_model(self, model: Any) -> None:
        self.model = model

    def on_train_begin(self, logs: Logs = None) -> None:
        self._detach()
        if self._session.enabled:
            self._stage = "training"
            self._summaries.start(
                self._fitted()
            )  # an earlier callback may begin the epoch with one

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        # Not sooner: `BackupAndRestore` sets the counter in its own `on_train_begin`.
        self._epoch = epoch
        self._begin_if_idle()
        if not (self._fit or self._lacks_train_function()):
            self._attach()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # There is no `on_train_batch_end`: having one makes Keras wait for the device every step.
        if not (self._fit and self._fit.is_current):  # a callback may have compiled the model
            self._begin_if_idle()
            if self._lacks_train_function():
                self._wait_for_train_on_batch()
                return
            self._attach()
        if self._fit and self._fit.follows_steps:
            self._fit.interception.install()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._stage == "training" and not self._fit:  # a loop of the user's own
            self._session.notices.warn(f"no training step was captured. {_BY_HAND}", key=_BY_HAND)
            if getattr(self._fitted(), "optimizer", None) is not None:
                self._attach()
        if self._fit:
            with self._session.notices.guard("log an epoch's metrics"):
                self._fit.end_epoch(epoch, logs or {})

    def on_train_end(self, logs: Logs = None) -> None:
        if self._stage == "training":
            self._warn_if_unused(_NO_EPOCH if frame_of_fit() else _BY_HAND)
        self._finish()

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._stage == "idle":
            self._warn_if_unused("Board follows training alone, so pass it to `fit`.")

    def on_test_end(self, logs: Logs = None) -> None:
        """An `evaluate` after `fit`. Validation inside `fit` is among the epoch's metrics."""
        session = self._session
        if self._stage == "idle" and session.started and session.is_same_model(self._fitted()):
            session.log(session.step, numbers_in(logs or {}, "eval", session.notices))
            session.flush()

    def on_predict_begin(self, logs: Logs = None) -> None:
        self.on_test_begin()

    def _warn_if_unused(self, why: str) -> None:
        if self._session.enabled and not self._session.started:
            self._session.notices.warn(f"nothing was logged. {why}", key=why)

    def _begin_if_idle(self) -> None:
        """A loop of the user's own may leave out `on_train_begin`."""
        if self._stage == "idle" and self._session.enabled:
            self._stage = "training"

    def _lacks_train_function(self) -> bool:
        """Outside `fit`, the model has none until its first `train_on_batch`."""
        model = self._fitted()
        if self._stage != "training":
            return False
        return model is None or (train_function_of(model) is None and not frame_of_fit())

    def _wait_for_train_on_batch(self) -> None:
        self._detach()
        if hasattr(model := self._fitted(), "make_train_function"):
            self._stop_waiting = on_first_train_function(model, self._follow_first_batch)

    def _follow_first_batch(self) -> None:
        self._attach()
        if self._fit and self._fit.follows_steps:
            self._fit.interception.install()

    def _attach(self) -> None:
        if self._stage != "training":
            return
        self._stage = "failed"
        with self._session.notices.guard("attach to the model"):
            self._detach()
            model = self._fitted()
            fits = _fits_of(model)
            if self not in fits or not fits[self].is_current:
                fits[self] = Fit(model, self._session, self._stock, self._summaries)
            first_fit = not self._session.started
            not_before = self._next_step if self._session.is_same_model(model) else 0
            batches = (self.params or {}).get("steps")
            fits[self].start(not_before, self._epoch, batches, self._release)
            self._fit, self._stage = fits[self], "training"
            self._summaries.start(model)
            if first_fit:
                # For an exception that no hook reports, or after which the state was gone.
                at_exit(self._finish_interrupted)

    def _detach(self) -> None:
        stop_waiting, self._stop_waiting = self._stop_waiting, None
        if stop_waiting:
            stop_waiting()
        if self._fit:
            self._fit.detach()

    def _release(self) -> None:
        if self._fit:
            self._next_step, self._fit = self._fit.step, None
            self._summaries.stop()

    def _finish(self) -> None:
        self._stage = "idle"
        if fit := self._fit:
            with self._session.notices.guard("log the final weights"):
                fit.end()
        self._detach()
        self._summaries.stop()
        if fit:
            # If no step could be followed, the user has already been told why.
            hint = _NO_STEP if frame_of_fit() else _BY_HAND
            self._session.finish(hint, interrupted=not fit.follows_steps)

    def _finish_interrupted(self) -> None:
        # After another `fit`, the weights are no longer those that this one left.
        if self._fit and self._fit.interception.is_same_fit:
            self._finish()


def _fits_of(model: Any) -> MutableMapping[Board, Fit]:
    """Kept on the model's `train_function`, so each lasts only while its Board and model do."""
    fits: MutableMapping[Board, Fit] = weakref.WeakKeyDictionary()
    with contextlib.suppress(TypeError):  # None, or a function that takes no attributes
        fits = vars(train_function_of(model)).setdefault("_layerboard_fits", fits)
    return fits
