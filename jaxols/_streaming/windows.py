"""A fit for every window of consecutive rows."""

import dataclasses
import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, tree
from jax.typing import ArrayLike

from .._arrays import is_double, standard_promotion, to_float64
from .._execution.batches import compute_if_any
from .._execution.fallbacks import defer_fallbacks, fall_back_if_any
from .._execution.jit_cache import cached_jit
from .._execution.scans import scan_differentiably
from .._execution.sharding import run_on_mesh
from .._execution.tiles import zeros_like_result
from .._execution.tuning import dispatch_by_platform
from .._linalg.extended import round_to_float64, to_twice_precision
from .._model.alignment import ColumnNames
from .._model.conversion import is_traced
from .._model.inputs import Data, check_data, check_flag, raise_for_invalid
from .._model.options import check_count
from .._model.penalty import Penalty
from .._model.penalty_inputs import NO_PENALTY, Bounds, check_penalty, raise_for_invalid_penalty
from .._model.problem import Problem
from .._model.result import Fit, report_status
from .._model.solution import Solution, SolveOptions
from .._model.status import FitWarning, Status
from .._ops.primitive import Operation
from . import fused
from .gradient import Solved
from .subsets import (
    SubsetProblem,
    SummarySolver,
    count_summary_bytes,
    describe_batch,
    fit_subsets,
    has_failed_fits,
    map_in_tiles,
    mark_invalid,
    replace_pending,
    sample_window,
    to_fits,
)
from .summarise import summarise_differentiably
from .window_summaries import (
    WindowPlan,
    gather_rows_in_range,
    merge_cores,
    scan_windows,
    summarise_all_windows,
    summarise_cores,
    summarise_window_chunks,
    to_offset_order,
    to_row_order,
)


def rolling(
    X: ArrayLike,
    y: ArrayLike,
    window: int | None,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = NO_PENALTY,
    lasso: ArrayLike = NO_PENALTY,
    bounds: Bounds = None,
    standardize: bool = False,
) -> Fit:
    """Fit every window of consecutive rows, at a cost that does not depend on its length.

    Entry `i` of the result is the fit of the window that ends at row `i`. It is NaN until the
    window is full. A NaN or infinity in the rows gives NaN and `INVALID_INPUT` to the windows
    that contain it, and to no others.

    Args:
        X: (n, p), or (n,) for one column.
        y: (n,), or (n, k) for k targets.
        window: The number of rows in a window, or `None` for all rows so far. Static under `jit`.
        intercept: Whether to fit an intercept.
        weights: (n,). A row of weight zero counts towards the window length, but is not fitted.
        ridge, lasso, bounds, standardize: As for `fit`. A window is scaled by its own rows.

    Example:
        >>> import jaxols
        >>> print(jaxols.rolling([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], window=3).coef[:, 0])
        [nan nan 0.5 1.  1. ]
    """
    data, names = check_data(X, y, weights), ColumnNames.from_tables(X, y)
    penalty = check_penalty(data, names, ridge, lasso, bounds, standardize)
    if window is not None:
        check_count("window", window)
        window = min(int(window), len(data.X) + 1)
    with jax.debug_nans(False):  # The first windows are NaN by design.
        fits = defer_fallbacks(_fit_rolling, has_failed_fits)(
            data, penalty, window, check_flag("intercept", intercept)
        )
    if not is_traced(fits.status) and (np.asarray(fits.status) == Status.INVALID_INPUT).any():
        raise_for_invalid_penalty(penalty, data.dtype)
        _warn_of_invalid_rows(data)
    else:
        report_status(fits, data, penalty=penalty)
    return names.attach_to(fits)


def _warn_of_invalid_rows(data: Data) -> None:
    """Warn of invalid rows, which leave the other windows usable. Raise for invalid weights."""
    raise_for_invalid(data._replace(X=data.X[:, None][:, :0], y=data.y[:, None][:, :0]))
    try:
        raise_for_invalid(data)
    except ValueError as error:
        message = f"{error} The windows that hold such a row are NaN, with status INVALID_INPUT."
        warnings.warn(message, FitWarning, stacklevel=3)
    else:
        raise ValueError(
            f"X or y holds integers that {data.dtype} cannot tell apart. Subtract an offset first."
        )


