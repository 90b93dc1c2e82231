"""torch: an eager step is tapped, and one under `torch.compile` is replayed eagerly."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from layerboard.backends.torch.backward import total_norm
from layerboard.backends.torch.graph import AutogradGraph
from layerboard.backends.torch.meter import Meter
from layerboard.backends.torch.scalars import start_copy
from layerboard.keras_common import taps
from layerboard.keras_common.capture import Capture, Captured
from layerboard.keras_common.engine import Arguments, Arriving, Engine, Replay, Totals
from layerboard.keras_common.internals import held_by, storage_of
from layerboard.keras_common.watched import WatchedModel
from layerboard.model.flow import TensorGraph


class TorchEngine(Engine):
    takes_cheaply = True

    def __init__(self, watched: WatchedModel) -> None:
        super().__init__(watched)
        self.meter = Meter(notices=watched.notices)
        self.eager = bool(self._model.run_eagerly or not self._model.jit_compile)
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            # Only now, as it loads the compiler.
            from layerboard.backends.torch.ranks import TorchRanks

            if distributed.get_world_size() > 1:
                self.ranks = TorchRanks("keras", distributed.get_rank())
        self._devices = {each.value.device for each in self._model.variables}
        self._devices.discard(torch.device("cpu"))

    def split(self, arguments: Arguments) -> Sequence[Arguments]:
        return [([batch],) for batch in arguments[0]]

    def steps_per_execution(self) -> int:
        return 1

    def take(self, arguments: Arguments) -> tuple[list[Any], Arguments]:
        return arguments[0], arguments

    def graph(self) -> TensorGraph:
        return AutogradGraph()

    @contextlib.contextmanager
    def replaying(self, runs_optimizer: bool) -> Iterator[Replay]:
        watched = self._watched
        runs_optimizer = runs_optimizer or not watched.has_stock_step
        if any(isinstance(each, torch.optim.Optimizer) for each in held_by(self._model)):
            raise NotImplementedError("the update of a torch.optim optimizer cannot be undone")

        def replay(batch: Any) -> Captured:
            capture = Capture(watched, AutogradGraph(), self.measure, runs_optimizer)
            with capture.tapping():
                self._model.train_step(batch)
            watched.flow = watched.flow or capture.flow()
            return capture.captured

        with self._undoing(runs_optimizer):
            yield replay

    def readable(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
            return None
        return value.detach() if type(value) is torch.Tensor else None

    def totals_reader(self, variables: Sequence[Any]) -> Callable[[], Totals]:
        tensors = [each.value for each in variables]

        def on_host() -> Totals:
            return [each.item() for each in tensors].copy

        def on_device() -> Totals:
            return Arriving(*start_copy(torch.stack(tensors)))

        return on_host if tensors[0].is_cpu else on_device

    def total_norm(self, gradients: Sequence[Any]) -> Any:
        return total_norm(each.detach() for each in gradients)

    @staticmethod
    def number(value: Any) -> float:
        value = getattr(value, "value", value)
        return float(value.item() if isinstance(value, torch.Tensor) else value)

    @contextlib.contextmanager
    def _undoing(self, runs_optimizer: bool) -> Iterator[None]:
        """Keras variables are copied when they are assigned, so most weights never are."""
        model, watched = self._model, self._watched
        saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def save(tensor: torch.Tensor) -> None:
            if id(tensor) not in saved:
                saved[id(tensor)] = (tensor, tensor.detach().clone())

        def saving(assign: taps.Method) -> taps.Method:
            def assign_after_saving(variable: Any, value: Any) -> Any:
                save(storage_of(variable))
                return assign(variable, value)

            return assign_after_saving

        # Optimizers and torch's own modules write in place, without `assign`.
        in_place = [each for each in model.variables if id(each) not in watched.inventory.weights]
        if runs_optimizer:
            in_place = [*model.variables, *(x for y in watched.optimizers.all for x in y.variables)]
        for tensor in [*model.buffers(), *(each.value for each in in_place)]:
            save(tensor)
        gradients = [(each.value, each.value.grad) for each in model.trainable_variables]
        for tensor, gradient in gradients:
            tensor.grad = gradient.clone() if runs_optimizer and gradient is not None else None
        kind = next((each.type for each in self._devices), "cuda")
        try:
            with (
                torch.random.fork_rng(list(self._devices), device_type=kind),
                taps.patched(watched.library.Variable, "assign", saving),
            ):
                yield
        finally:
            with torch.no_grad():
                for tensor, before in saved.values():
                    tensor.copy_(before)
            for tensor, gradient in gradients:
                tensor.grad = gradient
