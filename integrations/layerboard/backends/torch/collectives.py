"""Keeping a replay, which rank 0 runs alone, from communicating with the other ranks."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from layerboard.backends.torch import internals
from layerboard.backends.torch.outputs import tensors_in
from layerboard.session.replays import other_library

# Parts of the names of the operators' namespaces that communicate.
_COMMUNICATING = ("c10d", "symm_mem", "dtensor", "fsdp", "nccl", "nvshmem")


class Communicates(BaseException):
    """Not an `Exception`, which the model's own code might catch."""


def why_not_replayable(module: nn.Module) -> str | None:
    """Why a replay on this rank alone must not even begin."""
    if any(hasattr(e, "device_mesh") or internals.is_flat_shard(e) for e in module.parameters()):
        return "it is sharded"
    if library := other_library(_has_other_ranks()):  # which could not be stopped
        return f"it may communicate through {library}"
    return None


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    """Inside, this thread gets `Communicates` before anything reaches another rank."""
    if not _has_other_ranks():
        yield
        return
    thread = threading.get_ident()

    def refuse() -> None:
        if threading.get_ident() == thread:
            raise Communicates

    with internals.before_group_changes(refuse), _Refusing():  # type: ignore[no-untyped-call]
        yield


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class _Refusing(internals.DispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        namespace, kwargs = func.namespace, kwargs or {}
        if namespace == "higher_order":  # whose branches and bodies no mode sees into
            if func.name() != "flex_attention":
                raise Communicates
            return func(*args, **kwargs)
        if any(each in namespace for each in _COMMUNICATING):
            raise Communicates
        if any(each is not Tensor for each in types):
            return NotImplemented  # the subclass goes first, and we see what it makes of the call
        if namespace == "aten" or not (tensors := list(tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        with self:  # a custom operator may hold a collective
            return internals.call_kernel(func, tensors, args, kwargs)