@cached_jit(static_argnums=(2, 3))
@standard_promotion()
def _fit_rolling(data: Data, penalty: Penalty, window: int | None, intercept: bool) -> Fit:
    def fit_windows(_: int, data: Data, penalty: Penalty) -> Fit:
        problem = data.to_problem(intercept)
        solve = partial(_solve_windows, window)
        differentiate = partial(_differentiate_windows, window)
        solution = fit_subsets(solve, differentiate, problem.row_count, problem, penalty)
        return to_fits(solution, data, len(data.X))

    return run_on_mesh(fit_windows, data, penalty)


def _compute_window_masks(
    plan: WindowPlan, problem: Problem, penalty: Penalty, invalid_rows: Array
) -> tuple[Array, Array]:
    """Return the masks `(full, invalid)` of the windows that end at each row of the chunks."""
    count = plan.chunks * plan.length
    invalid_counts = jnp.cumsum(
        jnp.pad(invalid_rows, (0, count - len(invalid_rows))), dtype="int32"
    )
    invalid = invalid_counts > (
        0 if plan.window is None else jnp.pad(invalid_counts, (plan.window, 0))[:count]
    )
    full = plan.is_full(jnp.arange(count, dtype=jnp.int32), problem.row_count)
    return full, (invalid & full) | ~penalty.is_valid


def _mark_windows(solved: Solved, full: Array, invalid: Array) -> Solved:
    """Set invalid and partial windows to NaN. A partial window keeps status 0."""
    solution, inverse = mark_invalid(solved, invalid | ~full)
    return solution._replace(status=jnp.where(full | invalid, solution.status, 0)), inverse


def _attach_sampler(plan: WindowPlan, problem: Problem, task: SummarySolver) -> SummarySolver:
    return task._replace(sample_sizes=partial(sample_window, problem, plan.window))


def _solve_in_float64(
    plan: WindowPlan, problem: Problem, task: SummarySolver, cores: Any, chunks: Array
) -> Solved:
    finish = partial(
        _attach_sampler(plan, problem, task).solve_in_float64, length=plan.length + plan.extra
    )

    def solve_chunks(is_single_batch: bool) -> Solved:
        """Solve in one batch that branches once or, to stay in cache, one row offset at a time."""
        if not is_single_batch:
            return scan_windows(plan, problem, cores, chunks, to_float64, finish)
        summaries = summarise_all_windows(plan, problem, cores, chunks)
        return to_offset_order(
            finish(summaries, to_row_order(plan.get_row_indices(chunks))), plan.length
        )

    return dispatch_by_platform(lambda tuning: tuning.branch_syncs_host, solve_chunks)


def _solve_in_double_double(
    plan: WindowPlan, problem: Problem, task: SummarySolver, cores: Any, chunks: Array
) -> Solved:
    number = partial(to_twice_precision, dtype=problem.dtype)
    return scan_windows(
        plan, problem, cores, chunks, number, _attach_sampler(plan, problem, task).solve_precisely
    )


