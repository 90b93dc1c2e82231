"""Bringing single numbers back from a device without waiting for it."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerboard.backends.device.meter import host_stands_for_device
from layerboard.tensors import Pending, Scalar

# These give pinned memory for a non-blocking copy, and have events.
_HAVE_EVENTS = ("cuda", "xpu")


def to_scalar(tensor: Tensor) -> Scalar | None:
    """An ordinary tensor's one number, without waiting for its device."""
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not is_ordinary or tensor.numel() != 1 or tensor.is_complex() or tensor.is_meta:
        return None
    if is_capturing():  # it has no value yet
        return Pending(lambda: True, lambda: None)
    if tensor.is_cpu:
        return float(tensor.item())
    is_ready, fetch = start_copy(tensor.reshape(()))
    return Pending(is_ready, lambda: float(fetch()))


def start_copy(tensor: Tensor) -> tuple[Callable[[], bool], Callable[[], Any]]:
    """Copy a tensor as it is now. Gives a test of whether that is done, and a call for its values.

    The copy and its event go on the current stream, behind the work that makes the tensor. Reading
    the tensor itself later on would wait for all that has been queued since.
    """
    tensor, device = tensor.detach(), tensor.device
    if device.type not in _HAVE_EVENTS:
        # They are all read at once, so training waits at most once a second.
        kept, second = tensor.clone(), int(time.monotonic())
        return lambda: kept.device.type == "cpu" or int(time.monotonic()) > second, kept.tolist
    copy = tensor.to("cpu", non_blocking=True)
    event = getattr(torch, device.type).current_stream(device).record_event()

    def fetch() -> Any:
        event.synchronize()
        return copy.tolist()

    return lambda: not is_capturing() and event.query(), fetch


def is_capturing() -> bool:
    """Whether this thread is capturing a CUDA graph, during which the device must be left alone."""
    if not (torch.cuda.is_initialized() or _stands_for_device):
        return False
    try:
        return bool(torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # a build without CUDA
        return False


_stands_for_device = host_stands_for_device()
