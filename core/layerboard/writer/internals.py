"""Borrowing the rarest methods from a stock `SummaryWriter`, through one of its private names."""

import importlib
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from layerboard import tensors

_TORCH, _TENSORBOARDX = "torch.utils.tensorboard", "tensorboardX"


class FileWriter:
    """What a stock writer expects to write through."""

    def __init__(self, add_summary: Callable[..., None], add_graph: Callable[[bytes], None]):
        self.add_summary, self._add_graph = add_summary, add_graph

    def add_graph(self, graph_and_profile: tuple[Any, Any], walltime: object = None) -> None:
        self.add_onnx_graph(graph_and_profile[0])

    def add_onnx_graph(self, graph: Any, walltime: object = None) -> None:
        self._add_graph(graph.SerializeToString())

    add_openvino_graph = add_onnx_graph


def stock_method(name: str, file_writer: FileWriter) -> Callable[..., None] | None:
    """That method of a writer with no file of its own. None if its release allows no such thing."""
    stock = _class_with(name)
    if not hasattr(stock, "_get_file_writer"):
        return None
    writer = type("Borrowed", (stock,), {"_get_file_writer": lambda _: file_writer})("unused")

    def method(*args: Any, **kwargs: Any) -> None:
        named = {key: _readable(each) for key, each in kwargs.items()}
        getattr(writer, name)(*map(_readable, args), **named)

    return method


def _class_with(name: str) -> Any:
    """torch's if it is loaded already, as it takes seconds to load."""
    has_torch = find_spec("torch") and find_spec("tensorboard")
    modules = [_TENSORBOARDX] * bool(find_spec(_TENSORBOARDX)) + [_TORCH] * bool(has_torch)
    for module in modules[::-1] if "torch" in sys.modules else modules:
        if hasattr(stock := importlib.import_module(module).SummaryWriter, name):
            return stock
    package = "torch tensorboard" if name in ("add_graph", "add_tensor") else _TENSORBOARDX
    raise ModuleNotFoundError(
        f"{name} borrows from a stock SummaryWriter, and none that has it is installed. Run "
        f"`pip install {package}`."
    )


def _readable(value: Any) -> Any:
    """The stock writers take NumPy's and torch's arrays only."""
    is_array = hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic)
    is_torch = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
    return tensors.as_array(value, "an array") if is_array and not is_torch else value
