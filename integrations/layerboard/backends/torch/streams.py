"""Keeping our work on the stream that made each tensor, so that it needs no wait to be in order."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from layerboard.model.arrays import Array

# Of whichever kind of device. None where a device has only one, as an Apple GPU does.
Stream = Any


def current(device: torch.device) -> Stream:
    module = getattr(torch, device.type, None)
    return module.current_stream(device) if module and hasattr(module, "stream") else None


def using(device: torch.device, stream: Stream) -> contextlib.AbstractContextManager[Any]:
    if stream is None or stream == current(device):
        return contextlib.nullcontext()
    return getattr(torch, device.type).stream(stream)  # type: ignore[no-any-return]


def take_over(tensor: Tensor, maker: Stream) -> None:
    """Let the current stream read a tensor that another has made. The host does not wait."""
    if (stream := current(tensor.device)) != maker:
        stream.wait_stream(maker)
        if tensor.device.type != "cpu":
            tensor.record_stream(stream)


def upload(values: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    if device.type == "cuda":  # any other copy to a GPU waits for the work before it
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: Tensor) -> Array:
    """Waits for an event after this one copy, and not for the device's other streams."""
    stream: Stream = None if tensor.device.type == "cpu" else current(tensor.device)
    if not hasattr(stream, "record_event"):
        return tensor.cpu().numpy()
    copy = tensor.to("cpu", non_blocking=True)
    stream.record_event().synchronize()
    return copy.numpy()
