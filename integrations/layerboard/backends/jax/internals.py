"""Every private name of JAX that this backend uses.

Where a release lacks one, the function raises, and its caller gives one warning.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
from jax._src import api, core, debugging
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import ad, batching, mlir

from layerboard.backends.patches import patched

_NN_FILE = jax.nn.gelu.__code__.co_filename
_CONTEXT: Any = jax.make_user_context() if hasattr(jax, "make_user_context") else None


def primal(tracer: Any) -> Any:
    """A value without the derivative that JAX carries along with it."""
    while hasattr(type(tracer), "primal"):
        tracer = tracer.primal
    return tracer.full_lower() if hasattr(type(tracer), "pval") else tracer


def trace_of(tracer: Any) -> Any:
    return tracer._trace


@functools.cache
def check_primal() -> None:
    """Raise unless `primal` works: without its names, it would just return its argument."""

    def outer(x: Any) -> Any:
        def differentiated(y: Any) -> Any:
            if trace_of(primal(y := y * y)) is not trace_of(x):
                raise AttributeError("the tracers of this release of JAX have no primal")
            return y

        return jax.grad(differentiated)(x)

    jax.make_jaxpr(outer)(1.0)


def coordination_client() -> Any:
    """None unless `jax.distributed` has been started, in a release that keeps it here."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return getattr(state, "client", None)


def apart_from_other_traces(key: str) -> Any:
    """A context in which JAX's caches give only what was traced under this key."""
    return _CONTEXT(key) if _CONTEXT else set_xla_metadata(layerboard=key)


def hearing_of_losses(listener: Callable[[Any], None]) -> Any:
    """A context in which `listener` gets each number that `jax.grad` differentiates."""

    def wrap(original: Any) -> Any:
        def check(loss: Any) -> None:
            original(loss)
            listener(loss)

        return check

    is_there = hasattr(api, "_check_scalar")
    return patched(api, "_check_scalar", wrap) if is_there else contextlib.nullcontext()


def identity_primitive(
    name: str, of_tangent: Callable[..., Any], of_cotangent: Any, is_kept: Any = lambda **_: False
) -> Any:
    """A primitive that returns its argument. The first two functions may change its derivatives.

    Unlike a `custom_vjp`, it also allows forward mode and higher derivatives. Where `is_kept`, JAX
    does not drop it though its result is unused.
    """
    primitive = jax.extend.core.Primitive(name)
    primitive.def_impl(lambda value, **_: value)
    primitive.def_effectful_abstract_eval(
        lambda value, **params: (value, {debugging.debug_effect} if is_kept(**params) else set())
    )
    mlir.register_lowering(primitive, lambda context, value, **_: [value])
    ad.deflinear2(primitive, lambda cotangent, _, **params: [of_cotangent(cotangent, **params)])
    ad.defjvp(primitive, lambda tangent, _, **params: of_tangent(tangent, **params))

    def batched(_: Any, values: Any, axes: Any, **params: Any) -> tuple[Any, int | None]:
        if axes[0] is None:
            return primitive.bind(values[0], **params), None
        return primitive.bind(jax.numpy.moveaxis(values[0], axes[0], 0), **params), 0

    batching.fancy_primitive_batchers[primitive] = batched
    return primitive


def apply(equation: Any, values: Sequence[Any]) -> list[Any]:
    """An equation's results for these arguments."""
    primitive = equation.primitive
    params = primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    with equation.ctx.manager:
        results = primitive.bind(*functions, *values, **params)
    return list(results) if primitive.multiple_results else [results]


def jaxprs_in(equation: Any) -> list[Any]:
    return list(core.jaxprs_in_params(equation.params))


def is_pmapped(step: Any) -> bool:
    """Then each of its arguments and results has a first axis, with a place for each device."""
    file = str(getattr(getattr(step, "__code__", None), "co_filename", ""))
    return file.endswith("_src/pmap.py") or type(step).__name__ == "PmapFunction"


def mapped_axes(params: Any) -> Any:
    """Of a `shard_map`'s equation."""
    return params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]


def varies_by_device(value: Any) -> bool:
    """Inside a `shard_map`."""
    kind: Any = jax.typeof(value)
    return bool(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def is_backward(equation: Any) -> bool:
    stack = equation.source_info.name_stack.stack
    return any(type(each).__name__ == "Transform" and each.name == "transpose" for each in stack)


def function_of_nn(equation: Any) -> str:
    """The outermost function of `jax.nn` that made an equation. Some, like `gelu`, make many."""
    traceback = equation.source_info.traceback
    codes = traceback.raw_frames()[0] if traceback else ()
    return next((each.co_name for each in reversed(codes) if each.co_filename == _NN_FILE), "")
