"""Every use of a name that PyTorch keeps private.

A name that a release lacks is replaced by a harmless stand-in and listed in `missing`, so that
what does not depend on it is still logged.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import attrgetter, or_
from types import FrameType, FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from layerboard.backends.torch.outputs import is_plain

_Function = TypeVar("_Function", bound=Callable[..., Any])

# What is lost for each name that this release lacks.
missing: dict[str, str] = {}


def _find(path: str, lost: str, stand_in: Any = None) -> Any:
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError):
        missing[path.replace(":", ".")] = lost
        return stand_in
    return found


_ACTIVATIONS, _NORM = "activations", "the gradient norm before clipping"
_LOSS = "the loss"
_SHARED = "tensors that are sharded over ranks"
_AFTER_ERROR = "the steps after one in which an optimizer raised"
# `Module.__call__` defers to this attribute when it is set.
CALL_SLOT = "_compiled_call_impl"

_find(f"torch:nn.Module.{CALL_SLOT}", _ACTIVATIONS)
_find("torch:nn.Module._call_impl", _ACTIVATIONS)
skip_code = _find("torch._dynamo.eval_frame:skip_code", _ACTIVATIONS)
compiler_callback = _find("torch:_C._dynamo.eval_frame.get_eval_frame_callback", _ACTIVATIONS)
graph_task = _find("torch:_C._current_graph_task_id", _ACTIVATIONS)
_tracing_state = _find("torch:_C._get_tracing_state", _ACTIVATIONS)
_transform = _find("torch:_C._functorch.peek_interpreter_stack", _ACTIVATIONS)
dispatch_modes = _find("torch:_C._len_torch_dispatch_stack", _ACTIVATIONS, int)
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", _ACTIVATIONS)
top_function_mode = _find("torch.overrides:_get_current_function_mode", _ACTIVATIONS)
without_autocast = _find("torch:_C._DisableAutocast", _ACTIVATIONS)
running_node = _find("torch:_C._current_autograd_node", _ACTIVATIONS)
_queue_callback = _find("torch:autograd.Variable._execution_engine.queue_callback", _NORM)
_norms = _find("torch:_foreach_norm", _NORM)
_wrap_step = _find("torch:optim.Optimizer.profile_hook_step", _AFTER_ERROR)
_find("torch.autograd:_engine_run_backward", _LOSS)
next_node_number = _find("torch:_C._autograd._get_sequence_nr", _LOSS, lambda: sys.maxsize)
default_store: Callable[[], Any] | None = None
if torch.distributed.is_available():
    default_store = _find("torch.distributed.distributed_c10d:_get_default_store", _SHARED)

can_see_calls = _ACTIVATIONS not in missing.values()
_can_see_loss = can_see_calls and _LOSS not in missing.values()

# torch's own Python code needs these attributes, so a release cannot lack them and still train.
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
uncompiled_call_of: Callable[[nn.Module], Callable[..., Any]] = attrgetter("_call_impl")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
version_of: Callable[[Tensor], int] = attrgetter("_version")

# ---- Wrappers and parameters ----

# By class name, so that none of their modules has to be imported.
_WRAPPED_ATTRIBUTE = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_original_module",
}


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any wrappers for compiling, distributing or checkpointing it."""
    for base in type(module).__mro__:
        if base.__name__ in _WRAPPED_ATTRIBUTE:
            return unwrap(getattr(module, _WRAPPED_ATTRIBUTE[base.__name__]))
    return module


def is_compiled(module: nn.Module) -> bool:
    forward = getattr(module, "forward", None)  # a scripted container has none
    return vars(module).get(CALL_SLOT) is not None or (
        hasattr(forward, "_torchdynamo_orig_callable")
        and not hasattr(forward, "_torchdynamo_disable")
    )


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def is_compile_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in children_of(module)


def is_flat_shard(parameter: Tensor) -> bool:
    """FSDP1 and DeepSpeed's ZeRO-3 leave pieces that do not say what they are pieces of."""
    marks = vars(parameter)
    return bool(marks) and any(each in marks for each in ("_fsdp_flattened", "ds_id"))


def parts_of(tensor: Any) -> list[Tensor]:
    """The tensors that a subclass wraps, if it is of that kind."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]


def is_held_elsewhere(tensor: Tensor) -> bool:
    """Whether C++ code refers to it."""
    return hasattr(tensor, "_use_count") and tensor._use_count() > 1


def norms(tensors: list[Tensor]) -> list[Tensor]:
    narrow = any(dtype.itemsize < 4 for dtype in {tensor.dtype for tensor in tensors})
    if _norms and not narrow:
        return list(_norms(tensors))
    return [
        torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32))
        for each in tensors
    ]


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The public `indices` and `values` refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


# ---- Telling a real pass from others ----


def never_compiled(function: _Function) -> _Function:
    """For hooks, which may be called from inside a compiled training step."""
    return cast(_Function, torch.compiler.disable(function))


def is_real_forward() -> bool:
    """Not a checkpoint's recomputation, a trace, or a call under `torch.func`."""
    return graph_task() == -1 and _tracing_state() is None and _transform() is None


