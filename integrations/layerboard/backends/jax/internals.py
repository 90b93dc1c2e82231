"""Every private name of JAX that this backend uses.

Where a release lacks one, the function raises, and its caller gives one warning.
"""

import functools
import sys
from typing import Any

import jax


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
