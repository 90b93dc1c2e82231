"""Keeping a replay from repeating a traced function's prints and callbacks."""

from typing import Any

import jax.extend.core

_EFFECTS = frozenset({"DebugEffect", "OrderedDebugEffect", "IOEffect", "OrderedIOEffect"})


def without_side_effects(closed: Any) -> tuple[Any, bool]:
    """A closed jaxpr less the equations that only have an effect, and whether any effect is left.

    One is left where it has a result, or is inside a loop, a branch or another `jax.jit`.
    """
    kept = [each for each in closed.jaxpr.eqns if each.outvars or not has_side_effect(each)]
    pure = jax.extend.core.ClosedJaxpr(closed.jaxpr.replace(eqns=kept), closed.consts)
    return pure, any(map(has_side_effect, kept))


def has_side_effect(equation: Any) -> bool:
    return any(type(each).__name__ in _EFFECTS for each in equation.effects)
