"""Identity operations that control the fusion boundaries of XLA's CPU compiler.

`tests/test_xla_hints.py` or `tests/test_memory.py` fails when one of them stops working.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import map_complex_parts, round_to_dtype


def materialize_once[T](tree: T) -> T:
    """Force `tree` to be computed once, not recomputed in each kernel that reads it."""

    # XLA never repeats a division.
    def divide_by_one(a: Array) -> Array:
        return a / jnp.where(jnp.isnan(a), a, 1)

    return jax.tree.map(lambda a: map_complex_parts(divide_by_one, a), tree)


def split_fusion[T](tree: T) -> T:
    """Insert a fusion boundary after `tree`, at no run-time cost."""
    return jax.tree.map(lax.optimization_barrier, tree)


def fuse_outputs[T](tree: T) -> T:
    """Compute equal-sized leaves of `tree` in one kernel. One each would be slow to compile."""
    leaves, structure = jax.tree.flatten(tree)
    # Only a reduction kernel can have several outputs, so reduce each leaf with a row of zeros.
    for size in {a.size for a in leaves}:
        indices = [i for i, a in enumerate(leaves) if a.size == size]
        zeros = [np.zeros((), leaves[i].dtype) for i in indices]
        padded = [
            lax.pad(lax.reshape(leaves[i], (1, size)), zero, [(0, 1, 0), (0, 0, 0)])
            for i, zero in zip(indices, zeros, strict=True)
        ]
        sums = lax.reduce(padded, zeros, lambda a, b: [*map(_add, a, b, strict=True)], (0,))
        for i, total in zip(indices, sums, strict=True):
            leaves[i] = lax.reshape(total, leaves[i].shape)
    return jax.tree.unflatten(structure, leaves)


def _add(a: Array, b: Array) -> Array:
    return lax.bitwise_or(a, b) if a.dtype == bool else lax.add(a, b)


def isolate_reduction(a: Array) -> Array:
    """Stop a reduction's library kernel from fusing operations across `a`.

    Such fusion would expand each broadcast operand of those operations to full size.
    """
    return round_to_dtype(a.dtype, a)
