"""Reductions over blocks of the rows of tall arrays, without copying the arrays."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import UNIT_ROUNDOFF
from . import control
from .tiles import Tiles
from .tuning import Tuning, dispatch_by_platform

# Long blocks are a multiple of this many rows, so that kernels can split them into equal chunks.
ALIGNMENT = 64
# The most rows in one run (a sequential sum). Very long blocks are a multiple of this.
MAX_RUN_LENGTH = 256
# An array with at most this many rows can be a single block without alignment.
MAX_SINGLE_BLOCK_ROWS = 2048
MAX_RUN_COUNT = 4 * MAX_SINGLE_BLOCK_ROWS  # Runs per block.
_MAX_BLOCK_COUNT = 1024


def get_max_product_rows(columns: int) -> int:
    """Return the most rows per matrix product. Fewer than four per column is inefficient."""
    return max(MAX_SINGLE_BLOCK_ROWS, 4 * columns)


def bound_reference_summation_error(n: Any, columns: int) -> Any:
    """Bound the error of a float64 sum of products over `n` rows, relative to `sum(abs(terms))`.

    A term passes through one run, the sum of a block's runs, and the sum of the blocks. The
    constant 8 covers computing the term: a shift, a weight and its square root in each factor, and
    the product.
    """
    minimum = jnp.minimum if isinstance(n, Array) else min
    depth = minimum(n, get_max_product_rows(columns)) + minimum(
        n / MAX_RUN_LENGTH, MAX_RUN_COUNT + _MAX_BLOCK_COUNT
    )
    return (depth + 8) * UNIT_ROUNDOFF


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Allocate a zeroed host array aligned to 64 bytes, which XLA can use without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def map_shards[T](function: Callable[..., T], arrays: tuple, devices: int) -> T:
    """Apply `function` to each device's shard of the rows; stack the results on a new axis 0.

    The partitioner keeps work mapped over a leading axis on the device that holds the data, but
    gathers a sharded axis that a loop slices. Loops must therefore run inside `function`.
    """
    shard_count = math.gcd(len(arrays[0]), devices)
    if shard_count == 1:
        return jax.tree.map(lambda a: a[None], function(*arrays))
    split = jax.tree.map(lambda a: a.reshape(shard_count, -1, *a.shape[1:]), arrays)
    return jax.vmap(function)(*split)


def reduce_rows[T](
    summarise: Callable[..., T],
    arrays: tuple[Array, ...],
    weights: Array | None,
    devices: int,
    merge: Callable[[T, T], T] | None = None,
    empty: float = 0,
    copies: int = 1,
    square: bool = True,
) -> T:
    """Merge `summarise(*blocks, weights)` over blocks of the rows of `arrays`.

    `summarise` must ignore rows of weight zero: the last block overlaps the previous one, and its
    repeated rows get weight zero. `merge` defaults to addition, and `empty` fills the initial
    accumulator. `copies` is the scratch memory of `summarise` as a multiple of a block. `square` is
    true if its result may be as large as a Gram matrix.
    """
    width, itemsize = sum(math.prod(a.shape[1:]) for a in arrays), arrays[0].dtype.itemsize

    def reduce_shard(*shard: Any) -> T:
        def reduce_blocks(blocks: Tiles) -> T:
            def summarise_block(start: Any, is_new: Array | None) -> T:
                *parts, w = blocks.slice(shard, start)
                if is_new is not None:
                    w = is_new if w is None else jnp.where(is_new, w, jnp.zeros((), w.dtype))
                return summarise(*parts, w)

            return blocks.reduce(summarise_block, merge or _add_trees, empty)

        n = len(shard[0])
        return dispatch_by_platform(
            lambda a: Tiles(n, _choose_block_length(n, width, itemsize, copies, square, a)),
            reduce_blocks,
        )

    stacked = map_shards(reduce_shard, (*arrays, weights), devices)
    if merge is None:
        return jax.tree.map(lambda a: a.sum(0, dtype=a.dtype), stacked)
    return fold_leading_axis(merge, stacked)


def _add_trees[T](a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)


def fold_leading_axis[T](merge: Callable[[T, T], T], stacked: T) -> T:
    """Reduce the leading axis of `stacked` with `merge`, from first to last."""
    first = jax.tree.map(lambda a: a[0], stacked)
    remaining = jax.tree.map(lambda a: a[1:], stacked)
    if len(jax.tree.leaves(remaining)[0]) == 0:
        return first
    return control.scan(lambda total, part: (merge(total, part), None), first, remaining)[0]


def _choose_block_length(
    n: int, width: int, itemsize: int, copies: int, square: bool, tuning: Tuning
) -> int:
    if n <= (MAX_SINGLE_BLOCK_ROWS if square else ALIGNMENT):
        return n
    # Limit scratch memory to a small fraction of a large input. Keep a block taller than it is
    # wide, or merging the summaries would cost more than computing them.
    byte_budget = min(
        tuning.block_bytes,
        max(int(n * width * itemsize / tuning.min_block_count), tuning.block_bytes // 8),
    )
    min_length = max(min(2 * width, MAX_SINGLE_BLOCK_ROWS), 256) if square else ALIGNMENT
    length = min(
        max(byte_budget // (width * itemsize * copies), min_length),
        2 * MAX_SINGLE_BLOCK_ROWS * MAX_SINGLE_BLOCK_ROWS,
    )
    count = min(-(-n // length), _MAX_BLOCK_COUNT)
    if count == 1 and (n <= MAX_SINGLE_BLOCK_ROWS or n % ALIGNMENT == 0):
        return n
    count = max(count, 2)
    alignment = MAX_RUN_LENGTH if n > count * 4 * MAX_SINGLE_BLOCK_ROWS else ALIGNMENT
    return -(-n // (count * alignment)) * alignment
