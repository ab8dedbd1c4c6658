"""A problem's `Spectrum`, with the exact leave-one-out error of every penalty."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays import (
    abs2,
    adjoint_matmul,
    divide,
    double_precision,
    get_epsilon,
    matmul,
    to_float64,
    to_precision,
)
from ..._autodiff import attach_tangents, define_derivative
from ..._execution.batches import compute_if_any, map_in_batches, while_any
from ..._execution.fallbacks import skips_fallbacks
from ..._linalg.whiten import compute_whitener
from ..._model.design import Design
from ..._model.problem import Problem
from ..._ops.blocks import Block
from . import decompose
from .decompose import Decomposition, RidgeRange
from .spectrum import Spectrum, invert_if_nonzero
from .tangents import differentiate_directions, extract_tangent

# Zeroing preserves the relative accuracy of a tiny gap, so it is skipped only if that reduces the
# error by this factor.
_MIN_ERROR_REDUCTION = 16


class Analysis(NamedTuple):
    spectrum: Spectrum
    rss: Array  # Without a penalty.
    errors: Array | None  # (penalties, k): the weighted sum of squared leave-one-out errors.
    valid: Array
    accurate: Array


def map_over_grid(
    error: Callable[[Any, Any], Array], penalties: Any, targets: Any, rows: int
) -> Array:
    """Evaluate `error(penalty, target)` for all pairs, in tiles. Each pair needs `rows` floats."""
    k = len(targets[0])

    def evaluate_target(target: Any) -> Array:
        return map_in_batches(lambda penalty: error(penalty, target), penalties, rows * k)

    return map_in_batches(evaluate_target, targets, rows).T


class UnpenalisedBlock(NamedTuple):
    """The residuals and leverages of the unpenalised fit, for a block of n weighted rows."""

    scaled: Array  # (n, r): `U / values`.
    residuals: Array  # (n, k)
    gap: Array  # (n,): `1 - leverage`.
    saturated: Array  # (n,): whether `gap` and `residuals` are zero up to rounding error.
    sensitivity: Array  # (r,), from the `Decomposition`.


def _compute_held_out(
    spectrum: Spectrum,
    ridges: Array,
    block: UnpenalisedBlock,
    influence: Array,
    reduce: Callable[[Array], Array],
    differentiable: bool = False,
) -> Array:
    """Return `reduce(residual / (1 - leverage))`, with penalties and targets as the last axes.

    A ridge adds `ridge * scaled @ coordinates` to the residual and `ridge * influence` to the gap.
    In a saturated row both are otherwise zero, so `ridge` cancels, even if it is zero. The
    unpenalised residual of such a row still has derivatives, included if `differentiable`.
    """
    ridge_column = ridges[:, None]
    ridge_cancels = block.saturated & ~_should_skip_zeroing(
        spectrum, ridge_column, block.sensitivity
    )
    inverse_gap = divide(
        1, jnp.where(ridge_cancels, influence, block.gap + ridge_column * influence)
    )
    residual_factor = (
        jnp.where(ridge_cancels, invert_if_nonzero(ridge_column) if differentiable else 0, 1)
        * inverse_gap
    )
    shrinkage_factor = jnp.where(ridge_cancels, 1, ridge_column) * inverse_gap

    def compute_error(penalty: tuple, target: tuple) -> Array:
        (ridge, residual_factor, shrinkage_factor), (residual, effects) = penalty, target
        shrinkage = matmul(spectrum.compute_coordinates(ridge, effects)[None], block.scaled.T)[0]
        return reduce(residual_factor * residual + shrinkage_factor * shrinkage)

    penalties = ridges, residual_factor, shrinkage_factor
    return map_over_grid(
        compute_error, penalties, (block.residuals.T, spectrum.effects.T), len(block.gap)
    )


def _should_skip_zeroing(s: Spectrum, ridge_column: Array, sensitivity: Array) -> Array:
    """Return whether to keep a saturated row's computed gap and residual, as shape (L, 1).

    Both contain the rounding error of `U`, which a penalty cancels in each direction that it
    shrinks. Keeping them incurs the error of the fitted fraction, and zeroing them the remainder's.
    """
    fitted_fraction = 1 / (1 + s.compute_relative_ridge(lax.stop_gradient(ridge_column)))
    error_if_kept, error_if_zeroed = (
        matmul(fraction, sensitivity[:, None])
        for fraction in (fitted_fraction, 1 - fitted_fraction)
    )
    return error_if_zeroed > _MIN_ERROR_REDUCTION * (error_if_kept + len(sensitivity))


def _sum_squares(residuals: Array) -> Array:
    return abs2(residuals).sum(0)


def _compute_influence(s: Spectrum, ridges: Array, block: UnpenalisedBlock) -> Array:
    """Return the decrease in each row's leverage per unit of each ridge, (L, n)."""
    return matmul(
        invert_if_nonzero(s.within_rank + s.compute_relative_ridge(ridges[:, None])),
        abs2(block.scaled).T,
    )


