"""Every private name of JAX that this backend uses.

Where a release lacks one, the function raises, and its caller gives one warning.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
from jax._src import debugging
from jax.interpreters import ad, batching, mlir

_NN_FILE = jax.nn.gelu.__code__.co_filename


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


def identity_primitive(
    name: str, of_tangent: Callable[..., Any], of_cotangent: Any, is_kept: Any
) -> Any:
    """A primitive that returns its argument. The first two functions may change its derivatives.

    Where `is_kept`, JAX does not drop it though its result is unused.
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
    with equation.ctx.manager:
        results = primitive.bind(*values, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def is_backward(equation: Any) -> bool:
    return "transpose(" in str(equation.source_info.name_stack)


def function_of_nn(equation: Any) -> str:
    """The outermost function of `jax.nn` that made an equation. Some, like `gelu`, make many."""
    traceback = equation.source_info.traceback
    codes = traceback.raw_frames()[0] if traceback else ()
    return next((each.co_name for each in reversed(codes) if each.co_filename == _NN_FILE), "")