def _attempt_by_reference(
    problem: Problem, units: Any, penalty: Penalty, *, window: int | None, options: SolveOptions
) -> Solved:
    """Fit every window from float64 summaries. The results are in row order."""
    plan, problem = WindowPlan.from_window(problem, window), problem.scale_by(units)
    task = SummarySolver(units, penalty, problem.intercept, options)
    solve = partial(_solve_in_float64, plan, problem, task, summarise_cores(plan, problem, False))
    solved = map_in_tiles(solve, plan.chunks, plan.length * count_summary_bytes(problem) // 2)
    return tree.map(lambda a: a[..., : problem.row_count], to_row_order(solved))


def _attempt_by_kernel(
    problem: Problem, penalty: Penalty, window: int | None, options: SolveOptions, **_: Any
) -> Solved:
    problem = dataclasses.replace(problem, ridge=penalty.ridge)
    return fused.solve_windows(problem, window, options), None


_attempt_windows = Operation(
    "windows",
    _attempt_by_reference,
    lambda problem, options, **_: describe_batch(problem, options, problem.row_count),
    _attempt_by_kernel,
    lambda penalty, **_: penalty.is_ridge_only,
)


def _solve_windows(
    window: int | None, problem: Problem, invalid_rows: Array, task: SummarySolver
) -> Solved:
    """Fit every window, and repeat the failures of float64 data in double-double."""
    plan, byte_count = WindowPlan.from_window(problem, window), count_summary_bytes(problem)
    full, invalid = _compute_window_masks(plan, problem, task.penalty, invalid_rows)
    attempt = _attempt_windows(
        problem, task.units, task.penalty, window=window, options=task.options
    )
    problem = problem.scale_by(task.units)
    is_failed = (attempt[0].status != 0) & full[: problem.row_count] & ~invalid[: problem.row_count]

    def repair_pending() -> Solved:
        def split_chunks(a: Array) -> Array:
            padding = [(0, 0)] * (a.ndim - 1) + [(0, -problem.row_count % plan.length)]
            return to_offset_order(jnp.pad(a, padding), plan.length)

        pending, solved = split_chunks(is_failed).any(0), tree.map(split_chunks, attempt)
        precise_cores = None
        if plan.core:
            failure_counts = jnp.cumsum(pending, dtype=jnp.int32)
            is_in_pending_core = (
                jnp.pad(failure_counts, (0, plan.core), mode="edge")[plan.core :] > failure_counts
            )
            summarise_totals = partial(summarise_window_chunks, plan, problem, True)
            zero_summaries = zeros_like_result(summarise_totals, jnp.arange(plan.chunks))
            precise_cores = merge_cores(
                plan,
                replace_pending(
                    is_in_pending_core, summarise_totals, zero_summaries, 4 * byte_count
                ),
            )
        solve_precisely = partial(_solve_in_double_double, plan, problem, task, precise_cores)
        solved = to_row_order(replace_pending(pending, solve_precisely, solved, 4 * byte_count))
        return tree.map(lambda a: a[..., : problem.row_count], solved)

    if is_double(problem.dtype):
        attempt = fall_back_if_any(is_failed.any(), repair_pending, attempt)
    return _mark_windows(attempt, full[: problem.row_count], invalid[: problem.row_count])


def _differentiate_windows(window: int | None, elements: SubsetProblem) -> Solution:
    """Fit every window, with derivatives.

    Reverse mode recomputes each tile, since storing all factors takes p times the result's memory.
    """
    problem = elements.problem.scale_by(elements.units)
    is_float64 = is_double(elements.problem.dtype)
    plan, differentiable_cores = WindowPlan.from_window(problem, window, copies=4), None
    masks = _compute_window_masks(
        plan, *lax.stop_gradient((problem, elements.penalty)), elements.invalid
    )
    cores = elements.run_in_float64(
        lambda problem, _, task: summarise_cores(plan, problem.scale_by(task.units), is_float64)
    )
    if plan.core:
        rows = gather_rows_in_range(
            problem, plan.get_row_indices(jnp.arange(plan.chunks, dtype=jnp.int32)).T
        )
        totals = jax.vmap(lambda *a: summarise_differentiably(Problem(*a)), out_axes=-1)(*rows)
        differentiable_cores = merge_cores(plan, totals)

    def solve_primal(
        problem: Problem, _: Array, task: SummarySolver, cores: Any, chunks: Array, masks: Any
    ) -> Solved:
        problem = problem.scale_by(task.units)
        full, invalid = (a[plan.get_row_indices(chunks).T.ravel()] for a in masks)
        solved = _solve_in_float64(plan, problem, task, round_to_float64(cores), chunks)
        if is_float64:
            pending = (to_row_order(solved[0].status) != 0) & full & ~invalid
            solved = compute_if_any(
                pending.any(),
                lambda: _solve_in_double_double(plan, problem, task, cores, chunks),
                solved,
            )
        return _mark_windows(to_row_order(solved), full, invalid)

    def solve_tile(chunks: Array) -> Solution:
        summaries_with_tangents = scan_windows(
            plan,
            problem,
            differentiable_cores,
            chunks,
            lambda a: a,
            lambda s, _: s,
            scan_differentiably,
        )
        primal = elements.run_in_float64(solve_primal, cores, chunks, masks)
        return elements.attach_derivatives(primal, to_row_order(summaries_with_tangents))

    solution = map_in_tiles(
        jax.checkpoint(solve_tile), plan.chunks, plan.length * count_summary_bytes(problem)
    )
    return tree.map(lambda a: a[..., : problem.row_count], solution)
