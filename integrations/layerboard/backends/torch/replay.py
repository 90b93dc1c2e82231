"""Running a compiled module once more, eagerly, and leaving no trace of it."""

import contextlib
import copy
import random
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layerboard.backends.torch.outputs import tensors_in

_WRITES = re.compile(r".*[^_]_|__(i(add|sub|mul|truediv|div)|setitem)__")


def copied(value: Any, memo: dict[int, Tensor] | None = None) -> Any:
    """A copy of the tensors and plain containers in `value`, which a forward pass may change."""
    memo = {} if memo is None else memo
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        if id(value) not in memo:
            memo[id(value)] = value.detach().clone()
        return memo[id(value)]
    if type(value) in (list, tuple):
        return type(value)(copied(each, memo) for each in value)
    if type(value) is dict:
        return {key: copied(each, memo) for key, each in value.items()}
    return copy.copy(value) if isinstance(value, torch.Generator) else value


@contextlib.contextmanager
def leaving_no_trace(module: nn.Module) -> Iterator[None]:
    """Inside, `module` runs eagerly on copies of its buffers, attributes and random streams."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.no_grad())
        _fork_random_streams(module, stack)
        # Autocast would cache casts made without gradients, and hand them to the real pass.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if frozen := [each for each in module.parameters() if not each.requires_grad]:
            _undo_writes(frozen, stack)
        memo: dict[int, Tensor] = {}
        for each in module.modules():
            lend_copies(each, stack, memo)
        yield


def lend_copies(
    owner: object, stack: contextlib.ExitStack, memo: dict[int, Tensor] | None = None
) -> None:
    """Until `stack` closes, `owner` has copies of its attributes, which may be changed freely."""
    state = vars(owner)
    stack.callback(_restore, state, dict(state))
    state.update({name: copied(value, memo) for name, value in state.items()})


def _undo_writes(parameters: list[nn.Parameter], stack: contextlib.ExitStack) -> None:
    """A forward pass may update frozen weights, as in a momentum encoder. Copy only if it does."""
    for each in parameters:
        stack.callback(setattr, each, "data", each.data)
    unwritten = {each.untyped_storage().data_ptr(): each.data for each in parameters}
    stack.push(undo := contextlib.ExitStack())

    class CopyOnWrite(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
        ) -> Any:
            if _WRITES.fullmatch(getattr(func, "__name__", "")):
                for target in tensors_in(args[:1]):
                    address = target.layout is torch.strided and target.untyped_storage().data_ptr()
                    if (weight := unwritten.pop(address, None)) is not None:
                        undo.callback(weight.copy_, weight.clone())
            return func(*args, **(kwargs or {}))

    stack.enter_context(CopyOnWrite())


def _fork_random_streams(module: nn.Module, stack: contextlib.ExitStack) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    for device in {each.device for each in module.parameters() if not each.is_cpu}:
        stack.enter_context(torch.random.fork_rng([device], device_type=device.type))


def _restore(state: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in state.keys() - saved.keys():
        del state[name]
    state.update(saved)
