"""Intercepting a model's `train_function`, one call at a time."""

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Interception:
    """Has the next call go through `run(train_function, arguments)`.

    Between steps the model is as it was, whoever saves or copies it. It is changed through `vars`,
    as Keras tracks what is assigned to it.
    """

    def __init__(self, model: Any, run: Callable[[Function, tuple[Any, ...]], Any]) -> None:
        self._model, self._run = model, run
        self._history = None
        self._wrapper: _Wrapper | None = None

    @property
    def is_same_fit(self) -> bool:
        """Keras does not say when a `fit` is interrupted, but the next one has a new history."""
        return getattr(self._model, "history", None) is self._history

    def install(self) -> None:
        self.remove()
        # Noted at each step, as in some releases a callback's `evaluate` replaces it too.
        self._history = getattr(self._model, "history", None)
        if function := vars(self._model).get("train_function"):
            self._wrapper = vars(self._model)["train_function"] = _Wrapper(function, self._call)

    def remove(self) -> None:
        """Take our wrapper out, even from under those of other Boards."""
        ours, self._wrapper, holder = self._wrapper, None, vars(self._model)
        while isinstance(wrapper := holder.get("train_function"), _Wrapper):
            if wrapper is ours:
                holder["train_function"] = wrapper.train_function
            else:
                holder = vars(wrapper)

    def _call(self, wrapper: "_Wrapper", arguments: tuple[Any, ...]) -> Any:
        if wrapper is self._wrapper:
            self.remove()
            if self.is_same_fit:
                return self._run(wrapper.train_function, arguments)
        return wrapper.train_function(*arguments)


class _Wrapper:
    def __init__(self, train_function: Function, on_call: Function) -> None:
        self.train_function, self._on_call = train_function, on_call

    def __call__(self, *arguments: Any) -> Any:
        return self._on_call(self, arguments)


def on_first_train_function(model: Any, action: Callable[[], None]) -> Callable[[], None]:
    """Call `action` once `train_on_batch` has built the model and made its function.

    Returns what takes the request back.
    """

    def cancel() -> None:
        if vars(model).get("make_train_function") is make_train_function:
            del vars(model)["make_train_function"]

    def make_train_function(*args: Any, **kwargs: Any) -> Any:
        cancel()
        make(*args, **kwargs)
        action()
        return model.train_function  # which Keras 2 assigns again

    make, vars(model)["make_train_function"] = model.make_train_function, make_train_function
    return cancel


def train_function_of(model: Any) -> Function | None:
    """The model's own, which Keras makes anew after each `compile`."""
    function: Function | None = vars(model).get("train_function")
    while isinstance(function, _Wrapper):
        function = function.train_function
    return function
