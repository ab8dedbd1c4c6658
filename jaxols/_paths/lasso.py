"""Warm-started lasso fits for many penalties, and their cross-validation."""

import dataclasses
import numbers
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._arrays import (
    adjoint_matmul,
    divide,
    get_epsilon,
    mask_rows,
    matmul,
    standard_promotion,
    to_float64,
)
from .._autodiff import attach_tangents, compute_deviations, define_derivative
from .._execution.batches import map_in_batches, run_in_float64
from .._execution.fallbacks import defer_fallbacks
from .._execution.jit_cache import cached_jit
from .._execution.sharding import run_on_mesh
from .._linalg.skinny import multiply_adjoint_skinny
from .._model.alignment import ColumnNames, align_rows
from .._model.conversion import is_traced
from .._model.design import Design
from .._model.inputs import Data, check_data, check_flag, raise_for_invalid
from .._model.options import check_count
from .._model.penalty import Penalty, is_valid_penalty
from .._model.penalty_inputs import NO_PENALTY, Bounds, check_penalty
from .._model.problem import Problem, compute_weighted_mean, sum_weighted_squares
from .._model.result import Fit, report_status, to_fit
from .._model.solution import Solution
from .._model.status import Status
from .._ops.blocks import Block
from .._penalised import solve_standardised
from .._solvers import active_set
from .._solvers.spectral.spectrum import normalise_targets
from .folds import FoldBlocks, Folds, can_validate, raise_for_too_few_rows, sum_by_loop, sum_by_scan
from .lasso_result import LassoPath, TargetChoices, select_per_target
from .result import check_penalties, find_best_indices

# The smallest over the largest lasso of a generated grid, as in scikit-learn.
_MIN_LASSO_RATIO = 1e-3
# Fits that are only scored need five digits, which saves one pass over float64 data per lasso.
_FOLD_RTOL = 1e-5


class _GridResult(NamedTuple):
    solutions: Solution  # With a leading axis of lassos.
    errors: Any  # (L, k): on held-out rows, if there are folds.
    status: Array


def lasso_path(
    X: ArrayLike,
    y: ArrayLike,
    lassos: ArrayLike | int = 50,
    *,
    ridge: ArrayLike = NO_PENALTY,
    bounds: Bounds = None,
    folds: Any = None,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    standardize: bool = False,
) -> LassoPath:
    """Compute `fit(X, y, lasso=lasso)` for each of `lassos`, and with `folds` its held-out error.

    Works under `jit`, `vmap` and derivatives; there, bad input gives NaN and a status.

    Args:
        X: (n, p), or (n,) for one column. Real, of any shape and any rank.
        y: (n,), or (n, k) for k targets.
        lassos: (L,), in any order. Or a count of them, static under `jit`, spaced geometrically
            from the smallest that zeroes every coefficient down to a thousandth of that. With a
            count, `best(per_target=True)` chooses from such a grid for each target alone.
        ridge, bounds, intercept, weights, standardize: As for `fit`.
        folds: A fold count or (n,) labels, as for `ridge_path`. `None` skips cross-validation.

    Example:
        >>> import jaxols
        >>> path = jaxols.lasso_path([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], [20, 8, 0])
        >>> print(path.coef[:, 0])
        [0.  0.4 0.8]
    """
    X, y, weights, folds = align_rows(X=X, y=y, weights=weights, folds=folds)
    data, names, count = check_data(X, y, weights), ColumnNames.from_tables(X, y), None
    penalty = check_penalty(data, names, ridge, 1.0, bounds, standardize)
    if not penalty.is_nonsmooth:
        raise ValueError(
            f"A path needs columns and targets, but X has shape {data.X.shape} and y has shape "
            f"{data.y.shape}."
        )
    if isinstance(lassos, numbers.Integral):
        check_count("lassos", lassos)
        count = int(lassos)
    elif (
        is_traced(lassos)
        and not np.ndim(lassos)
        and jnp.issubdtype(jnp.result_type(lassos), jnp.integer)
    ):
        raise TypeError("lassos is a count, so under jit it must be a static argument.")
    else:
        data = data._replace(ridge=check_penalties("lassos", lassos))
    parsed_folds = None if folds is None else Folds.from_argument(folds, data.X.shape)
    path = _lasso_path(data, penalty, parsed_folds, count, check_flag("intercept", intercept))
    if not is_traced(path.status) and np.asarray(path.status):
        if path.status == Status.INVALID_INPUT.value:
            raise_for_invalid(data, ("X", "y", "weights", "lassos"))
            if parsed_folds is not None:
                raise_for_too_few_rows(data, parsed_folds)
        report_status(dataclasses.replace(path.fits[0], status=path.status), data, penalty=penalty)
    return names.attach_to(path)


