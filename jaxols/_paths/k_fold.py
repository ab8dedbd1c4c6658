"""K-fold cross-validation of a ridge: for each fold, one decomposition serves every penalty.

One pass summarises each fold. A fold's fits come from the other folds' summaries, and its errors
from its own. A fold is recomputed from the rows only if the summaries would lose accuracy.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax, tree

from .._arrays import (
    UNIT_ROUNDOFF,
    argmax,
    double_precision,
    is_double,
    select,
    to_float64,
    to_precision,
)
from .._autodiff import attach_tangents, define_derivative
from .._execution import control
from .._execution.fallbacks import fall_back_if_any
from .._execution.tiles import zeros_like_result
from .._linalg.small import take_index
from .._model.design import Design
from .._model.problem import Problem
from .._model.summary import CentredSummary, merge_summaries, move_to_origin
from .._solvers.spectral import build_ridge_range, find_min_ridge
from .._solvers.spectral.decompose import RidgeRange, decompose_gram, get_leverage_tolerance
from .._solvers.spectral.leave_one_out import Analysis, analyse_in_float64, analyse_problem
from .._solvers.spectral.summaries import compute_path_errors, compute_unpenalised_rss
from .folds import FoldBlocks, Folds, sum_by_loop, sum_by_scan

_MAX_SUMMARIES = 32  # The cost is quadratic: each fold merges the summaries of all the others.
# Summaries up to this many elements are stored even if the data is smaller.
_MIN_SUMMARY_BUDGET = 2**22
# A conservative relative error for blocked sums of thousands of terms.
_SUM_ERROR = 64 * UNIT_ROUNDOFF
_DOUBLE_TOLERANCE = 1e-9  # The relative tolerance of a fold's errors on float64 data.


def cross_validate(problem: Problem, ridges: Array, folds: Folds, standardize: bool) -> Analysis:
    """Return the `Analysis` of all rows, with held-out squared errors summed over `folds`."""
    compute_primal = partial(_cross_validate_primal, standardize)

    def compute_with_tangents(problem: Problem, ridges: Array, folds: Folds) -> Analysis:
        def analyse_rows(rows: Problem) -> Analysis:
            return analyse_problem(rows, None, build_ridge_range(rows, ridges, standardize))

        fold_blocks = FoldBlocks.from_folds(problem, folds)
        errors = fold_blocks.sum_fold_errors(
            sum_by_scan, folds.limit, lambda a: analyse_rows(a).spectrum, ridges
        )
        primal_errors = compute_primal(*lax.stop_gradient((problem, ridges)), folds).errors
        return analyse_rows(problem)._replace(errors=attach_tangents(primal_errors, errors))

    return define_derivative(compute_primal, compute_with_tangents)(problem, ridges, folds)


@double_precision()
def _cross_validate_primal(
    standardize: bool, problem: Problem, ridges: Array, folds: Folds
) -> Analysis:
    """Compute in float64, since cancellation in a prediction grows with the condition number."""

    def validate_batch_element(args: tuple[Problem, Array, Folds]) -> Analysis:
        problem, ridges, folds = args
        fold_blocks = FoldBlocks.from_folds(problem, folds)
        n, p = problem.shape
        k = problem.target_count
        can_store_summaries = folds.limit <= _MAX_SUMMARIES and folds.limit * p * (p + k) <= max(
            2 * n * (p + k), _MIN_SUMMARY_BUDGET
        )
        summaries = (
            _summarise_folds(fold_blocks, folds.limit)
            if can_store_summaries and not problem.is_wide
            else None
        )

        @jax.jit
        def analyse_fold_from_rows(fold: Array) -> Analysis:
            rows = fold_blocks.exclude_fold(fold)
            analysis = analyse_in_float64(rows, None, build_ridge_range(rows, ridges, standardize))[
                0
            ]
            return analysis._replace(
                errors=fold_blocks.sum_errors(sum_by_loop, fold, analysis.spectrum, ridges)
            )

        def accumulate_fold(fold: Array, accumulated: Analysis) -> Analysis:
            if summaries is None:
                analysis = analyse_fold_from_rows(fold)
            else:
                analysis, is_accurate = _analyse_fold_from_summaries(
                    fold_blocks, summaries, ridges, standardize, fold
                )
                analysis = fall_back_if_any(
                    ~is_accurate, lambda: analyse_fold_from_rows(fold), analysis
                )
            return analysis._replace(
                errors=accumulated.errors + analysis.errors,  # type: ignore[operator]
                accurate=analysis.accurate & (accumulated.accurate | (fold == 0)),
            )

        # The extra last fold is empty, so the final spectrum is that of all rows.
        initial_state = zeros_like_result(analyse_fold_from_rows, jnp.int32(0))
        return control.fori_loop(
            jnp.int32(0), fold_blocks.count + 1, accumulate_fold, initial_state
        )

    return to_precision(
        problem.tile_batches(validate_batch_element)((problem, to_float64(ridges), folds)),
        problem.dtype,
    )


def _summarise_folds(split: FoldBlocks, limit: int) -> CentredSummary:
    """Return the `CentredSummary` of each fold, stacked along a leading axis."""

    def summarise_fold(fold: Array) -> CentredSummary:
        block_count, get_block = split.split_fold(fold)
        summarise_block = jax.jit(
            lambda index: Design.from_problem(get_block(index)).summarise_centred()
        )
        empty = zeros_like_result(summarise_block, jnp.int32(0))
        return control.fori_loop(
            jnp.int32(0), block_count, lambda i, s: merge_summaries(s, summarise_block(i)), empty
        )

    return lax.map(summarise_fold, jnp.arange(limit, dtype=jnp.int32))


def _analyse_fold_from_summaries(
    split: FoldBlocks, summaries: CentredSummary, ridges: Array, standardize: bool, fold: Array
) -> tuple[Analysis, Array]:
    """Return the `Analysis` of `fold` from `summaries`, and whether it is accurate."""
    dtype, is_last, min_ridge = split.problem.dtype, fold >= split.count, find_min_ridge(ridges)

    def get_summary(index: Array) -> CentredSummary:
        return tree.map(lambda a: take_index(a, index), summaries)

    def merge_fold(index: Array, total: CentredSummary) -> CentredSummary:
        return merge_summaries(total, get_summary(index + (index >= fold)))

    first = get_summary((fold == 0).astype(jnp.int32))
    training_summary = control.fori_loop(jnp.int32(1), split.count - ~is_last, merge_fold, first)
    ridge_range = RidgeRange(
        min_ridge, training_summary.compute_deviations(dtype) if standardize else None
    )
    decomposition = decompose_gram(
        training_summary if split.problem.intercept else move_to_origin(training_summary),
        dtype,
        ridge_range,
    )
    errors, terms = compute_path_errors(
        decomposition.spectrum, ridges, select(is_last, training_summary, get_summary(fold))
    )
    tolerance = _DOUBLE_TOLERANCE if is_double(dtype) else get_leverage_tolerance(dtype)
    is_accurate = jnp.where(
        is_last,
        decomposition.accurate,
        decomposition.resolved & (decomposition.rounding < tolerance),
    )
    is_accurate &= (_SUM_ERROR * terms <= tolerance * errors).all()
    rss = compute_unpenalised_rss(decomposition.spectrum, errors[argmax(-ridges)], min_ridge)
    return Analysis(
        decomposition.spectrum, rss, jnp.where(is_last, 0, errors), decomposition.valid, is_accurate
    ), is_accurate