def compute_held_out_residuals(s: Spectrum, ridges: Array, block: UnpenalisedBlock) -> Array:
    """Return each weighted row's residual from the fit to the other rows, (n, L, k)."""
    return _compute_held_out(
        s, ridges, block, _compute_influence(s, ridges, block), lambda residuals: residuals
    )


def _compute_leverage_gap(
    problem: Problem, rank: Array, weight: Array, left: Array, sqrt_weights: Array, rounding: Any
) -> tuple[Array, Array]:
    """Return `1 - leverage` of each row without a penalty, and whether it counts as zero."""
    gap = 1 - abs2(left).sum(1) - sqrt_weights * sqrt_weights * divide(problem.intercept, weight)
    interpolates = problem.row_mask.sum(dtype=jnp.int32) <= rank + problem.intercept
    return gap, (sqrt_weights != 0) & (interpolates | (gap <= rounding))


def compute_unpenalised_block(
    problem: Problem, decomposition: Decomposition, x: Array, y: Array, sqrt_weights: Array
) -> UnpenalisedBlock:
    """Compute residuals and gaps from the arrays of a `Block`. A wide problem is one block."""
    s = decomposition.spectrum
    rounding = decomposition.rounding + 32 * get_epsilon(problem.dtype) ** 2
    x, y = x - sqrt_weights[:, None] * s.mean, y - sqrt_weights[:, None] * s.mean_y
    left = decomposition.left * s.within_rank if problem.is_wide else matmul(x, decomposition.left)
    gap, saturated = _compute_leverage_gap(
        problem, s.rank, decomposition.weight, left, sqrt_weights, rounding
    )
    residuals = y - matmul(left, s.effects * s.within_rank[:, None])
    return UnpenalisedBlock(left / s.values, residuals, gap, saturated, decomposition.sensitivity)


def _evaluate_decomposition(
    problem: Problem, ridges: Array | None, min_ridge: Array, decomposition: Decomposition
) -> tuple[Analysis, Array]:
    """Return the `Analysis`, and whether a residual or gap is too small for eigenvectors' error.

    `rss` is measured at the ridge `min_ridge`, where the decomposition is known to be accurate.
    """
    s = decomposition.spectrum
    design, effects = Design(problem, s.shift, s.shift_y), s.effects * s.within_rank[:, None]
    margin = decomposition.rounding / decompose.get_leverage_tolerance(problem.dtype)
    fitted = effects / (1 + s.compute_relative_ridge(min_ridge))[:, None]

    def summarise_block(rows: Block) -> tuple:
        if ridges is None and not problem.is_wide:
            x = rows.x - rows.sqrt_weights[:, None] * s.mean
            y = rows.y - rows.sqrt_weights[:, None] * s.mean_y
            return (
                abs2(y - matmul(x, matmul(decomposition.left, fitted))).sum(0),
                None,
                jnp.int32(0),
            )
        block, errors = compute_unpenalised_block(problem, decomposition, *rows), None
        if ridges is not None:
            errors = _compute_held_out(
                s, ridges, block, _compute_influence(s, ridges, block), _sum_squares
            )
        shrinkage = matmul(block.scaled, fitted * (min_ridge / s.values)[:, None])
        rss = _sum_squares(jnp.where(block.saturated[:, None], 0, block.residuals) + shrinkage)
        return rss, errors, ((block.gap < margin) | block.saturated).sum(dtype=jnp.int32)

    rss, errors, high_leverage_count = (
        summarise_block(design.build_full_block())
        if problem.is_wide
        else design.reduce(summarise_block)
    )
    needs_qr = (high_leverage_count > 0) | jnp.any(rss < margin**2 * abs2(effects).sum(0))
    rss -= s.compute_rss_increase(jnp.full(len(rss), min_ridge))
    return Analysis(s, rss, errors, decomposition.valid, decomposition.accurate), needs_qr & (
        not problem.is_wide
    )


