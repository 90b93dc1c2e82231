"""Standing in for a model's `train_function`, one call at a time."""

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Interception:
    """Between steps the model is as it was, whoever saves it, copies it or raises.

    It is changed through `vars`, as Keras tracks what is assigned to it.
    """

    def __init__(self, model: Any, run: Callable[[Function, tuple[Any, ...]], Any]) -> None:
        self._model, self._run = model, run
        self._attributes = vars(model)
        # The function that `compile` led to. A release of Keras might have none.
        self.function = self._attributes.get("train_function")
        self._displaced = self._history = None
        self._stand_in: Function | None = None

    @property
    def is_same_fit(self) -> bool:
        """Keras does not say when a `fit` is interrupted, but the next one has a new history."""
        return getattr(self._model, "history", None) is self._history

    def arm(self) -> None:
        self.withdraw()
        # Noted at each step, as in some releases a callback's `evaluate` replaces it too.
        self._history = getattr(self._model, "history", None)
        if (function := self._attributes.get("train_function")) is None:
            return

        def train_function(*arguments: Any) -> Any:
            self.withdraw()
            return self._run(function, arguments) if self.is_same_fit else function(*arguments)

        self._displaced, self._stand_in = function, train_function
        self._attributes["train_function"] = train_function

    def withdraw(self) -> None:
        stand_in, self._stand_in = self._stand_in, None
        if stand_in and self._attributes.get("train_function") is stand_in:
            self._attributes["train_function"] = self._displaced