def in_transform() -> bool:
    return _transform() is not None


def with_calls_wrapped(
    function: Any, called: tuple[str, ...], wrapper: Callable[..., Any]
) -> Callable[..., Any]:
    """A copy of a Python function of torch's, which makes some calls by `wrapper(callee, …)`.

    A function mode is handed such a function whole, and sees nothing inside it.
    """
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    names |= {each: partial(wrapper, names[each]) for each in called if each in names}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


# ---- Stopping a replay's communication. If a name is missing, the replay fails. ----

DispatchMode = TorchDispatchMode


def call_kernel(operator: Any, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
    """From a dispatch mode: run an operator's own code, without coming back to the mode."""
    keys = reduce(or_, map(torch._C._dispatch_keys, tensors))
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
    return operator.redispatch(keys & below, *args, **kwargs)


@contextlib.contextmanager
def before_group_changes(action: Callable[[], None]) -> Iterator[None]:
    """Inside, `action` runs before a process group is made, or begins to batch its collectives.

    Neither passes the dispatcher, and neither could be undone.
    """
    world = torch.distributed.distributed_c10d._World
    with contextlib.ExitStack() as stack:
        for name in ("group_count", "pg_coalesce_state"):
            original = vars(world)[name]

            def read(self: object, original: Any = original) -> Any:
                action()
                return original.fget(self)

            stack.callback(setattr, world, name, original)
            setattr(world, name, original.getter(read))
        yield


# ---- Seeing the end of a backward pass ----


def after_backward(callback: Callable[[], None]) -> object:
    """From inside a backward pass: run `callback` at its end.

    Returns an object that only the pass holds, and which is freed when the pass ends or fails.
    """

    def queue_again() -> None:
        # Queued twice, it runs after DDP and FSDP have averaged the gradients.
        _queue_callback(callback)

    if _queue_callback:
        _queue_callback(queue_again)
    return queue_again


# ---- Seeing the start of a backward pass, and reading its graph ----


def engine_entry() -> Callable[..., Any] | None:
    """What `backward` calls to run a pass, once it has checked and completed its arguments."""
    return torch.autograd._engine_run_backward if _can_see_loss else None  # type: ignore[attr-defined]


def set_engine_entry(function: Callable[..., Any]) -> None:
    torch.autograd._engine_run_backward = function  # type: ignore[attr-defined]


# The function for a gradient's norm, as `clip_grad_norm_` finds it and as Accelerate does.
TOTAL_NORMS = ((torch.nn.utils.clip_grad, "_get_total_norm"), (torch.nn.utils, "get_total_norm"))


def is_built_in(node: object) -> bool:
    return node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction)


def number_of(node: Any) -> int:
    """Each thread numbers the nodes in the order in which it makes them."""
    return int(node._sequence_nr())


def shape_at(edge: tuple[Any, int]) -> tuple[int, ...]:
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def saved(node: Any, name: str) -> Any:
    """An argument other than a tensor, if the node has saved one of this name."""
    return None if hasattr(node, f"_raw_saved_{name}") else getattr(node, f"_saved_{name}", None)


# Before this attribute, there is no telling whether reading a saved tensor is harmless.
can_read_saved_tensors = hasattr(getattr(torch._C._autograd, "SavedTensor", None), "unpack_hook")


def saved_tensor(node: Any, name: str, only_constant: bool = False) -> Tensor | None:
    """None if reading it would run a hook, which may recompute a checkpoint or fetch from disk."""
    try:
        if getattr(node, f"_raw_saved_{name}").unpack_hook is not None:
            return None
        tensor = getattr(node, f"_saved_{name}")
    except (AttributeError, RuntimeError):  # freed or overwritten, which the pass will report
        return None
    if isinstance(tensor, int | float):
        return torch.tensor(tensor, device="cpu")
    if type(tensor) is not Tensor or (only_constant and tensor.requires_grad):
        return None
    return tensor.detach() if is_plain(tensor) else None


def scale_of(scaler: "torch.amp.GradScaler") -> Tensor | None:
    """Unlike `get_scale`, this does not wait for the device."""
    return scaler._scale


# ---- Reading the call stack from an optimizer's hook ----

# The function that torch puts around every optimizer's `step`, to run the hooks.
_STEP_CODE = _wrap_step(lambda: None).__code__ if _wrap_step else None


def optimizer_depth() -> int | None:
    """How many optimizers' `step` calls are under way on this thread, if that can be seen."""
    if _STEP_CODE is None:
        return None
    # The compiler replaces the code with pieces that are named after it.
    file, name = _STEP_CODE.co_filename, _STEP_CODE.co_name
    return sum(
        each.f_code.co_filename == file and name in each.f_code.co_name for each in _frames()
    )


def in_module() -> bool:
    """Whether any module is being called on this thread."""
    return any(each.f_code.co_name == "_call_impl" for each in _frames())


def stepping_scaler() -> "torch.amp.GradScaler | None":
    """The loss scaler that is stepping the optimizer. Nothing else links the two."""
    for frame in _frames():
        if frame.f_code.co_name == "step":
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.amp.GradScaler) and owner.is_enabled():
                return owner
    return None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back
