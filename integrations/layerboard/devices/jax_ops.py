"""`Ops` in JAX, for arrays on one device.

Every JAX operation is compiled for the shape it meets, so those that meet a tensor's own shape are
kept trivial. The reductions meet only blocks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerboard.devices.ops import Tensor
from layerboard.stats.reading import Array


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == np.float64 else tensor.astype(np.float32)


@partial(jax.jit, static_argnums=1)
def _row(tensor: Tensor, width: int) -> Tensor:
    # An output that is an input would share its buffer, which training may donate.
    return (
        jnp.full(width, np.nan, _widen(tensor).dtype).at[: tensor.size].set(_widen(tensor).ravel())
    )


@partial(jax.jit, static_argnums=2)
def _piece(tensor: Tensor, start: int, width: int) -> Tensor:
    # The last piece is moved back to fit, and what it then shares with the one before is blanked.
    first = jnp.minimum(start, tensor.size - width)
    values = _widen(jax.lax.dynamic_slice_in_dim(tensor.ravel(), first, width))
    return jnp.where(jnp.arange(width) >= start - first, values, np.nan)[None]


@jax.jit
def _pick(tensor: Tensor, positions: Tensor) -> Tensor:
    return _widen(tensor.ravel()[positions])


@partial(jax.jit, static_argnums=1)
def _units(tensor: Tensor, axis: int) -> list[Tensor]:
    others = [each for each in range(tensor.ndim) if each != axis]
    return [_widen(tensor).max(others), _widen(tensor).mean(others)]


@partial(jax.jit, static_argnums=1)
def _sample(tensor: Tensor, stride: int) -> Tensor:
    return jnp.copy(_widen(tensor if stride == 1 else tensor.ravel()[::stride]))


@jax.jit
def _flat_join(results: Sequence[Tensor]) -> Tensor:
    return jnp.concatenate([each.ravel() for each in results])


@cache
def _compiled(stage: Callable[..., Any], ops: "JaxOps") -> Callable[..., Any]:
    return jax.jit(partial(stage, ops))


_stack = jax.jit(jnp.stack)


class JaxOps:
    xp: Any = jnp
    compiles = True

    row = staticmethod(_row)
    pick = staticmethod(_pick)
    units = staticmethod(_units)
    sample = staticmethod(_sample)

    def compile(self, stage: Callable[..., Any]) -> Callable[..., Any]:
        return _compiled(stage, self)

    def device_of(self, tensor: Tensor) -> Any:
        return next(iter(tensor.devices()))

    @contextmanager
    def on(self, device: Any) -> Iterator[None]:
        # Operations follow their operands, unless a mesh is set. Our NaNs and infinities are meant.
        with jax.set_mesh(None), jax.debug_nans(False), jax.debug_infs(False):
            yield

    def upload(self, array: Array, device: Any) -> Tensor:
        return jax.device_put(array, device)

    def download(self, results: Sequence[Tensor]) -> Array:
        return np.asarray(jax.device_get(_flat_join(results)))

    def stack(self, rows: Sequence[Tensor], width: int) -> Tensor:
        return _stack(rows)

    def pieces(self, tensor: Tensor, width: int) -> list[Callable[[], Tensor]]:
        return [partial(_piece, tensor, start, width) for start in range(0, tensor.size, width)]

    def least(self, block: Tensor) -> Tensor:
        return block.min(1, keepdims=True)

    def most(self, block: Tensor) -> Tensor:
        return block.max(1, keepdims=True)

    def total(self, block: Tensor, dtype: Any) -> Tensor:
        return block.sum(1, dtype, keepdims=True)

    def sort(self, block: Tensor) -> Tensor:
        return jnp.sort(block, 1)

    def take(self, block: Tensor, columns: Tensor) -> Tensor:
        return jnp.take_along_axis(block, columns.astype(np.int32), 1)

    def tally(self, block: Tensor, length: int) -> Tensor:
        # One reduction with many outputs. Separate ones may each store their comparisons.
        whole = jnp.floor(block)
        matches = [(whole == each).astype(block.dtype) for each in range(length)]
        zeros = [jnp.zeros((), block.dtype)] * length
        counts = jax.lax.reduce(matches, zeros, lambda a, b: jax.tree.map(jnp.add, a, b), [1])
        return jnp.stack(counts, 1)

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        return jnp.concatenate(blocks, 1)
