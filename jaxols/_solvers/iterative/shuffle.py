"""A random permutation in O(n). The sort in `jax.random.permutation` is slower than an epoch."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ..._execution import control

_ROUND_COUNT = 3


def shuffle_indices(key: Array, n: int) -> Array:
    """Return the integers below `n` in a random order.

    They are arranged in a nearly square grid, whose rows and columns are alternately rotated by
    random offsets. See Black and Rogaway (2002), "Ciphers with arbitrary finite domains".
    """
    width = math.isqrt(n - 1) + 1
    height = -(-n // width)
    row_offsets, column_offsets = jax.random.split(key)
    row_offsets = jax.random.randint(row_offsets, (_ROUND_COUNT, height), 0, width, jnp.int32)
    column_offsets = jax.random.randint(column_offsets, (_ROUND_COUNT, width), 0, height, jnp.int32)

    def rotate_lines(position: Array, offsets: Array, line: Array, size: int) -> Array:
        position += offsets.at[line].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(position >= size, position - size, position)

    def permute_indices(index: Array) -> Array:
        row, column = jnp.divmod(index, width)
        for i in range(_ROUND_COUNT):
            column = rotate_lines(column, row_offsets[i], row, width)
            row = rotate_lines(row, column_offsets[i], column, height)
        return row * width + column

    # Cycle walking: the grid may exceed `n` cells, so permute each index until it is below `n`.
    order = permute_indices(jnp.arange(width * height, dtype=jnp.int32))
    if n == width * height:
        return order
    return control.while_loop(
        lambda index: index.max() >= n,
        lambda index: jnp.where(index >= n, order[n:][jnp.maximum(index - n, 0)], index),
        order[:n],
    )
