"""Every private name of Keras that the adapter uses.

Where a release lacks one, there is one warning, and what depends on it is left out of the log.
The functions that only a replay calls just raise, as a failed replay has that effect already.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from layerboard.notices import Notices

_STEPS = "anything but the epochs' metrics and the final weights"
_GRAPH = "the graph of a model whose step is not replayed"
_AFTER_AN_ERROR = "the final weights of a `fit` that raises, until the process exits"
# The first release known to stack the batches of an execution for JAX.
_STACKING_RELEASE = (3, 16)


class Node(NamedTuple):
    """One call of a layer or operation in a functional model. `key` and `parents` are ids."""

    key: int
    layer: Any
    parents: list[int]
    is_input: bool
    outputs: Any


class Keras2Callback:
    """What Keras 2 asks of every callback, even of one that derives from Keras 3's."""

    def __init__(self) -> None:
        super().__init__()
        # Keras 2 would otherwise fetch every batch's logs for us.
        self._supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False


class Internals:
    """`library` is the module `keras` or `tf_keras`."""

    def __init__(self, library: Any, notices: Notices) -> None:
        self._library, self._notices = library, notices

    # ---- Layers ----

    def sublayers(self, layer: Any) -> list[Any]:
        if hasattr(type(layer), "layers"):
            with contextlib.suppress(AttributeError):
                return list(layer.layers)
        if self._has(layer, "_flatten_layers", "layers in nested containers"):
            return list(layer._flatten_layers(include_self=False, recursive=False))
        return [each for each in held_by(layer) if isinstance(each, self._library.layers.Layer)]

    def nodes(self, model: Any) -> list[Node]:
        """The calls that make up a functional or built sequential model, first to last."""
        kinds = {base.__name__ for base in type(model).__mro__ if is_from_keras(base)}
        if not (kinds & {"Functional", "Sequential"} and getattr(model, "inputs", None)):
            return []
        try:
            by_depth = (model if "Functional" in kinds else model._functional)._nodes_by_depth
            return [
                Node(
                    id(node),
                    node.operation if hasattr(node, "operation") else node.layer,
                    list(map(id, node.parent_nodes)),
                    node.is_input,
                    node.outputs,
                )
                for depth in sorted(by_depth, reverse=True)
                for node in by_depth[depth]
            ]
        except AttributeError as error:
            self._report(str(error.name), _GRAPH)
            return []

    def recomputes(self, layer: Any) -> bool:
        """Whether the backward pass may run this layer's `call` again."""
        if not hasattr(layer, "rematerialized_call"):
            return False
        lost = "the outputs of layers that are called from outside the model's `call`"
        return not self._has(layer, "_remat_mode", lost) or bool(layer._remat_mode)

    def mask_of(self, tensor: Any) -> Any:
        """Keras 3 keeps the masks of JAX's arrays, which take no attribute, in a table."""
        masking = sys.modules.get(f"{self._library.__name__}.src.backend.common.masking")
        read = getattr(masking, "get_keras_mask", None)
        return read(tensor) if read else getattr(tensor, "_keras_mask", None)

    def copy_mask(self, tensor: Any, to: Any) -> None:
        if (mask := self.mask_of(tensor)) is not None:
            masking = sys.modules[f"{self._library.__name__}.src.backend.common.masking"]
            masking.set_keras_mask(to, mask)

    def backend_function(self, path: str) -> list[tuple[Any, str]]:
        """The module and the name by which Keras 3's own code calls one of `keras.ops`."""
        if not hasattr(self._library, "ops"):
            return []
        backend = sys.modules.get(f"{self._library.__name__}.src.backend")
        part, name = path.split(".")
        module = getattr(getattr(backend, "ops", backend), part, None)
        lost = f"what layers give to keras.ops.{name}"
        is_known = hasattr(self._library.ops, name) and self._has(module, name, lost)
        return [(module, name)] if is_known else []

    # ---- Losses ----

    def settings_of(self, loss: Any) -> dict[str, Any] | None:
        """The arguments, such as `from_logits`, that a loss passes to its function."""
        known = self._has(loss, "_fn_kwargs", "the settings of the loss")
        return dict(loss._fn_kwargs) if known else None

    # ---- Optimizers ----

    def micro_batch_counter(self, optimizer: Any) -> Any:
        """The variable that counts micro-batches, where `iterations` counts updates, or None."""
        return optimizer._iterations if self._has(optimizer, "_iterations", _STEPS) else None

    def norm_of_clipping(self) -> list[tuple[Any, str]]:
        """The module and the name of the function that Keras 3's `global_clipnorm` calls."""
        module = sys.modules.get(f"{self._library.__name__}.src.optimizers.base_optimizer")
        is_known = self._has(module, "global_norm", "the gradient's norm between samples")
        return [(module, "global_norm")] if is_known else []

    def variables_of(self, optimizer: Any) -> Sequence[Any]:
        """The variables that an optimizer was built for."""
        known = self._has(optimizer, "_trainable_variables", "gradients")
        return optimizer._trainable_variables if known else ()

    def accumulator(self, optimizer: Any, variable: Any) -> Any:
        """The variable that sums a gradient over micro-batches, or None."""
        names = ("_accumulated_gradients", "_get_variable_index")
        if all(self._has(optimizer, name, "gradients") for name in names):
            return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]
        return None

    def learning_rate_of(self, optimizer: Any) -> Any:
        """A variable, a schedule, a function or None. The public name gives only its value."""
        if self._library.__name__ != "keras" and isinstance(
            optimizer, self._library.optimizers.legacy.Optimizer
        ):
            return optimizer.learning_rate
        known = self._has(optimizer, "_learning_rate", "the learning rate")
        return optimizer._learning_rate if known else None

    # ---- `fit` ----

    def has_train_function(self, model: Any) -> bool:
        if "train_function" not in vars(model):
            self._report("train_function", _STEPS)
        return "train_function" in vars(model)

    def loop_of_fit(self) -> tuple[Any, Any]:
        """The `CallbackList` and the data iterator of the `fit` that called us, or Nones."""
        if (frame := frame_of_fit()) is None:  # a loop of the user's own
            return None, None
        values, callback_list = frame.f_locals.values(), self._library.callbacks.CallbackList
        callbacks = next((each for each in values if isinstance(each, callback_list)), None)
        data = next((each for each in values if hasattr(type(each), "catch_stop_iteration")), None)
        if callbacks is None or data is None:
            self._report("catch_stop_iteration" if callbacks else "CallbackList", _AFTER_AN_ERROR)
        return callbacks, data

    # ---- JAX ----

    def stacks_batches(self) -> bool | None:
        """Whether Keras hands JAX the batches of one execution as one item. None if unknown."""
        adapters = sys.modules.get("keras.src.trainers.data_adapters.data_adapter_utils")
        release = tuple(map(int, self._library.__version__.split(".")[:2]))
        if release < _STACKING_RELEASE:
            return hasattr(adapters, "PartialBatchList")
        return self._has(adapters, "PartialBatchList", _STEPS) or None

    def store_jax_state(self, model: Any, state: Sequence[Any]) -> None:
        """Give the model's variables their values, which `fit` holds while it runs."""
        sync = getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None)
        # The attribute does not exist before the first step, so ask the method that reads it.
        if sync is None or "_jax_state" not in sync.__code__.co_names:
            self._report("_jax_state", "the weights that `on_finding` sees in the model")
            return
        groups = ("trainable", "non_trainable", "optimizer", "metrics")
        model._jax_state = {
            f"{name}_variables": each for name, each in zip(groups, state, strict=True)
        }
        sync()

    def _has(self, owner: Any, name: str, lost: str) -> bool:
        if not (found := hasattr(owner, name)):
            self._report(name, lost)
        return found

    def _report(self, name: str, lost: str) -> None:
        self._notices.warn(
            f"this release of Keras has no {name}, so layerboard cannot get at {lost}. The rest "
            "is logged. A newer layerboard may know this release.",
            key=lost,
        )