@double_precision()
def analyse_in_float64(
    problem: Problem, ridges: Array | None, scope: RidgeRange
) -> tuple[Analysis, Array]:
    """Return the float64 `Analysis` and `Decomposition.left`, trying eigenvectors before QR.

    Eigenvectors are faster. `ridges` is (L,), or `None` to skip the leave-one-out errors.
    """

    def analyse_batch_element(
        args: tuple[Problem, Array | None, RidgeRange],
    ) -> tuple[Analysis, Array]:
        problem, ridges, scope = args
        eigen_result = decompose.decompose_by_eigenvectors(problem, scope)
        if skips_fallbacks():
            analysis, needs_qr = _evaluate_decomposition(
                problem, ridges, scope.min_ridge, eigen_result
            )
            return analysis._replace(accurate=analysis.accurate & ~needs_qr), eigen_result.left

        def run_attempt(state: tuple) -> tuple:
            attempt_count = state[1]
            decomposition = compute_if_any(
                (attempt_count > 0) | ~eigen_result.accurate,
                lambda: decompose.decompose_by_factor(problem, scope),
                eigen_result,
            )
            analysis, needs_qr = _evaluate_decomposition(
                problem, ridges, scope.min_ridge, decomposition
            )
            return (
                (analysis, decomposition.left),
                attempt_count + 1,
                needs_qr & eigen_result.accurate & (attempt_count == 0),
            )

        errors = None if ridges is None else jnp.zeros((len(ridges), problem.target_count))
        placeholder = Analysis(
            eigen_result.spectrum,
            jnp.zeros(problem.target_count),
            errors,
            eigen_result.valid,
            eigen_result.accurate,
        )
        initial_state = (placeholder, eigen_result.left), jnp.int32(0), jnp.array(True)
        return while_any(lambda state: state[2], run_attempt, initial_state)[0]

    return problem.tile_batches(analyse_batch_element)((problem, *to_float64((ridges, scope))))


def _analyse_and_round(
    problem: Problem, ridges: Array | None, scope: RidgeRange
) -> tuple[Analysis, Array]:
    with double_precision():
        return to_precision(analyse_in_float64(problem, ridges, scope), problem.dtype)


def _differentiate_analysis(problem: Problem, ridges: Array | None, scope: RidgeRange) -> Analysis:
    """Return a differentiable `Analysis`. Tracking the row space needs every direction resolved."""
    scope = scope._replace(min_ridge=jnp.zeros_like(scope.min_ridge))
    primal, primal_left = _analyse_and_round(*lax.stop_gradient((problem, ridges, scope)))
    s = decompose.expand_directions(primal.spectrum).scale_by(lax.stop_gradient(scope.deviations))
    within_rank, values = s.within_rank, s.values
    (x, y, sqrt_weights), mean, mean_y = Design(problem, s.shift, s.shift_y).centre_rows()
    x = scope.scale_columns(x)
    vectors = s.directions.mT.conj() * within_rank
    left = matmul(x, vectors / values)
    gram = adjoint_matmul(left, left)
    correction = compute_whitener(gram, within_rank)
    left = matmul(left, correction)
    effects = adjoint_matmul(left, y)
    rounding = 32 * get_epsilon(x.dtype) * len(values) ** 0.5
    gap, saturated = _compute_leverage_gap(
        problem, s.rank, (sqrt_weights * sqrt_weights).sum(), left, sqrt_weights, rounding
    )
    residuals = jnp.where(saturated[:, None], 0, y - matmul(left, effects))

    # A perturbation that raises the rank lets a penalised fit explain part of the residual.
    normal_tangent = adjoint_matmul(extract_tangent(x), lax.stop_gradient(residuals))
    if problem.is_wide:
        left_over_values = left / values + primal_left * ~within_rank
    else:
        left_over_values = left / values
        effects += matmul(s.directions * ~within_rank[:, None], normal_tangent)
    s = differentiate_directions(
        s, gram, correction, adjoint_matmul(extract_tangent(x), left_over_values)
    )._replace(
        effects=attach_tangents(s.effects, effects),
        mean=attach_tangents(s.mean, mean),
        mean_y=attach_tangents(s.mean_y, mean_y),
    )
    s = s.scale_by(scope.factors)
    rss = attach_tangents(primal.rss, abs2(residuals).sum(0))
    if ridges is None:
        return Analysis(s, rss, None, primal.valid, primal.accurate)

    scaled = left / values
    # A saturated row's residual is zero, but has a derivative as the column space rotates towards
    # the other rows' residuals.
    constant = sqrt_weights[:, None] * divide(
        problem.intercept, (sqrt_weights * sqrt_weights).sum()
    )
    intercept_tangent = constant * adjoint_matmul(
        extract_tangent(sqrt_weights)[:, None], lax.stop_gradient(residuals)
    )
    residuals -= saturated[:, None] * (
        intercept_tangent + matmul(scaled, adjoint_matmul(vectors, normal_tangent))
    )

    def compute_ridge_influence(ridge: Array) -> Array:
        return (scaled * s.solve(ridge, scaled.conj())).real.sum(1)

    influence = map_in_batches(compute_ridge_influence, ridges, scaled.size)
    block = UnpenalisedBlock(scaled, residuals, gap, saturated, jnp.zeros_like(values))
    errors = _compute_held_out(s, ridges, block, influence, _sum_squares, differentiable=True)
    return Analysis(s, rss, attach_tangents(primal.errors, errors), primal.valid, primal.accurate)


analyse_problem: Callable[[Problem, Array | None, RidgeRange], Analysis] = define_derivative(
    lambda *args: _analyse_and_round(*args)[0], _differentiate_analysis
)
