"""The cross-products of a block of rows, in plain JAX."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from .._arrays import abs2, adjoint_matmul
from .._execution.rows import MAX_RUN_COUNT, get_max_product_rows
from .._execution.tuning import dispatch_by_platform
from .small import get_diagonal, sum_each

# Up to this many targets are included in the Gram product, since a skinny product is slow.
_MAX_JOINT_TARGETS = 16


class Sums(NamedTuple):
    """Cross-products of the m columns `A = [sqrt_weights x]` and the k targets `y`."""

    gram: Array  # (m, m): `A^H A`.
    cross: Array  # (m, k): `A^H y`.
    squares: Array  # (k,): the sums of squares of `y`.


def concatenate_columns(sqrt_weights: Array, *matrices: Array) -> Array:
    """Return the matrix `[sqrt_weights *matrices]`."""
    return jnp.concatenate([sqrt_weights[:, None].astype(matrices[0].dtype), *matrices], 1)


@custom_vmap
def sum_block_products(x: Array, y: Array, sqrt_weights: Array) -> Sums:
    """Return the `Sums` over the rows of `x` (n, p), `y` (n, k) and real `sqrt_weights` (n,)."""
    return (_sum_products_jointly if y.shape[1] <= _MAX_JOINT_TARGETS else sum_products_separately)(
        x, y, sqrt_weights
    )


@sum_block_products.def_vmap
def _sum_batched_products(size: int, batched: list[bool], *args: Array) -> tuple[Sums, Any]:
    if batched[0] or batched[2]:
        sums = jax.vmap(sum_block_products.fun, [0 if flag else None for flag in batched])(*args)
        return sums, Sums._make([True] * 3)
    # A shared `x` is kept separate from `y`, so that its Gram matrix is computed once.
    x, y, sqrt_weights = args
    # As the rows of one matrix, the targets are stored once for both `cross` and `squares`.
    rows, shape = y.mT.reshape(-1, len(x)), (size, y.shape[2])
    cross = _sum_over_runs(
        lambda x, y, sqrt_weights: adjoint_matmul(y, concatenate_columns(sqrt_weights, x)),
        x,
        rows.T,
        sqrt_weights,
    ).conj()
    cross, squares = cross.reshape(*shape, -1).mT, abs2(rows).sum(1).reshape(shape)
    return Sums(compute_block_gram(sqrt_weights, x), cross, squares), Sums._make(
        [False, True, True]
    )


def _sum_products_jointly(x: Array, y: Array, sqrt_weights: Array) -> Sums:
    m = x.shape[1] + 1
    gram = dispatch_by_platform(
        lambda tuning: m + y.shape[1] <= tuning.max_fused_columns,
        lambda fused: (
            _sum_over_runs(_compute_gram_by_reduction, sqrt_weights, x, y)
            if fused
            else compute_block_gram(sqrt_weights, x, y)
        ),
    )
    return Sums(gram[:m, :m], gram[:m, m:], get_diagonal(gram)[m:])


def _compute_gram_by_reduction(sqrt_weights: Array, x: Array, y: Array) -> Array:
    """Compute the Gram matrix by a reduction, into which XLA fuses its inputs, unlike a matmul."""
    columns = [sqrt_weights.astype(x.dtype), *jnp.unstack(x, axis=1), *jnp.unstack(y, axis=1)]
    indices = range(len(columns))
    pairs = [(i, j) for i in indices for j in indices[i:]]
    upper = dict(
        zip(pairs, sum_each(*(columns[i].conj() * columns[j] for i, j in pairs)), strict=True)
    )
    entries = [upper[i, j] if i <= j else upper[j, i].conj() for i in indices for j in indices]
    return jnp.stack(entries).reshape(len(columns), -1)


def sum_products_separately(x: Array, y: Array, sqrt_weights: Array) -> Sums:
    """Compute `sum_block_products` with operations that support reverse mode."""
    cross = _sum_over_runs(
        lambda x, y, sqrt_weights: adjoint_matmul(
            y, concatenate_columns(sqrt_weights, x)
        ).mT.conj(),
        x,
        y,
        sqrt_weights,
    )
    return Sums(compute_block_gram(sqrt_weights, x), cross, abs2(y).sum(0))


def compute_block_gram(sqrt_weights: Array, *matrices: Array) -> Array:
    """Return the Gram matrix of the columns `[sqrt_weights *matrices]`."""

    def compute_gram(*arrays: Array) -> Array:
        columns = concatenate_columns(*arrays)
        return adjoint_matmul(columns, columns)

    return _sum_over_runs(compute_gram, sqrt_weights, *matrices)


def _sum_over_runs(product: Any, *arrays: Array) -> Array:
    """Sum `product` over runs of consecutive rows, which use separate cores and keep sums short."""
    n, width = len(arrays[0]), max(a.size // len(a) for a in arrays[:2])
    min_run_count = -(-n // get_max_product_rows(width))
    if min_run_count == 1:
        return product(*arrays)
    run_counts = range(min_run_count, min(4 * min_run_count, MAX_RUN_COUNT) + 1)
    run_count = next((run_count for run_count in run_counts if n % run_count == 0), min_run_count)

    def split_rows(a: Array) -> Array:
        padded = jnp.pad(a, [(0, -n % run_count)] + [(0, 0)] * (a.ndim - 1))
        return padded.reshape(run_count, -1, *a.shape[1:])

    parts = jax.vmap(product)(*map(split_rows, arrays))
    # Unrolling a short sum stops XLA from fusing it into the product, which would be slower.
    return parts.sum(0) if run_count > 32 else functools.reduce(operator.add, jnp.unstack(parts))
