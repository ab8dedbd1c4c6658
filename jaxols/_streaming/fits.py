"""Fits, ridge paths and held-out scores, computed from packed summaries.

Values use twice the precision of the data. Derivatives use the same summaries in the data's dtype.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays import argmax, divide, split_shift, to_float64, to_precision
from .._autodiff import attach_tangents, define_derivative
from .._execution.batches import map_in_batches, run_in_float64
from .._linalg.extended import round_to_float64
from .._model.penalty import Penalty, is_valid_penalty
from .._model.score import compute_r2
from .._model.solution import Solution, SolveOptions, get_default_rtol
from .._model.summary import CentredSummary, ColumnScales, compute_squared_errors, move_to_origin
from .._solvers import spectral
from .._solvers.direct import summaries
from .._solvers.spectral.decompose import RidgeRange
from .._solvers.spectral.leave_one_out import Analysis
from .._solvers.spectral.spectrum import Spectrum, combine_status, evaluate_spectrum
from .._solvers.spectral.summaries import (
    compute_path_errors,
    compute_unpenalised_rss,
    decompose_summary,
    differentiate_spectrum,
)
from . import packed
from .gradient import Solved, attach_summary_derivatives
from .packed import Packed


def solve_packed(summary: Packed, penalty: Penalty, intercept: bool) -> Solution:
    """Return the least-squares solution for `summary` and `penalty`, with derivatives."""
    p, k = map(len, summary.sizes)
    if spectral.prefers_decomposition(penalty, p):
        ridges = penalty.ridge[0]
        spectrum, rss, _, valid, accurate = analyse_packed(
            summary, None, ridges.min()[None], intercept, penalty.standardize
        )
        status = combine_status(
            valid & is_valid_penalty(ridges), accurate & jnp.isfinite(rss).all()
        )
        solution = evaluate_spectrum(ridges, spectrum, rss, summary.units.y, status)
        return solution.clear_r2_where(summary.words.weight[0] == 0)

    def solve_primal(invert: bool, *args: Any) -> Solved:
        return run_in_float64(partial(_solve_primal, intercept, invert))(*args)

    def solve_with_derivatives(summary: Packed, penalty: Penalty) -> Solution:
        primal, units = solve_primal(True, *lax.stop_gradient((summary, penalty))), summary.units
        return attach_summary_derivatives(
            primal, packed.unpack_differentiably(summary, units), penalty, units, intercept
        )

    fit = define_derivative(lambda *args: solve_primal(False, *args)[0], solve_with_derivatives)
    if penalty.is_nonsmooth or not penalty.has_ridge_per_target:
        return fit(summary, penalty)

    def solve_target(j: Array) -> Solution:
        target_penalty = Penalty(
            penalty.ridge[:, j], standardize=penalty.standardize
        ).squeeze_target_axis()
        return fit(packed.select_target(summary, j), target_penalty)

    return map_in_batches(solve_target, jnp.arange(k), p * p).concatenate_targets()


def _solve_primal(intercept: bool, invert: bool, summary: Packed, penalty: Penalty) -> Solved:
    options, units = SolveOptions.from_dtype(summary.dtype, invert=invert), summary.units
    s, error = packed.unpack_precisely(summary, units), packed.bound_packed_error(summary)
    solution, inverse = summaries.solve_summary(
        s, penalty, units, intercept, options, error, lambda _: packed.get_typical_squares(summary)
    )
    solution = solution.flag_inaccurate(packed.has_underflowed(summary))
    return solution.invalidate_where(~jnp.isfinite(packed.get_row_count(summary))), inverse


def analyse_packed(
    train: Packed, held_out: Packed | None, ridges: Array, intercept: bool, standardize: bool
) -> Analysis:
    """Decompose `train` and compute the error at each of `ridges` (L,), with `y` in `train.units`.

    The errors are measured on `held_out`, or by generalised cross-validation if it is `None`.
    """

    def analyse_primal(min_ridge: Array, *args: Any) -> Analysis:
        return run_in_float64(partial(_analyse_primal, intercept, standardize))(min_ridge, *args)

    def analyse(train: Packed, held_out: Packed | None, ridges: Array) -> Analysis:
        primal = analyse_primal(spectral.find_min_ridge(ridges), train, held_out, ridges)
        return primal._replace(spectrum=_unscale_spectrum(primal.spectrum, train.units))

    def analyse_with_derivatives(train: Packed, held_out: Packed | None, ridges: Array) -> Analysis:
        # Differentiating the eigenvectors needs all of them resolved, so the minimum ridge is 0.
        primal = analyse_primal(*lax.stop_gradient((0 * ridges[0], train, held_out, ridges)))
        units, s = train.units, packed.unpack_differentiably(train, train.units)
        ridge_range = _build_ridge_range(s, train, 0, standardize)
        spectrum, rss = differentiate_spectrum(
            primal.spectrum, s if intercept else move_to_origin(s), ridge_range
        )
        rss = attach_tangents(primal.rss, rss)
        if held_out is None:
            path_rss = rss + jax.vmap(lambda ridge: spectrum.compute_rss_increase(ridge + 0 * rss))(
                ridges
            )
            errors = _compute_gcv_error(
                spectrum, ridges, path_rss, lax.stop_gradient(train.rows.sum()), intercept
            )
        else:
            errors = compute_path_errors(
                spectrum, ridges, packed.unpack_differentiably(held_out, units)
            )[0]
        return Analysis(
            _unscale_spectrum(spectrum, units),
            rss,
            attach_tangents(primal.errors, errors),
            primal.valid,
            primal.accurate,
        )

    return define_derivative(analyse, analyse_with_derivatives)(train, held_out, ridges)


def _build_ridge_range(
    s: CentredSummary, summary: Packed, min_ridge: Any, standardize: bool
) -> RidgeRange:
    units = to_precision(summary.units.x, s.xx.dtype)
    deviations = units * s.compute_deviations(summary.dtype, units) if standardize else units
    return RidgeRange(min_ridge, deviations, get_default_rtol(summary.dtype))


def _analyse_primal(
    intercept: bool,
    standardize: bool,
    min_ridge: Array,
    train: Packed,
    held_out: Packed | None,
    ridges: Array,
) -> Analysis:
    """Return the `Analysis` in `train.units`, rounded to `train.dtype`."""
    min_ridge, ridges = to_float64((min_ridge, ridges))
    dtype = train.dtype
    row_count = packed.get_row_count(train)
    s = packed.unpack_precisely(train, train.units)
    ridge_range = _build_ridge_range(round_to_float64(s), train, min_ridge, standardize)
    error, typical_squares = packed.bound_packed_error(train), packed.get_typical_squares(train)
    spectrum, accurate = decompose_summary(
        s if intercept else move_to_origin(s), dtype, ridge_range, error, typical_squares
    )
    valid, min_index = jnp.isfinite(row_count), argmax(-ridges)
    if held_out is None:
        path_rss = compute_path_errors(spectrum, ridges, s)[0]
        errors = _compute_gcv_error(spectrum, ridges, path_rss, row_count, intercept)
        rss = path_rss[min_index]
    else:
        errors = compute_path_errors(
            spectrum, ridges, packed.unpack_precisely(held_out, train.units)
        )[0]
        rss = compute_path_errors(spectrum, ridges[min_index][None], s)[0][0]
        valid &= jnp.isfinite(packed.get_row_count(held_out))
    rss = compute_unpenalised_rss(spectrum, rss, ridges[min_index])
    accurate &= ~packed.has_underflowed(train)
    shift, mean = split_shift(dtype, spectrum.shift, spectrum.mean)
    shift_y, mean_y = split_shift(dtype, spectrum.shift_y, spectrum.mean_y)
    spectrum = spectrum._replace(shift=shift, mean=mean, shift_y=shift_y, mean_y=mean_y)
    return to_precision(Analysis(spectrum, rss, errors, valid, accurate), dtype)


def _compute_gcv_error(
    s: Spectrum, ridges: Array, rss: Array, count: Array, intercept: bool
) -> Array:
    """Return the generalised cross-validation error: Golub, Heath and Wahba (1979).

    It is the leave-one-out error if every row had the mean leverage, and is infinite for a fit with
    no residual degrees of freedom.
    """

    def compute_added_dof(ridge: Array) -> Array:
        """Return the residual degrees of freedom that `ridge` adds."""
        return (
            s.solve(
                ridge,
                jnp.diag(s.compute_relative_ridge(ridge) * s.within_rank).astype(s.effects.dtype),
            )
            .diagonal()
            .real.sum()
        )

    residual_dof = ((count - intercept - s.rank) + lax.map(compute_added_dof, ridges))[:, None]
    return jnp.where(residual_dof > 0, rss * divide(count, residual_dof) ** 2, jnp.inf)


def _unscale_spectrum(s: Spectrum, units: ColumnScales) -> Spectrum:
    """Convert `s` from columns scaled by `units.x` to the user's columns."""
    return s.scale_by(units.x)._replace(shift=s.shift / units.x, mean=s.mean / units.x)


def _compute_score(unpack: Any, summary: Packed, coef: Array, intercept: Array) -> Array:
    s = unpack(summary, summary.units)
    units, coef, intercept = to_precision(
        (summary.units, coef, intercept), round_to_float64(s.xx).dtype
    )
    offset_y = (s.shift_y - intercept * units.y) + s.rest_y
    r2 = compute_r2(
        compute_squared_errors(s, coef * units.y / units.x[:, None], s.mean_x, offset_y),
        round_to_float64(s.yy),
    )
    return r2.astype(summary.units.y.dtype)


@run_in_float64
def _score_precisely(summary: Packed, coef: Array, intercept: Array) -> Array:
    r2 = _compute_score(packed.unpack_precisely, summary, coef, intercept)
    return jnp.where(packed.get_row_count(summary) > 1, r2, jnp.nan)


score_packed = define_derivative(
    _score_precisely,
    lambda *args: attach_tangents(
        _score_precisely(*lax.stop_gradient(args)),
        _compute_score(packed.unpack_differentiably, *args),
    ),
)