@defer_fallbacks
@cached_jit(static_argnums=(3, 4))
@standard_promotion()
def _lasso_path(
    data: Data, penalty: Penalty, folds: Folds | None, count: int | None, intercept: bool
) -> LassoPath:
    def compute_path(devices: int, data: Data, penalty: Penalty, folds: Folds | None) -> LassoPath:
        problem = data._replace(ridge=None).to_problem(intercept, devices)
        penalty = penalty.cast(problem.dtype)
        lassos: Any = data.to_arrays()[3]
        scale_y = None if folds is None else normalise_targets(problem)[1]

        def solve_grid(penalty: Penalty) -> _GridResult:
            solutions, errors = _solve_lassos(problem, penalty, lassos), None
            status = solutions.status.max()
            if folds is not None and scale_y is not None:
                errors, failure_count = _compute_fold_errors(
                    problem, penalty, lassos, scale_y, folds
                )
                status = jnp.maximum(status, (failure_count > 0) * Status.NOT_CONVERGED.value)
            return _GridResult(solutions, errors, status)

        per_target_path, max_lassos = None, None
        if lassos is None:
            max_lassos = _compute_max_lasso(problem, penalty)
            lassos = max_lassos.max() * np.geomspace(
                1, _MIN_LASSO_RATIO, count or 1, dtype=max_lassos.dtype
            )
        if max_lassos is not None and folds is not None and len(max_lassos) > 1:
            # One grid does not suit targets of different scales, so each also gets a separate grid.
            ratios = divide(max_lassos, max_lassos.max())
            factors = jnp.stack([jnp.ones_like(ratios), ratios])[:, None]
            stacked_paths = lax.map(
                lambda a: solve_grid(dataclasses.replace(penalty, lasso=a)), factors
            )
            shared_path, per_target_path = (
                jax.tree.map(operator.itemgetter(i), stacked_paths) for i in (0, 1)
            )
        else:
            shared_path = solve_grid(penalty)
        status = jnp.maximum(shared_path.status, (per_target_path or shared_path).status)
        valid = is_valid_penalty(lassos) & (status != Status.INVALID_INPUT.value)
        valid &= folds is None or can_validate(problem, folds)
        status = jnp.where(valid, status, Status.INVALID_INPUT.value).astype(jnp.int32)

        def to_fits(solutions: Solution) -> Fit:
            def convert_solution(solution: Solution) -> Fit:
                return to_fit(
                    solution.invalidate_where(~valid).clear_r2_where(problem.is_empty), data
                )

            return jax.vmap(convert_solution)(solutions)

        cv_error, scores = None, shared_path.errors
        if shared_path.errors is not None and scale_y is not None:
            mean_errors = (
                divide(shared_path.errors, problem.weight.astype(scale_y.dtype)) / scale_y / scale_y
            )
            cv_error = data.select_targets(jnp.where(valid, mean_errors, jnp.nan))
            if per_target_path is not None:
                best = find_best_indices(per_target_path.errors, scale_y)[1:]
                fit = select_per_target(to_fits(per_target_path.solutions), best)
                scores = TargetChoices(shared_path.errors, lassos[best] * ratios, fit)
        return LassoPath(lassos, to_fits(shared_path.solutions), cv_error, status, scores, scale_y)

    return run_on_mesh(compute_path, data, penalty, folds)


def fit_lassos_for_scoring(data: Data, lassos: Any, bounds: Bounds, intercept: bool) -> Fit:
    """Return a batch of fits, one per lasso, for a caller that splits the folds itself."""
    fits = _fit_lassos_for_scoring(
        data._replace(ridge=lassos),
        check_penalty(data, ColumnNames(), lasso=1.0, bounds=bounds),
        intercept,
    )
    report_status(fits, data)
    return fits


@defer_fallbacks
@cached_jit(static_argnums=2)
@standard_promotion()
def _fit_lassos_for_scoring(data: Data, penalty: Penalty, intercept: bool) -> Fit:
    problem, lassos = data._replace(ridge=None).to_problem(intercept), data.ridge
    solutions = _solve_lassos(problem, penalty.cast(problem.dtype), lassos, _FOLD_RTOL)
    return jax.vmap(lambda solution: to_fit(solution, data))(solutions)


