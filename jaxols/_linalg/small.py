"""Algebra on small matrices, in forms that compile to few kernels and stay fast under `vmap`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .._arrays import double_precision, einsum, matmul
from .._execution.batches import dispatch_by_batching

MAX_UNROLLED_SIZE = 8  # Up to this size, no platform's library beats array operations on a batch.
MAX_FUSED_SIZE = 32  # Up to this size, sums over a batch are unrolled so that XLA fuses them.


def _reduce_each(merge: Callable, empty: float, *arrays: Array, axis: int = 0) -> list[Array]:
    """Reduce each array over `axis`, all in one loop."""
    operands = [*jnp.broadcast_arrays(*arrays)]
    initial_values = [np.array(empty, a.dtype) for a in operands]
    return lax.reduce(
        operands, initial_values, lambda a, b: [*map(merge, a, b, strict=True)], (axis,)
    )


sum_each = functools.partial(_reduce_each, lax.add, 0)
max_each = functools.partial(_reduce_each, lax.max, -np.inf)


def sum_in_loop(a: Array, axis: int = 0) -> Array:
    """Return `a.sum(axis)` from a loop that computes `a`. XLA's library kernel would store it."""
    return lax.add(*sum_each(a, jnp.zeros_like(a), axis=axis))


def sum_small_array(a: Array, axis: int = 0) -> Array:
    """Return `a.sum(axis)`, avoiding the slower thread pool that XLA would use under `vmap`."""
    return dispatch_by_batching(lambda a: a.sum(axis), lambda a: sum_in_loop(a, axis))(a)


def take_at_maximum(scores: Array, *arrays: Array) -> list[Array]:
    """Return the argmax of the non-negative `scores`, and each array's entry at that index."""

    def select_larger(a: list[Array], b: list[Array]) -> list[Array]:
        is_first_larger = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return [lax.select(is_first_larger, *pair) for pair in zip(a, b, strict=True)]

    operands = [scores, lax.broadcasted_iota(jnp.int32, scores.shape, 0), *arrays]
    return lax.reduce(operands, [np.zeros((), a.dtype) for a in operands], select_larger, (0,))[1:]


def multiply_small_pairs(*factors: Array) -> list[Array]:
    """Return `factors[0] @ factors[1]`, `factors[2] @ factors[3]`, and so on.

    Small products of one shape share a loop.
    """

    def multiply_by_matmul(*factors: Array) -> list[Array]:
        return [*map(matmul, factors[::2], factors[1::2], strict=True)]

    def multiply_in_loop(*factors: Array) -> list[Array]:
        return sum_each(
            *map(lambda a, b: a[:, :, None] * b, factors[::2], factors[1::2], strict=True), axis=1
        )

    is_small = factors[1].size <= MAX_FUSED_SIZE
    return (
        dispatch_by_batching(multiply_in_loop, multiply_by_matmul)
        if is_small
        else multiply_by_matmul
    )(*factors)


def multiply_small(a: Array, b: Array) -> Array:
    return multiply_small_pairs(a, b)[0]


def take_index(a: Array, index: Any, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(a, index, axis, False, allow_negative_indices=False)


def vectorize_trailing_batch[T](function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function` so that, under `vmap`, it receives the batch as a trailing axis.

    Each SIMD instruction then processes many batch elements, however small they are. A shared
    argument gets an axis of length 1, so work that depends only on it is done once.
    """
    mapped = custom_vmap(function)

    @mapped.def_vmap
    @double_precision()
    def apply_batched(size: int, batched: Any, *args: Any) -> tuple[T, Any]:
        moved = jax.tree.map(
            lambda a, b: jnp.moveaxis(a, 0, -1) if b else jnp.expand_dims(a, -1),
            list(args),
            list(batched),
        )
        out = mapped(*moved)
        return (
            jax.tree.map(
                lambda a: jnp.moveaxis(a, -1, 0) if a.shape[-1] == size else a[..., 0], out
            ),
            jax.tree.map(lambda a: a.shape[-1] == size, out),
        )

    return mapped


def sum_first_axis(a: Array) -> Array:
    """Sum `a` over its first axis, unrolled if that axis is short."""
    if len(a) <= MAX_FUSED_SIZE and a.ndim > 1 and (len(a) <= MAX_UNROLLED_SIZE or a[0].size > 1):
        return functools.reduce(operator.add, jnp.unstack(a))
    return a.sum(0, a.dtype)


def multiply_trailing_batch(a: Array, b: Array) -> Array:
    batched = a.ndim > 2 and max(a[0, 0].size, b[0, 0].size) > 1
    if batched and len(b) <= MAX_FUSED_SIZE:
        slices = jnp.split(a, len(b), 1), jnp.split(b, len(b))
        return functools.reduce(operator.add, map(operator.mul, *slices, strict=True))
    return einsum("ij...,jk...->ik...", a, b)


def identity_like(like: Array) -> Array:
    return jnp.eye(len(like), dtype=like.dtype).reshape(like.shape[:2] + (1,) * (like.ndim - 2))


def indices_like(like: Array) -> Any:
    """Return the indices of the first axis of `like`, shaped to broadcast against it."""
    return np.arange(len(like), dtype=np.int32).reshape(-1, *[1] * (like.ndim - 1))


def get_diagonal(a: Array) -> Array:
    return a.reshape(-1, *a.shape[2:])[:: a.shape[1] + 1].real
