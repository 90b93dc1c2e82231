"""`Ops` in JAX, for arrays on one device.

Every JAX operation is compiled for the shapes it meets. Only `copies` and `_piece` meet a tensor's
own. Results travel in pages of one size, so that no program depends on which tensors a step has.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerboard.backends.device.attention import Library
from layerboard.backends.device.ops import Tensor
from layerboard.model.arrays import Array
from layerboard.stats.units import MOST_UNITS

# A packed is a page too, and the largest holds the units of one tensor.
PAGE = 2 * MOST_UNITS

_set_mesh: Any = getattr(jax, "set_mesh", nullcontext)  # JAX 0.6 lacks it


def _widen(tensor: Tensor) -> Tensor:
    return tensor.astype(np.float64 if tensor.dtype == np.float64 else np.float32)


def _padded(values: Tensor, width: int) -> Tensor:
    # An output that is an input would share its buffer, which training may donate.
    return jnp.full(width, np.nan, values.dtype).at[: values.size].set(values.ravel())


def _committed(tensor: Tensor) -> Tensor:
    """The same buffer. Programs are compiled anew for each way to say where their operands lie."""
    return jax.device_put(tensor, next(iter(tensor.devices())))


@partial(jax.jit, static_argnums=(2, 3))
def _piece(tensor: Tensor, start: int, length: int, width: int) -> Tensor:
    """As many lines of `length` as fit. Counting in lines keeps a huge tensor's indices 32-bit."""
    lines, count = tensor.reshape(-1, length), width // length
    # The last piece is moved back to fit, and what it then shares with the one before is blanked.
    first = jnp.minimum(start, len(lines) - count)
    values = _widen(jax.lax.dynamic_slice_in_dim(lines, first, count))
    fresh = jnp.arange(count)[:, None] >= start - first
    return _padded(jnp.where(fresh, values, np.nan), width)[None]


@jax.jit
def _write(page: Tensor, start: int, packed: Tensor) -> tuple[Tensor, Tensor]:
    """The page with the packed from `start` on, and a next page that begins with the rest."""
    turned = jnp.roll(packed, start)
    return jnp.where(jnp.arange(PAGE) < start, page, turned), turned


@cache
def _compiled(stage: Callable[..., Any], ops: "JaxOps") -> Callable[..., Any]:
    return jax.jit(partial(stage, ops))


@cache
def _compiled_per_shape(work: Callable[..., Any], ops: "JaxOps") -> Callable[..., Any]:
    def run(tensor: Tensor, constants: tuple[Any, ...]) -> Any:
        return work(ops, tensor, *constants)

    run.__name__ = work.__name__
    program = jax.jit(run, static_argnums=1)
    return lambda tensor, *constants: program(_committed(tensor), constants)


_stack, _concatenate = jax.jit(jnp.stack), jax.jit(jnp.concatenate)


class JaxOps:
    xp: Any = jnp
    compiles = True

    def compile(self, stage: Callable[..., Any]) -> Callable[..., Any]:
        return _compiled(stage, self)

    def per_shape(self, work: Callable[..., Any]) -> Callable[..., Any]:
        return _compiled_per_shape(work, self)

    def device_of(self, tensor: Tensor) -> Any:
        return next(iter(tensor.devices()))

    @contextmanager
    def on(self, device: Any) -> Iterator[None]:
        # Operations follow their operands, unless a mesh is set. The checks are for user code.
        with (
            _set_mesh(None),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.transfer_guard_host_to_device("allow"),
        ):
            yield

    def move(self, values: Any, device: Any) -> Any:
        return jax.device_put(values, device)

    def pack(self, results: Sequence[Tensor]) -> Tensor:
        return _padded(jnp.concatenate([each.ravel() for each in results]), PAGE)

    def post(self, outbox: list[Tensor], start: int, packed: Tensor, size: int) -> None:
        if start := start % PAGE:
            outbox[-1], packed = _write(outbox[-1], start, packed)
        if not start or start + size > PAGE:
            outbox.append(packed)

    def download(self, outbox: Sequence[Tensor]) -> Array:
        spare = (1 << (len(outbox) - 1).bit_length()) - len(outbox)  # one join per power of two
        pages = _concatenate([*outbox, *[outbox[-1]] * spare]) if len(outbox) > 1 else outbox[0]
        return np.asarray(jax.device_get(pages))

    def row(self, tensor: Tensor, stride: int, width: int) -> Tensor:
        return _padded(_widen(tensor.ravel()[::stride]), width)

    def stack(self, rows: Sequence[Tensor], width: int) -> Tensor:
        return _stack(rows)

    def pieces(self, tensor: Tensor, width: int) -> list[Callable[[], Tensor]]:
        trailing = (math.prod(tensor.shape[axis:]) for axis in range(tensor.ndim + 1))
        length = next(each for each in trailing if each <= width // 8)
        starts, tensor = range(0, tensor.size // length, width // length), _committed(tensor)
        return [partial(_piece, tensor, start, length, width) for start in starts]

    def pick(self, tensor: Tensor, positions: Array) -> Tensor:
        return _widen(tensor[np.unravel_index(positions, tensor.shape)])

    def units(self, tensor: Tensor, axis: int) -> list[Tensor]:
        others = [each for each in range(tensor.ndim) if each != axis]
        return [_widen(tensor).max(others), _widen(tensor).mean(others)]

    def finite_or(self, block: Tensor, value: float) -> Tensor:
        return jnp.where(jnp.isfinite(block), block, value)

    def multiply_add(self, block: Tensor, factor: Tensor, term: Tensor | float) -> Tensor:
        return block * factor + term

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


def _at_least_float32(array: Any) -> Any:
    return array.astype(array.dtype if array.dtype == "float64" else "float32")


LIBRARY = Library(jnp, jnp.shape, _at_least_float32, jnp.arange)
