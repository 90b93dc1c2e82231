"""Borrowing the rarest methods from a stock `SummaryWriter`, through one of its private names."""

import importlib
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from layerboard import tensors
from layerboard.format import summaries
from layerboard.writer.entries import Entries

_TORCH, _TENSORBOARDX = "torch.utils.tensorboard", "tensorboardX"


class _FileWriter:
    """What a stock writer expects to write through."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries

    def add_summary(self, summary: Any, global_step: Any = None, walltime: Any = None) -> None:
        self._entries.add(summary.SerializeToString(), global_step, walltime)

    def add_graph(self, graph_and_profile: tuple[Any, Any], walltime: object = None) -> None:
        self.add_onnx_graph(graph_and_profile[0])

    def add_onnx_graph(self, graph: Any, walltime: object = None) -> None:
        self._entries.add_event(summaries.graph_event(0, graph.SerializeToString()))

    add_openvino_graph = add_onnx_graph


def _borrowed(name: str) -> Callable[..., None]:
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        entries: Entries = self._entries
        if not entries.destination.writes:
            return
        if not hasattr(stock := _class_with(name), "_get_file_writer"):
            entries.notices.warn(
                f"{name} logs nothing, because this release of SummaryWriter cannot share the "
                "run's file. Upgrade layerboard."
            )
            return
        fileless = type("Borrowed", (stock,), {"_get_file_writer": lambda _: _FileWriter(entries)})
        named = {key: _readable(each) for key, each in kwargs.items()}
        getattr(fileless("unused"), name)(*map(_readable, args), **named)

    method.__name__, method.__doc__ = name, f"`SummaryWriter.{name}`, writing to this file."
    return method


class BorrowedMethods:
    """A part of `Writer`."""

    add_graph = _borrowed("add_graph")
    add_histogram_raw = _borrowed("add_histogram_raw")
    add_image_with_boxes = _borrowed("add_image_with_boxes")
    add_mesh = _borrowed("add_mesh")
    add_onnx_graph = _borrowed("add_onnx_graph")
    add_openvino_graph = _borrowed("add_openvino_graph")
    add_pr_curve = _borrowed("add_pr_curve")
    add_pr_curve_raw = _borrowed("add_pr_curve_raw")
    add_tensor = _borrowed("add_tensor")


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
