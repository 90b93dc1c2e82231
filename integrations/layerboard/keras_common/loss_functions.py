"""What a Keras loss computes, and the shapes in which it takes its arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from layerboard.keras_common import internals
from layerboard.keras_common.inventory import dtype_name
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.setup import (
    ABSOLUTE,
    BINARY,
    CATEGORICAL,
    LOGITS,
    PROBABILITIES,
    SQUARED,
    VALUES,
)
from layerboard.session.batches import LossCall

_SPARSE = "sparse_categorical_crossentropy"
_FUNCTIONS = {
    "categorical_crossentropy": CATEGORICAL,
    _SPARSE: CATEGORICAL,
    "binary_crossentropy": BINARY,
    "mean_squared_error": SQUARED,
    **dict.fromkeys(("mean_absolute_error", "huber", "log_cosh"), ABSOLUTE),
}


class LossFunction(NamedTuple):
    """All of a `LossCall` but its tensors. `order` is first, as compilers sort a result's keys."""

    order: int
    name: str
    function: str
    expects: str
    is_sparse: bool
    class_axis: int
    ignored_label: int | None
    layer: str = ""
    activation: str | None = None

    def call(self, targets: Any, predictions: Any, value: Any, masks: Sequence[Any]) -> LossCall:
        targets, predictions = self._aligned(targets, predictions)
        return LossCall(
            self.name,
            predictions,
            targets,
            self.function,
            self.expects,
            value,
            self.layer,
            self.activation,
            self.class_axis,
            self.ignored_label,
            masks,
        )

    def _aligned(self, targets: Any, predictions: Any) -> tuple[Any, Any]:
        """Keras adds or drops a last axis of 1 where the ranks differ by one."""
        given, made = tuple(targets.shape), tuple(predictions.shape)
        may_be_sparse = not self.function and "int" in dtype_name(targets.dtype) and made[-1] > 1
        if self.is_sparse or may_be_sparse:
            has_spare_axis = len(given) == len(made) > 1 and given[-1] == 1
            return (targets[..., 0] if has_spare_axis else targets), predictions
        if len(made) == len(given) + 1 and made[-1] == 1:
            return targets[..., None], predictions
        if len(given) == len(made) + 1 and given[-1] == 1:
            return targets, predictions[..., None]
        return targets, predictions


def loss_function(watched: WatchedModel, loss: Any, predictions: Any, order: int) -> LossFunction:
    wrapped: Any = getattr(loss, "fn", None)
    is_stock = internals.is_from_keras(wrapped) and internals.is_from_keras(type(loss).call)
    settings = watched.internals.settings_of(loss) if is_stock else None
    own_name, settings = ("", {}) if settings is None else (wrapped.__name__, settings)
    function, expects = _FUNCTIONS.get(own_name, ""), VALUES
    if function in (CATEGORICAL, BINARY):
        # On TensorFlow, the loss goes back to the logits of a softmax or a sigmoid by itself.
        is_undone = watched.backend == "tensorflow" and internals.has_logits(predictions)
        expects = LOGITS if settings.get("from_logits") and not is_undone else PROBABILITIES
    axis, ignored = settings.get("axis", -1), settings.get("ignore_class")
    return LossFunction(
        order,
        str(loss.name or own_name or type(loss).__name__),
        function,
        expects,
        own_name == _SPARSE,
        axis if function == CATEGORICAL and isinstance(axis, int) else -1,
        None if ignored is None else int(ignored),
    )
