"""Cholesky elimination of a Gram matrix of any rank.

For `gram = A^H A` it is Gram-Schmidt on the columns of `A`, and it keeps the combinations that it
forms. See Higham (2002), "Accuracy and Stability of Numerical Algorithms", section 10.3.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import abs2, adjoint_matmul, select
from .._execution import control
from .._execution.batches import any_in_batch, compute_if_any, dispatch_by_batching, while_any
from .._execution.jit_cache import cached_jit
from .small import (
    MAX_FUSED_SIZE,
    MAX_UNROLLED_SIZE,
    get_diagonal,
    indices_like,
    sum_first_axis,
    sum_small_array,
    take_at_maximum,
    take_index,
    vectorize_trailing_batch,
)

# Pivoting keeps the other terms of a dependence comparable to its own column. If their squares
# exceed it by this factor per column, an unpivoted pass may have missed a direction above noise.
MAX_GROWTH = 100
_MAX_UNROLLED_COLUMNS = MAX_UNROLLED_SIZE + 1  # Includes the intercept column.


class Basis(NamedTuple):
    """Linear combinations of the columns of `A`. Those not `independent` map to rounding noise."""

    columns: Array  # (p, p)
    independent: Array  # (p,)

    @property
    def whitener(self) -> Array:
        """The matrix `W` for which `A @ W` has orthonormal or zero columns."""
        return jnp.where(self.independent, self.columns, 0)

    @property
    def null(self) -> Array:
        return jnp.where(self.independent, 0, self.columns)

    @property
    def rank(self) -> Array:
        return self.independent.sum(dtype=jnp.int32)


class _Tableau(NamedTuple):
    """The state of the elimination.

    In the `eliminated` columns, row `i` of `matrix` holds the coefficients of the combination that
    has replaced column `i`. The other columns hold its inner products: the Schur complement.
    """

    matrix: Array
    eliminated: Array

    @staticmethod
    def from_gram(gram: Array) -> _Tableau:
        return _Tableau(gram, jnp.zeros(gram.shape[1:], bool))

    @property
    def basis(self) -> Basis:
        rows = jnp.where(self.eliminated, self.matrix, jnp.eye(len(self.matrix), dtype=bool))
        return Basis(rows.T.conj(), self.eliminated)

    def compute_variances(self, noise: Array) -> Array:
        """Return the noise variance of each row's combination, from each column's `noise`."""
        return noise + sum_small_array(jnp.where(self.eliminated, noise, 0) * abs2(self.matrix), 1)

    def build_pivot(self, column: Array, row: Array, row_scale: Array) -> _Pivot:
        """Build the step for `column`. `row_scale` normalises its `row`; 0 makes it a no-op."""
        is_selected = (indices_like(row) == column) & (row_scale > 0)
        overlaps = jnp.where(is_selected, -1, jnp.where(self.eliminated, 0, row.conj()) * row_scale)
        return _Pivot(column, row_scale, overlaps, jnp.where(is_selected, 1, row) * row_scale)

    def apply_pivot(self, pivot: _Pivot) -> _Tableau:
        is_pivot, is_valid = (indices_like(pivot.overlaps) == pivot.column, pivot.row_scale > 0)
        others = jnp.where((is_pivot[:, None] | is_pivot[None]) & is_valid, 0, self.matrix)
        matrix = others - pivot.overlaps[:, None] * pivot.combination[None]
        return _Tableau(matrix, self.eliminated | (is_pivot & is_valid))


class _Pivot(NamedTuple):
    """An elimination step: subtract `overlaps[i] * combination` from each row `i`."""

    column: Array
    row_scale: Array  # `1 / sqrt(pivot)`, or 0 if the column is skipped.
    overlaps: Array  # (p,)
    combination: Array  # (p,)


def eliminate(gram: Array, noise: Array) -> Basis:
    """Return a rank-revealing `Basis` for `gram` (p, p).

    `noise` (p,) is each column's squared error. A combination no larger than its own noise is null.
    The first column is eliminated first, unless another has twice its ratio of pivot to noise. A
    column is eliminated without a pivot search only if half its digits are above the noise.
    """
    squares = get_diagonal(gram)
    result = _eliminate_in_order(gram, _compute_pivot_threshold(gram, noise))

    def find_skipped_columns(tableau: _Tableau) -> Array:
        return ~tableau.eliminated & (squares > 0)

    def run_pivoted_pass(carry: tuple[_Tableau, Array]) -> tuple[_Tableau, Array]:
        """Continue with pivoting. If the unpivoted pass may have missed a direction, restart."""
        tableau, attempts_left = _eliminate_with_pivoting(carry[0], noise), carry[1]
        has_grown = find_skipped_columns(tableau) & (
            tableau.compute_variances(squares) > MAX_GROWTH * len(gram) * squares
        )
        restart = has_grown.any() & (attempts_left > 1)
        return select(restart, _Tableau.from_gram(gram), tableau), restart.astype(jnp.int32)

    def eliminate_remaining() -> Basis:
        return while_any(lambda carry: carry[1] > 0, run_pivoted_pass, (result, jnp.int32(2)))[
            0
        ].basis

    return control.cond(
        any_in_batch(find_skipped_columns(result).any()), eliminate_remaining, lambda: result.basis
    )


def eliminate_if_regular(gram: Array, noise: Array) -> Basis:
    """Run `eliminate` without branches. Valid only if every non-zero column is independent."""

    def eliminate_unrolled(gram: Array, threshold: Array) -> _Tableau:
        return vectorize_trailing_batch(lambda *args: _eliminate_columns(True, *args))(
            gram, threshold
        )

    eliminate_small = dispatch_by_batching(_eliminate_by_cholesky, eliminate_unrolled)
    return (eliminate_small if len(gram) <= _MAX_UNROLLED_COLUMNS else _eliminate_by_cholesky)(
        gram, _compute_pivot_threshold(gram, noise)
    ).basis


def inverse_cholesky(gram: Array) -> Array:
    """Return the upper triangular `W` with `W^H gram W = I`, or NaN if there is none."""
    result = _eliminate_in_order(gram, jnp.zeros_like(get_diagonal(gram)))
    return jnp.where(result.eliminated.all(), result.matrix.T.conj(), jnp.nan)


def _compute_pivot_threshold(gram: Array, noise: Array) -> Array:
    return jnp.sqrt(noise) * jnp.sqrt(get_diagonal(gram))


def _eliminate_with_pivoting(start: _Tableau, noise: Array) -> _Tableau:
    """Eliminate the column with the largest ratio of pivot to noise, until no ratio exceeds 1."""
    index = indices_like(noise)

    def step(carry: tuple[_Tableau, Array]) -> tuple[_Tableau, Array]:
        tableau = carry[0]
        pivot_values = jnp.where(tableau.eliminated, 0, get_diagonal(tableau.matrix))
        ratios = pivot_values / tableau.compute_variances(noise)
        scores = jnp.where(ratios > 1, ratios * (1.0 + (index == 0)), 0)
        pivot_index, row_scale, is_above_noise = take_at_maximum(
            scores, jnp.where(ratios > 1, lax.rsqrt(pivot_values), 0), ratios > 1
        )
        return tableau.apply_pivot(
            tableau.build_pivot(pivot_index, take_index(tableau.matrix, pivot_index), row_scale)
        ), is_above_noise

    return while_any(lambda carry: carry[1], step, (start, jnp.array(True)))[0]


def _eliminate_in_order(gram: Array, threshold: Array) -> _Tableau:
    """Eliminate without pivoting. Skip columns whose pivot is below their combined `threshold`."""
    if len(gram) <= _MAX_UNROLLED_COLUMNS:
        return _eliminate_panels(gram, threshold)
    result = _eliminate_by_cholesky(gram, threshold)
    failed = (~result.eliminated & (get_diagonal(gram) != 0)).any()
    return compute_if_any(failed, lambda: _eliminate_panels(gram, threshold), result)


def _eliminate_by_cholesky(gram: Array, threshold: Array) -> _Tableau:
    """Eliminate with `lax.linalg.cholesky`. Valid only if it skips no column except zero ones."""
    eye, is_zero_column = jnp.eye(len(gram), dtype=gram.dtype), get_diagonal(gram) == 0
    lower = lax.linalg.cholesky(gram + eye * is_zero_column, symmetrize_input=False)
    rows = lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True)
    return _Tableau(
        jnp.where(is_zero_column, 0, rows), ((threshold * abs2(rows)).sum(1) < 1) & ~is_zero_column
    )


def _eliminate_columns(unroll: bool, gram: Array, threshold: Array) -> _Tableau:
    """Eliminate one column per loop iteration. Batch axes, if any, come last."""

    # The carry holds the next pivot: XLA does not vectorise a kernel that also looks it up.
    def step(carry: tuple[_Tableau, _Pivot]) -> tuple[_Tableau, _Pivot]:
        tableau = carry[0].apply_pivot(carry[1])
        return tableau, compute_pivot(tableau, carry[1].column + 1)

    def compute_pivot(tableau: _Tableau, j: Array) -> _Pivot:
        row = take_index(tableau.matrix, j)
        min_pivot = take_index(threshold, j) + sum_first_axis(
            jnp.where(tableau.eliminated, threshold * abs2(row), 0)
        )
        pivot_value = take_index(row, j).real
        return tableau.build_pivot(
            j, row, jnp.where(pivot_value > min_pivot, lax.rsqrt(pivot_value), 0)
        )

    start = _Tableau.from_gram(jnp.broadcast_arrays(gram, threshold[None])[0])
    initial = start, compute_pivot(start, jnp.int32(0))
    if unroll:
        return control.fori_loop(0, len(gram), lambda _, carry: step(carry), initial, unroll=True)[
            0
        ]
    return control.while_loop(lambda carry: carry[1].column < len(gram), step, initial)[0]


_eliminate_columns_vectorized = cached_jit()(
    vectorize_trailing_batch(lambda gram, threshold: _eliminate_columns(False, gram, threshold))
)


def _eliminate_panels(gram: Array, threshold: Array) -> _Tableau:
    """Eliminate one panel of rows at a time, so that matrix products do most of the work."""
    p = len(gram)
    if p <= MAX_FUSED_SIZE:
        return _eliminate_columns_vectorized(gram, threshold)
    panel_count = -(-p // (16 if p <= 128 else MAX_FUSED_SIZE if p <= 256 else 128))
    width = -(-p // panel_count)
    padded, threshold = (jnp.pad(a, (0, panel_count * width - p)) for a in (gram, threshold))
    index = jnp.asarray(indices_like(threshold))

    def step(panel: Array, tableau: _Tableau) -> _Tableau:
        start = panel * width
        rows = lax.dynamic_slice_in_dim(tableau.matrix, start, width)
        thresholds = sum_small_array(jnp.where(tableau.eliminated, threshold, 0) * abs2(rows), 1)
        thresholds += lax.dynamic_slice_in_dim(threshold, start, width)
        panel_basis = _eliminate_panels(
            lax.dynamic_slice_in_dim(rows, start, width, 1), thresholds
        ).basis
        is_selected = lax.dynamic_update_slice_in_dim(index < 0, panel_basis.independent, start, 0)
        eliminated = tableau.eliminated | is_selected
        identity_rows = index == start + index[:width, None]
        rows = adjoint_matmul(panel_basis.whitener, jnp.where(is_selected, identity_rows, rows))
        matrix = jnp.where(is_selected, 0, tableau.matrix) - adjoint_matmul(
            jnp.where(eliminated, 0, rows), rows
        )
        others = lax.dynamic_slice_in_dim(matrix, start, width)
        rows = select(panel_basis.independent[:, None], jnp.where(eliminated, rows, 0), others)
        return _Tableau(lax.dynamic_update_slice_in_dim(matrix, rows, start, 0), eliminated)

    result = control.fori_loop(
        jnp.int32(0), jnp.int32(panel_count), step, _Tableau.from_gram(padded)
    )
    return _Tableau(result.matrix[:p, :p], result.eliminated[:p])
