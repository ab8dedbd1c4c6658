"""The kernel of `solve_normal_equations`: from a Gram matrix to a solution and its norms.

It never pivots. It counts the dependent columns, and its solution holds only if there are none.
"""

from typing import NamedTuple

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from .elimination import (
    compute_offset,
    compute_pivot_floor,
    eliminate_column,
    get_tile_indices,
    launch_elimination,
    normalize_combination,
    select_column,
    select_row,
    store_basis_row,
    sum_columns,
)


class FactorSums(NamedTuple):
    """For each element. `W` is the inverse factor; `norm`, `spread` and `mean` are the columns'."""

    growth_squared: Array  # Of `abs(W).T @ norm`.
    coef_squares: Array  # The sum of `spread @ W**2`.
    intercept_squares: Array  # Of `mean @ W`.
    rank: Array
    dependent_count: Array
    norm_sum: Array
    ones_norm: Array


class TargetSums(NamedTuple):
    """For each element and target, with the solution `z`."""

    energy: Array  # `z @ G @ z`, for the penalised Gram matrix `G`.
    rss: Array
    terms: Array  # `norm @ abs(z)`
    size_squared: Array  # `spread @ z**2`
    intercept: Array
    squares: Array
    tss: Array


@triton.jit
def store_fields(
    Output: tl.tensor,
    fields: tl.tuple,
    record: tl.tensor,
    element: tl.tensor,
    batch_size: tl.tensor,
    RECORDS: tl.constexpr,
    BATCH_LAST: tl.constexpr,
) -> None:
    """Write one `record` of `Output`, which is (RECORDS, len(fields)) for each element."""
    for i in tl.static_range(len(fields)):
        index = tl.zeros((1, 1, 1), tl.int32) + record * len(fields) + i
        offset = compute_offset(element, batch_size, index, RECORDS * len(fields), BATCH_LAST)
        tl.store(Output + offset, fields[i], element < batch_size)


