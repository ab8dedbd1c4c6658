"""The closed-form fit of a problem with more unknowns than rows, through its n by n dual.

`A` is the centred, weighted rows. `DualPenalty` gives the equations for `u` and `r`.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._arrays import (
    UNIT_ROUNDOFF,
    abs2,
    adjoint_matmul,
    compute_unit_scale,
    divide,
    is_double,
    matmul,
    norm,
)
from ..._execution import control
from ..._execution.batches import any_in_batch, while_any
from ..._execution.fallbacks import fall_back_if_any, skips_fallbacks
from ..._linalg.elimination import Basis
from ..._linalg.extended import SlicedMatrix, round_to_float64, scale_exactly, to_twice_precision
from ..._linalg.orthogonal import (
    GramFunction,
    compute_amplification,
    make_gram_function,
    project_off_null,
    reveal_column_rank,
    reveal_rank,
    truncate_singular_values,
)
from ..._linalg.small import get_diagonal
from ..._model import penalty
from ..._model.dual import DualPenalty, DualSpace
from ..._model.problem import Problem
from ..._model.solution import Estimates, Solution, SolveOptions, to_status
from ..._model.summary import compute_column_noise
from ..._model.wide_design import WideDesign, WideTargets
from ..._ops.factor import factor_gram
from .factor import FactorMethod, get_contraction_limit
from .refinement import MAX_STEP_RATIO, MAX_STEPS
from .result import FactoredInverse, round_result

_MAX_STALLED_ERROR = 1e-8  # Relative. Reached at a condition number where QR keeps five digits.


class _DualFactor(NamedTuple):
    whitener: Array  # Of `G`, within the span of the rows.
    null: Array  # The complement of the range of the unpenalised columns, orthonormal under `H`.
    rank: Array


class _DualState(NamedTuple):
    """The state of `_refine_dual`. `coef` and `residual` have twice the digits of the data."""

    coef: Any  # (p, k)
    residual: Any  # (n, k)
    error: Array  # (k,): the last change in the scaled coefficients.
    unfinished: Array  # (k,)
    steps: Array  # (k,)


def solve_wide_problem(
    problem: Problem, options: SolveOptions, method: FactorMethod = FactorMethod.GRAM
) -> tuple[Solution, Any]:
    """Factor the (n, n) dual of `problem` by `method`, solve it, and refine to `options.rtol`."""
    shift_x, shift_y = problem.select_shifts(jnp.float64)
    A = WideDesign.from_problem(problem, shift_x)
    targets = WideTargets.from_problem(problem, shift_y)
    unit, y = A.unit * A.weight_unit, targets.y
    ridge = DualPenalty.from_ridge(penalty.scale_ridge(problem.ridge, unit), float)
    if method is FactorMethod.GRAM:
        direct_factor, is_regular = _factor_by_elimination(A, ridge, options)
        factor = fall_back_if_any(
            ~is_regular, lambda: _factor_by_whitening(A, ridge, method), direct_factor
        )
    else:
        factor, is_regular = _factor_by_whitening(A, ridge, method), jnp.array(True)
    state = _refine_dual(A, ridge, factor, options, y)

    tss = A.sum_squares(y)
    # Corrections stall at the condition number times the rounding of their extended residuals.
    condition = norm(factor.whitener, None) * norm(A.norms * jnp.sqrt(ridge.g))
    attainable_error = jnp.minimum(condition * UNIT_ROUNDOFF / 1024, _MAX_STALLED_ERROR)
    error = state.error - attainable_error * norm(A.norms[:, None] * round_to_float64(state.coef))
    is_ok = is_wide_fit_accurate(A, options, state.coef, error, tss).all()
    is_ok &= is_regular | (not skips_fallbacks())
    rss = abs2(round_to_float64(state.residual)).sum(0)
    rank = count_rank(problem, factor.rank)
    # The first step solves, and the second checks.
    steps = jnp.maximum(state.steps.max() - 2, 0)
    solution = build_solution(A, targets, state.coef, rss, rank, to_status(is_ok), steps)
    is_valid = jnp.isfinite(A.norms.sum() + tss.sum()) & problem.ridge_is_valid

    def build_inverse() -> FactoredInverse:
        # With a penalty, `G` is regular. Derivatives need its inverse outside the row span too.
        whitener = factor.whitener + divide(factor.null, jnp.sqrt(ridge.rho))
        null = (ridge.rho == 0) * factor.null
        return FactoredInverse(A.shift, A.mean_offset, unit, 0 * unit, whitener, null, dual=True)

    inverse = build_inverse() if options.invert else None
    return round_result(solution.invalidate_where(~is_valid), inverse, options)


def count_rank(problem: Problem, row_rank: Array) -> Array:
    """Return the rank: `row_rank` of the centred rows plus one per penalised column, at most p."""
    penalised_count = (problem.penalty > 0).sum(dtype=jnp.int32)
    return jnp.minimum(jnp.maximum(row_rank, 0) + penalised_count, problem.column_count)


def is_wide_fit_accurate(
    A: WideDesign, options: SolveOptions, coef: Any, error: Array, tss: Array
) -> Array:
    """Return whether the scaled coefficients' `error` (k,) is within `rtol` plus `y`'s rounding."""
    size = norm(A.norms[:, None] * round_to_float64(coef))
    return error <= options.compute_tolerance(size, jnp.sqrt(tss))


def build_solution(
    A: WideDesign,
    targets: WideTargets,
    coef: Any,
    rss: Array,
    rank: Array,
    status: Array,
    steps: Array,
) -> Solution:
    """Convert `coef` (p, k) and `rss` (k,) from the units of `A` and `targets` to the user's."""
    mean_scale = compute_unit_scale(jnp.abs(round_to_float64(A.mean)).max())
    offsets = scale_exactly(
        SlicedMatrix(scale_exactly(A.mean[None], mean_scale)).apply(matmul, coef)[0], 1 / mean_scale
    )
    coef_and_intercept = (
        round_to_float64(coef) * (A.unit * A.weight_unit),
        round_to_float64(targets.mean - offsets) * A.weight_unit,
    )
    tss, effects = A.sum_squares(targets.y), A.norms[:, None] * jnp.abs(round_to_float64(coef))
    estimates = Estimates.from_scaled(*coef_and_intercept, rss, tss, targets.unit * A.weight_unit)
    return Solution(estimates, rank, status, steps).flag_underflow(effects, tss, A.problem.dtype)


