"""Indexing with a different index for each batch element. Batch axes come last.

Every result ends a fusion, since XLA does not vectorise a kernel that has a lookup fused into it.
"""

import functools

import jax.numpy as jnp
from jax import Array

from .._execution.xla_hints import split_fusion
from .small import MAX_FUSED_SIZE, sum_each, sum_first_axis, take_at_maximum, take_index


def gather_row(matrix: Array, index: Array) -> Array:
    if not index.ndim:
        return take_index(matrix, index)
    return split_fusion(
        jnp.take_along_axis(matrix, index[None, None], 0, mode="promise_in_bounds")[0]
    )


def select_entries(mask: Array, *vectors: Array) -> list[Array]:
    """Return each vector's entry where the one-hot `mask` is true, or zero if it is all false."""
    return sum_vectors(*(jnp.where(mask, a, 0) for a in vectors))


def sum_vectors(*vectors: Array) -> list[Array]:
    is_unrolled = vectors[0].ndim > 1 and len(vectors[0]) <= MAX_FUSED_SIZE
    return split_fusion([*map(sum_first_axis, vectors)]) if is_unrolled else sum_each(*vectors)


def find_maximum(scores: Array) -> list[Array]:
    """Return the index of the first maximum of the non-negative `scores`, and that maximum."""
    scores = split_fusion(scores)
    if scores.ndim == 1 or len(scores) > MAX_FUSED_SIZE:
        return take_at_maximum(scores, scores)
    # When unrolled, each SIMD instruction processes many batch elements.
    rows = jnp.unstack(scores)
    max_score = split_fusion(functools.reduce(jnp.maximum, rows))
    max_index = jnp.zeros(rows[0].shape, jnp.int32)
    for index in reversed(range(len(rows))):
        max_index = jnp.where(rows[index] == max_score, index, max_index)
    return [split_fusion(max_index), max_score]
