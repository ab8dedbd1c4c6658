"""Orthonormal bases, in float64, for matrices that one Gram matrix cannot resolve."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import UNIT_ROUNDOFF, abs2, adjoint_matmul, compute_unit_scale, divide, matmul, norm
from .._execution import control
from .._execution.batches import while_any
from .._ops.factor import factor_gram
from .elimination import Basis
from .small import get_diagonal, indices_like, sum_small_array, take_at_maximum, take_index

GramFunction = Callable[[Array], Array]  # Maps combinations `C` to the Gram matrix of `A @ C`.

# A round resolves about 6 digits, so 3 rounds reach the 16 of float64.
_MAX_ROUNDS = 5
MAX_CONTRACTION = 1 / 8  # At or below it, each refinement step gains about a digit or more.


class RevealedBasis(NamedTuple):
    basis: Basis
    contraction: Array  # A bound on the norm of `W^H A^H A W - I`, from the last round's errors.


def compute_amplification(columns: Array, sizes: Array) -> Array:
    """Bound the change in `A @ columns` from errors of norms `sizes` (p,) in the columns of `A`."""
    return norm(sum_small_array(sizes[:, None] * jnp.abs(columns)))


def reveal_rank(
    compute_gram: GramFunction,
    noise: Array,
    rounding: float,
    start: Array,
    *,
    first: Array | None = None,
    limit: float = MAX_CONTRACTION,
) -> RevealedBasis:
    """Whiten the columns of `A`, and find their null space, by repeated elimination.

    Each round uses the Gram matrix of the previous round's combinations, which resolves directions
    lost in rounding. This is repeated Cholesky QR: Fukaya, Kannan, Nakatsukasa, Yamamoto and
    Yanagisawa (2020), "Shifted Cholesky QR for computing the QR factorization of ill-conditioned
    matrices".

    Args:
        compute_gram: Maps combinations `C` to the Gram matrix of `A @ C`.
        noise: (p,), the squared error in each column of `A`.
        rounding: The error of an entry of a Gram matrix, relative to the norms of its two columns.
        start: (p, p), the initial combinations.
        first: `compute_gram(start)`, if it is already computed.
        limit: The target for `contraction`.
    """

    def step(carry: tuple[RevealedBasis, Array, Array]) -> tuple[RevealedBasis, Array, Array]:
        columns, rounds = carry[0].basis.columns, carry[1]
        if first is None:
            gram = compute_gram(columns)
        else:
            gram = control.cond(rounds == 0, lambda _: first, compute_gram, columns)
        data_noise = sum_small_array(noise[:, None] * abs2(columns))
        sum_noise = rounding * get_diagonal(gram)
        basis = factor_gram(gram, data_noise + sum_noise)
        contraction = compute_amplification(basis.whitener, jnp.sqrt(sum_noise)) ** 2
        is_unresolved = sum_small_array((sum_noise - data_noise)[:, None] * abs2(basis.null)) > 0
        repeat = (is_unresolved.any() | (contraction > limit)) & (rounds + 1 < _MAX_ROUNDS)
        basis = basis._replace(columns=matmul(columns, basis.columns))
        return RevealedBasis(basis, contraction), rounds + 1, repeat

    initial = RevealedBasis(Basis(start, noise < 0), jnp.ones(()))
    return while_any(lambda carry: carry[2], step, (initial, jnp.int32(0), jnp.array(True)))[0]


def reveal_column_rank(
    matrix: Array, noise: Array | None = None, start: Array | None = None
) -> Basis:
    """Run `reveal_rank` on an explicit `matrix`, whose columns may have any scale."""
    scale = compute_unit_scale(jnp.abs(matrix).max(0))
    start = jnp.diag(scale).astype(matrix.dtype) if start is None else start
    noise = jnp.zeros_like(scale) if noise is None else noise
    return reveal_rank(make_gram_function(matrix), noise, len(matrix) * UNIT_ROUNDOFF, start).basis


def make_gram_function(factor: Array) -> GramFunction:
    """Return the `GramFunction` of `A`, from any `factor` with the same Gram matrix as `A`."""

    def compute_gram(columns: Array) -> Array:
        images = matmul(factor, columns)
        return adjoint_matmul(images, images)

    return compute_gram


def project_off_null(basis: Basis, pending: Array, lengths: Array | None = None) -> Basis:
    """Make the `pending` null vectors orthonormal, and all other columns orthogonal to them.

    The norm of a vector is that of its entries times `lengths` (p,). This is modified Gram-Schmidt
    with pivoting, and two passes suffice: Giraud, Langou and Rozložník (2005), "The loss of
    orthogonality in the Gram-Schmidt orthogonalization process".
    """

    metric = 1 if lengths is None else lengths[:, None] ** 2

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, passes_left = carry
        scales = lax.rsqrt(sum_small_array(metric * abs2(columns)))
        # Pivot on the most passes left, then on the norm. No log2 of a float64 reaches 2048.
        scores = jnp.where(
            passes_left > 0, 4096 * passes_left - jnp.fmin(jnp.log2(scales), 2048), 0
        )
        pivot_index, scale = take_at_maximum(scores, jnp.where(passes_left > 0, scales, 0))
        is_pivot = (indices_like(passes_left) == pivot_index) & (passes_left > 0)
        vector = take_index(columns, pivot_index, 1)[:, None] * scale
        overlaps = jnp.where(is_pivot, -1, sum_small_array((metric * vector).conj() * columns))
        return jnp.where(is_pivot, 0, columns) - vector * overlaps, passes_left - is_pivot

    start = basis.columns, 2 * pending.astype(jnp.int32)
    return basis._replace(columns=while_any(lambda carry: carry[1] > 0, step, start)[0])


def compute_r_factor(rows: Array) -> Array:
    """Return a square matrix with the same Gram matrix as `rows`: Householder's `R` if tall."""
    factor = rows if len(rows) <= rows.shape[1] else jnp.linalg.qr(rows, mode="r")
    return jnp.pad(factor, ((0, rows.shape[1] - len(factor)), (0, 0)))


def truncate_singular_values(factor: Array, noise: Array) -> Array:
    """Return a factor with the Gram matrix of `factor`, minus singular values at the noise level.

    `noise` (p,) is each column's squared error. If `noise[0]` is zero, the component along the
    first column is kept unchanged.
    """
    sizes, exact = jnp.sqrt(noise), factor[:, :1] * (noise[0] == 0)
    exact = divide(exact, norm(exact))
    component = adjoint_matmul(exact, factor)
    # LAPACK may never return from a matrix that is not finite.
    relative = jnp.nan_to_num(divide(factor - exact * component, sizes))
    _, values, right = jnp.linalg.svd(relative, full_matrices=False)
    truncated = jnp.concatenate(
        [component, jnp.where(values > 1, values, 0)[:, None] * right * sizes]
    )
    return jnp.where(jnp.isfinite(norm(factor, None)), truncated, jnp.nan)