@triton.jit
def solve_kernel(
    Gram: tl.tensor,  # (M, M): the upper triangle, for the columns [1 X y].
    Shifts: tl.tensor,  # (P + K,)
    Ridge: tl.tensor,  # (P,)
    batch_size: tl.tensor,
    spread_noise: tl.tensor,
    offset_noise: tl.tensor,
    rounding: tl.tensor,
    Z: tl.tensor,  # (K, 1 + P)
    FactorOutput: tl.tensor,  # `FactorSums`
    TargetOutput: tl.tensor,  # `TargetSums`, for each of the K targets.
    Basis: tl.tensor,
    P: tl.constexpr,
    K: tl.constexpr,
    INTERCEPT: tl.constexpr,
    HAS_RIDGE: tl.constexpr,
    INVERT: tl.constexpr,
    BATCH_LAST: tl.constexpr,
    ELEMENTS: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Eliminates the first `1 + P` columns, which leaves `-z` in the row of each target."""
    M: tl.constexpr = 1 + P + K
    indices = get_tile_indices(ELEMENTS, TILE)
    element, row, column = indices
    in_batch, is_unknown = element < batch_size, column <= P
    is_feature = is_unknown & (column > 0)
    offset = compute_offset(element, batch_size, row * M + column, M * M, BATCH_LAST)
    is_stored = in_batch & (row <= column) & (column < M) & (row >= (0 if INTERCEPT else 1))
    matrix = tl.load(Gram + offset, is_stored, 0)
    offset = compute_offset(element, batch_size, column - 1, P + K, BATCH_LAST)
    shift = tl.load(Shifts + offset, in_batch & (column > 0) & (column < M), 0)

    squares, totals = select_row(matrix, row == column), select_row(matrix, row == 0)
    weight = select_column(totals, column == 0)
    mean_offset = totals * tl.where(weight != 0, 1 / weight, 0)
    centred_squares = squares - totals * mean_offset
    mean = tl.where(is_feature, shift + mean_offset, 0)
    spread = tl.where(is_feature, tl.abs(centred_squares), 0)
    noise = tl.where(is_feature, spread_noise * squares + offset_noise * weight * mean * mean, 0)
    diagonal = tl.where(is_unknown, squares, 0)
    if HAS_RIDGE:
        offset = compute_offset(element, batch_size, column - 1, P, BATCH_LAST)
        ridge = tl.load(Ridge + offset, in_batch & is_feature, 0)
        diagonal += ridge
        matrix = tl.where((row == column) & is_feature, diagonal, matrix)
    norm = tl.sqrt(diagonal)
    pivot_floor = compute_pivot_floor(noise + rounding * diagonal, norm)

    # `energies` ends as the diagonal of the inverse, followed by each target's explained squares.
    energies, independent = tl.zeros_like(norm), tl.zeros_like(norm)
    growth_squared, intercept_squares = tl.zeros_like(weight), tl.zeros_like(weight)
    for k in tl.range(0, 1 + P, loop_unroll_factor=UNROLL):
        matrix, pivot_row, reciprocal = eliminate_column(matrix, pivot_floor, k, row, column)
        combination = tl.where(column <= k, pivot_row, 0)
        amplified = sum_columns(norm * tl.abs(combination))
        at_mean = sum_columns(mean * combination)
        growth_squared += amplified * amplified * reciprocal
        intercept_squares += at_mean * at_mean * reciprocal
        entries = tl.where(is_unknown, combination, pivot_row)
        energies += entries * entries * reciprocal
        independent = tl.where((column == k) & (reciprocal > 0), 1, independent)
        if INVERT:
            normalized = normalize_combination(combination, reciprocal)
            store_basis_row(Basis, normalized, k, indices, batch_size, 1 + P, BATCH_LAST)
    if INVERT:
        store_basis_row(Basis, independent, 1 + P, indices, batch_size, 1 + P, BATCH_LAST)

    factor_sums = (
        growth_squared,
        sum_columns(tl.where(is_feature, spread * energies, 0)),
        intercept_squares,
        sum_columns(tl.where(is_feature, independent, 0)),
        sum_columns(tl.where(norm > 0, 1 - independent, 0)),
        sum_columns(norm),
        select_column(norm, column == 0),
    )
    store_fields(FactorOutput, factor_sums, 0, element, batch_size, 1, BATCH_LAST)

    for target in tl.range(0, K):
        is_target = column == 1 + P + target
        z = tl.where(is_unknown, -select_row(matrix, row == 1 + P + target), 0)
        index = target * (1 + P) + column
        offset = compute_offset(element, batch_size, index, K * (1 + P), BATCH_LAST)
        tl.store(Z + offset, z, in_batch & is_unknown)
        rss = select_column(squares - energies, is_target)
        if HAS_RIDGE:
            rss -= sum_columns(ridge * z * z)
        intercept_terms = tl.where(is_target, shift, tl.where(is_feature, -shift * z, z))
        target_sums = (
            select_column(energies, is_target),
            rss,
            sum_columns(norm * tl.abs(z)),
            sum_columns(spread * z * z),
            sum_columns(intercept_terms),
            select_column(squares, is_target),
            select_column(centred_squares, is_target),
        )
        store_fields(TargetOutput, target_sums, target, element, batch_size, K, BATCH_LAST)


class GramSolution(NamedTuple):
    """Each array has a leading batch axis."""

    z: Array  # (m, k)
    factor: FactorSums
    targets: TargetSums
    basis: Array | None  # (m + 1, m), as in `store_basis_row`.


def solve_gram(
    gram: Array,
    shifts: Array,
    ridge: Array | None,
    tolerances: tuple[float, float, float],
    *,
    target_count: int,
    intercept: bool,
    invert: bool,
) -> GramSolution:
    """`tolerances` are the kernel's `spread_noise`, `offset_noise` and `rounding`."""
    m = gram.shape[1] - target_count
    z, factor_sums, target_sums, basis = launch_elimination(
        solve_kernel,
        (gram, shifts, shifts if ridge is None else ridge),
        *tolerances,
        step_count=m,
        output_shapes=[
            (target_count, m),
            (len(FactorSums._fields),),
            (target_count, len(TargetSums._fields)),
            (m + 1, m) if invert else (1,),
        ],
        P=m - 1,
        K=target_count,
        INTERCEPT=intercept,
        HAS_RIDGE=ridge is not None,
        INVERT=invert,
    )
    return GramSolution(
        z.mT,
        FactorSums(*jnp.unstack(factor_sums, axis=-1)),
        TargetSums(*jnp.unstack(target_sums, axis=-1)),
        basis if invert else None,
    )
