"""Maps and reductions over blocks of the columns of a wide matrix, without copying the matrix."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, tree

from .rows import MAX_SINGLE_BLOCK_ROWS
from .tiles import Tiles, choose_tile_length
from .tuning import CPU, GPU, Tuning, dispatch_by_platform

_MIN_BLOCK_COUNT = 16  # Keeps a few float64 copies of a block small relative to a large matrix.
_MAX_BLOCK_COLUMNS = 2**15  # The rounding error bound grows with the block length.


def _choose_blocks(shape: tuple[int, ...], devices: int, tuning: Tuning) -> Tiles:
    """Return the blocks of columns: one if `devices > 1`, as a loop would gather the shards."""
    (n, p), entries = shape, tuning.min_column_block_entries
    max_length = min(
        max(p // _MIN_BLOCK_COUNT, entries // n),
        max(MAX_SINGLE_BLOCK_ROWS, 4 * entries // n),
        _MAX_BLOCK_COLUMNS,
    )
    return Tiles(p, p if devices > 1 else choose_tile_length(p, max_length))


def get_max_sum_depth(shape: tuple[int, ...], devices: int) -> int:
    """Return the maximum number of additions per term of a sum over columns, on any platform."""
    choices = (_choose_blocks(shape, devices, tuning) for tuning in (CPU, GPU))
    return max(blocks.length + blocks.count for blocks in choices)


def map_columns[T](function: Callable[..., T], matrix: Array, vectors: tuple, devices: int) -> T:
    """Concatenate `function(block, *vectors)` along axis 0. `vectors` are sliced like `matrix`."""

    def map_blocks(blocks: Tiles) -> T:
        return blocks.map(
            lambda start: function(blocks.slice(matrix, start, 1), *blocks.slice(vectors, start))
        )

    return dispatch_by_platform(lambda a: _choose_blocks(matrix.shape, devices, a), map_blocks)


def reduce_columns[T](
    summarise: Callable[..., T], matrix: Array, vectors: tuple, devices: int, merge: Callable
) -> T:
    """Merge `summarise(block, *vectors)`. It must ignore columns where `vectors[-1]` is zero."""

    def reduce_blocks(blocks: Tiles) -> T:
        def summarise_block(start: Any, is_new: Array | None) -> T:
            *parts, last = blocks.slice(vectors, start)
            if is_new is not None:
                last = tree.map(lambda a: jnp.where(is_new, a.T, 0).T, last)
            return summarise(blocks.slice(matrix, start, 1), *parts, last)

        return blocks.reduce(summarise_block, merge)

    return dispatch_by_platform(lambda a: _choose_blocks(matrix.shape, devices, a), reduce_blocks)