def find_independent_rows(problem: Problem) -> Basis:
    """Return orthonormal combinations of the centred rows. Null ones are not `independent`."""
    basis = _compute_row_basis(
        WideDesign.from_problem(problem, problem.select_shifts(jnp.float64)[0]), FactorMethod.GRAM
    )
    span = reveal_column_rank(
        jnp.eye(problem.row_count, dtype=basis.columns.dtype), start=basis.whitener
    )
    return basis._replace(columns=span.whitener + basis.null)


def _compute_row_noise(A: WideDesign, gram: Array, scale: Array) -> Array:
    """Return `compute_column_noise` (n,) for the rows of `A * scale`, with Gram matrix `gram`."""
    spread, weights = get_diagonal(gram), A.sqrt_weights[:, 0] ** 2
    # Centring mixes the rows, so each has a fraction of the other rows' rounding error.
    spread += divide(spread.sum(), weights.sum()) * weights * A.problem.intercept
    return compute_column_noise(
        A.problem.dtype, spread, weights * abs2(round_to_float64(A.mean) * scale).sum()
    )


def eliminate_dual(A: WideDesign, ridge: DualPenalty) -> tuple[Basis, Array, Array]:
    """Factor `G` in one pass. Return `(basis, centred whitener, diagonal of G)`."""
    space, scale = DualSpace.from_problem(A.problem, A.sqrt_weights[:, 0]), jnp.sqrt(ridge.g)
    gram = A.compute_gram(scale)
    noise, system = _compute_row_noise(A, gram, scale), space.build_system(gram, ridge.rho)
    basis = factor_gram(system, noise + A.rounding * get_diagonal(system))
    return basis, space.project(basis.whitener), get_diagonal(system)


def _factor_by_elimination(
    A: WideDesign, ridge: DualPenalty, options: SolveOptions
) -> tuple[_DualFactor, Array]:
    """Factor `G` directly. Also return whether that shows `G` is regular on the centred rows."""
    basis, whitener, squares = eliminate_dual(A, ridge)
    is_regular = (basis.independent == A.problem.row_mask).all()
    is_regular &= ridge.h is None or ~ridge.h.any()
    if is_double(options.dtype):
        contraction = compute_amplification(basis.whitener, jnp.sqrt(A.rounding * squares)) ** 2
        is_regular &= contraction < get_contraction_limit(options, A.rounding)
    rank = jnp.maximum(basis.rank - A.problem.intercept, 0)
    return _DualFactor(whitener, 0 * whitener, rank), is_regular