def _solve_lassos(
    problem: Problem, penalty: Penalty, lassos: Array, rtol: float | None = None
) -> Solution:
    """Solve from the largest lasso down. Results are stacked in the order of `lassos`."""
    order = jnp.argsort(-lax.stop_gradient(lassos))
    solutions = solve_standardised(
        lambda penalty: active_set.solve_active_set(problem, penalty, rtol, lassos[order]),
        problem,
        penalty,
    )
    return jax.tree.map(lambda a: a[jnp.argsort(order)], solutions)


def _compute_descent(problem: Problem, coef: Array, design: Design) -> Array:
    """Return `-gradient / 2` of the squared error at `coef` and its optimal intercept, (p, k)."""

    def compute_block_sums(block: Block) -> tuple[Array, Array]:
        x, y, sqrt_weights = block
        columns = jnp.concatenate([sqrt_weights[:, None], y - matmul(x, coef)], 1)
        return multiply_adjoint_skinny(x, columns), adjoint_matmul(sqrt_weights[:, None], columns)[
            0
        ]

    products, totals = design.reduce(compute_block_sums, copies=2, square=False)
    return products[:, 1:] - products[:, :1] * divide(problem.intercept * totals[1:], totals[0])


_compute_descent_in_float64 = run_in_float64(
    lambda problem, coef: _compute_descent(
        problem, to_float64(coef), Design.from_problem(problem)
    ).astype(coef.dtype)
)
_compute_descent_differentiably = define_derivative(
    _compute_descent_in_float64,
    lambda problem, coef: attach_tangents(
        _compute_descent_in_float64(*lax.stop_gradient((problem, coef))),
        _compute_descent(problem, coef, Design.from_problem_differentiably(problem)),
    ),
)


def _compute_max_lasso(problem: Problem, penalty: Penalty) -> Array:
    """Return the smallest lasso, (k,), that keeps each coefficient as near zero as bounds allow."""
    penalty = penalty.to_user_units(compute_deviations(problem)) if penalty.standardize else penalty
    ridge, lasso_weights, lower, upper = penalty.to_matrices()
    coef = jnp.broadcast_to(jnp.clip(0, lower, upper), (problem.column_count, problem.target_count))
    descent = _compute_descent_differentiably(problem, coef) - ridge * coef
    outward_descent = jnp.maximum(
        jnp.where((coef >= 0) & (coef < upper), descent, 0),
        jnp.where((coef <= 0) & (coef > lower), -descent, 0),
    )
    # Round up by more than the sums' error, so that no coefficient is left tiny but non-zero.
    return (
        2 * (outward_descent / lasso_weights).max(0) * (1 + max(4 * get_epsilon(coef.dtype), 1e-13))
    )


def _compute_fold_errors(
    problem: Problem, penalty: Penalty, lassos: Array, scale_y: Array, folds: Folds
) -> tuple[Array, Array]:
    """Return the held-out squared errors of `y * scale_y`, (L, k), and the failed fold count."""

    def sum_errors(
        sum_terms: Any,
        problem: Problem,
        penalty: Penalty,
        lassos: Array,
        scale_y: Array,
        folds: Folds,
    ) -> Any:
        fold_blocks, (shift_x, shift_y) = (
            FoldBlocks.from_folds(problem, folds),
            problem.select_shifts(),
        )
        x, y = problem.shift_columns(shift_x), mask_rows(problem.weights, problem.y - shift_y)

        def score_fold(fold: Array) -> tuple[Array, Array]:
            training = fold_blocks.exclude_fold(fold)
            held_out_weights = jnp.where(fold_blocks.codes == fold, fold_blocks.weights, 0)
            solutions = _solve_lassos(training, penalty, lassos, _FOLD_RTOL)

            # Recompute the intercept: the rounded one loses digits if the data has a large offset.
            def compute_error(coef: Array) -> Array:
                residuals = (y - matmul(x, coef)) * scale_y
                return sum_weighted_squares(
                    residuals
                    - compute_weighted_mean(training.weights, residuals) * training.intercept,
                    held_out_weights,
                )

            failed = (solutions.status != 0).any().astype(jnp.int32)
            return map_in_batches(compute_error, solutions.estimates.coef, y.size // 8 + 1), failed

        zero = jnp.zeros((len(lassos), len(scale_y)), scale_y.dtype), jnp.int32(0)
        return sum_terms(score_fold, fold_blocks.count, folds.limit, zero)

    return define_derivative(
        lambda *a: sum_errors(sum_by_loop, *a), lambda *a: sum_errors(sum_by_scan, *a)
    )(problem, penalty, lassos, scale_y, folds)