@contextlib.contextmanager
def keeping_seeds_of_keras_2(library: Any, layers: Iterable[Any]) -> Iterator[None]:
    """A seeded Keras 2 layer moves on to another seed each time that it is traced."""
    random_layer = library.__internal__.layers.BaseRandomLayer
    generators = [each._random_generator for each in layers if isinstance(each, random_layer)]
    seeds = [each._seed for each in generators]
    try:
        yield
    finally:
        for generator, seed in zip(generators, seeds, strict=True):
            generator._seed = seed


def compiled_step_of_keras_2(model: Any) -> Any:
    return model.train_tf_function


def synced(model: Any, callback_class: type) -> Any:
    """The model, with up-to-date variables. A callback's `model` is the public way to get that."""
    callback = callback_class()
    callback.set_model(model)
    return callback.model


def strategy_of(optimizer: Any) -> Any:
    """TensorFlow's distribution strategy under which it was made, or None."""
    return getattr(optimizer, "_distribution_strategy", None)


def storage_of(variable: Any) -> Any:
    """A variable's own tensor. Under mixed precision, `value` is a cast of it."""
    return variable._value


def has_logits(tensor: Any) -> bool:
    """Whether Keras has kept what went into the softmax or the sigmoid that gave this tensor."""
    return hasattr(tensor, "_keras_logits")


def inherited_training() -> Any:
    """What Keras 3 passes to a layer that is called without `training`: the last one given."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    read = getattr(state, "get_global_attribute", None)
    return getattr(read("current_call_ctx"), "training", None) if read else NotImplemented


def frame_of_fit() -> FrameType | None:
    """That of the Keras `fit` that has called us, if one has."""
    frame: FrameType | None = sys._getframe()
    while frame and not _is_fit(frame):
        frame = frame.f_back
    return frame


def is_called_by_fit() -> bool:
    """Whether Keras's `fit` called the function that asks."""
    return _is_fit(sys._getframe(2))


def is_from_keras(definition: Any) -> bool:
    """Of a class or a function."""
    return _is_keras(getattr(definition, "__module__", None) or "")


def held_by(owner: Any) -> Iterator[Any]:
    """An object's attributes, and the items of those that are lists, tuples or dictionaries."""
    for value in list(vars(owner).values()):
        if isinstance(value, dict):
            yield from value.values()
        elif isinstance(value, list | tuple):
            yield from value
        else:
            yield value


def _is_fit(frame: FrameType) -> bool:
    return frame.f_code.co_name == "fit" and _is_keras(frame.f_globals.get("__name__", ""))


def _is_keras(module: str) -> bool:
    return module.partition(".")[0] in ("keras", "tf_keras")