def _compute_row_basis(A: WideDesign, method: FactorMethod, column_mask: Any = True) -> Basis:
    """Return a basis of the rows within `column_mask`. Columns are scaled to remove their units."""
    sizes = jnp.maximum(divide(A.norms, norm(A.sqrt_weights)), jnp.abs(round_to_float64(A.mean)))
    scale = compute_unit_scale(sizes) * (A.norms > 0) * column_mask
    compute_gram: GramFunction
    if method is FactorMethod.GRAM:
        compute_gram, first_gram = functools.partial(A.compute_gram, scale), A.compute_gram(scale)
        noise = _compute_row_noise(A, first_gram, scale)
    else:
        r_factor = A.compute_r_factor(scale)
        noise = _compute_row_noise(A, adjoint_matmul(r_factor, r_factor), scale)
        r_factor = (
            truncate_singular_values(r_factor, noise) if method is FactorMethod.SVD else r_factor
        )
        compute_gram, first_gram = make_gram_function(r_factor), adjoint_matmul(r_factor, r_factor)
    start = jnp.eye(len(first_gram), dtype=first_gram.dtype)
    basis = reveal_rank(compute_gram, noise, A.rounding, start, first=first_gram).basis
    return project_off_null(basis, ~basis.independent & A.problem.row_mask)


def _factor_by_whitening(A: WideDesign, ridge: DualPenalty, method: FactorMethod) -> _DualFactor:
    (g, h, rho), basis = ridge, _compute_row_basis(A, method, ridge.g > 0)

    def whiten_columns(start: Array, weights: Array, shift: Array | float) -> Array:
        def compute_gram(columns: Array) -> Array:
            return A.compute_gram(jnp.sqrt(weights), columns) + shift * adjoint_matmul(
                columns, columns
            )

        return reveal_rank(compute_gram, jnp.zeros(len(start)), A.rounding, start).basis.whitener

    null = basis.null if h is None else whiten_columns(basis.null, h, 1.0)
    return _DualFactor(whiten_columns(basis.whitener, g, rho), null, basis.rank)


def _refine_dual(
    A: WideDesign, ridge: DualPenalty, factor: _DualFactor, options: SolveOptions, y: Any
) -> _DualState:
    """Solve, and correct each target until a change is within the tolerance or stops shrinking."""
    (g, h, rho), column_norms = ridge, A.norms[:, None]
    mean_norms = (norm(A.sqrt_weights) * jnp.abs(round_to_float64(A.mean)))[:, None]

    def apply_inverse(columns: Array, v: Array) -> Array:
        return matmul(columns, adjoint_matmul(columns, v))

    def to_coef(column_weights: Array, v: Any) -> Array:
        return column_weights[..., None] * A.multiply_adjoint(v)

    def compute_fitted(coef: Array) -> Array:
        return A.multiply(coef) * A.sqrt_weights

    def project_onto_range(residual: Any, h: Array) -> Array:
        """Return `G^+ G residual`, which is ideally zero. The penalised columns amplify it."""
        squared_condition = abs2(factor.whitener).sum() * (g * A.norms**2).sum()
        contracts = h.any() & (squared_condition * UNIT_ROUNDOFF < 1 / 16)
        return jnp.where(
            contracts, apply_inverse(factor.whitener, compute_fitted(to_coef(g, residual))), 0
        )

    def take_step(state: _DualState) -> _DualState:
        unweighted_residual = control.cond(
            any_in_batch(state.steps.any()), lambda: y - A.multiply(state.coef), lambda: y
        )
        defect = round_to_float64(unweighted_residual * A.sqrt_weights - state.residual)
        r = apply_inverse(factor.null, defect)
        change: Array | int = 0
        if h is not None:
            r = -project_onto_range(state.residual, h)
            r += apply_inverse(factor.null, defect - r - compute_fitted(to_coef(h, r)))
            change = to_coef(h, r)
            defect -= compute_fitted(change)
        u = apply_inverse(factor.whitener, defect - r)
        change += to_coef(g, u)
        coef, error = state.coef + change, norm(column_norms * change)
        exceeds_tolerance = error + (mean_norms * jnp.abs(change)).sum(0) > options.rtol * norm(
            column_norms * round_to_float64(coef)
        )
        # The second step may only undo the error of the first, and be as large.
        is_shrinking = (state.steps < 2) | (error < MAX_STEP_RATIO * state.error)
        unfinished = state.unfinished & exceeds_tolerance & is_shrinking & (state.steps < MAX_STEPS)
        steps = state.steps + state.unfinished
        return _DualState(coef, state.residual + (r + rho * u), error, unfinished, steps)

    zero_residual, k = jnp.zeros_like(round_to_float64(y)), round_to_float64(y).shape[1]
    zeros = to_twice_precision(
        (jnp.zeros((len(column_norms), k), zero_residual.dtype), zero_residual), options.dtype
    )
    initial_state = _DualState(
        zeros[0], zeros[1], jnp.zeros(k), jnp.ones(k, bool), jnp.zeros(k, jnp.int32)
    )
    return while_any(lambda state: state.unfinished, take_step, initial_state)
