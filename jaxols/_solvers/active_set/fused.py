"""A lasso or bounds on a tall problem, where the CPU's kernel does the searches.

The kernel returns each search's last correction, and the functions of `tall.py` turn that into the
error and the status. `tall.py` itself solves if there is no kernel, or if any fit is not confirmed.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, tree

from ..._arrays import get_real_dtype, is_double, select, to_float64
from ..._execution.batches import while_any
from ..._execution.fallbacks import fall_back_if_any
from ..._linalg.cross import Sums
from ..._linalg.extended import DoubleDouble
from ..._linalg.small import sum_small_array
from ..._model.design import Design, summarise_rows
from ..._model.penalty import Penalty
from ..._model.problem import Problem
from ..._model.solution import SolveOptions
from ..._model.status import Status
from ..._model.summary import Summary
from ..._ops.extended_products import SPLIT_ERROR_RATIO
from ..._ops.primitive import Operation
from ..._ops.records import ActiveSetSearch, Residual, SearchLimits, SearchMode
from ..direct import refinement
from ..direct.data_access import DataAccess, access_rows
from ..direct.equations import Equations
from ..direct.fused import describe_solution
from ..direct.refinement import RefinementState, Step
from . import tall
from .inverse import ActiveSetInverse
from .nonsmooth_penalty import NonsmoothPenalty
from .pivoting import MAX_CANCELLATION, STEPS_PER_UNKNOWN, Tableau
from .qr_tableau import needs_root
from .targets import SolutionAndInverse, map_targets
lazy from ..._ops.cpu import active_set

# Up to this many columns for each fit, extended sums cost less than the fits' own passes.
_COLUMNS_PER_FIT, _SPLIT_COLUMNS_PER_FIT = 12, 32
_MIN_SPLIT_FITS = 8


def _count_fits(problem: Problem, path: Array | None) -> int:
    return problem.target_count * (1 if path is None else len(path))


def _solve_reference(
    problem: Problem, penalty: Penalty, path: Array | None, *, options: SolveOptions
) -> SolutionAndInverse:
    def get_access(equations: Equations, sums: Sums, y: Array, problem: Problem) -> DataAccess:
        return access_rows(dataclasses.replace(problem, y=y), equations, sums)

    fit_count = _count_fits(problem, path)
    is_extended = is_double(problem.dtype) and problem.column_count <= _COLUMNS_PER_FIT * fit_count
    summary = summarise_rows(problem, Design.sum_rows_precisely if is_extended else None)
    return tall.solve_tall_active_set(
        summary, penalty, problem.intercept, options, get_access, problem.y, problem, path
    )


def _solve_with_kernel(
    problem: Problem, penalty: Penalty, path: Array | None, *, options: SolveOptions, **_: Any
) -> SolutionAndInverse:
    min_fit_count = max(_MIN_SPLIT_FITS, problem.column_count / _SPLIT_COLUMNS_PER_FIT)
    is_split = is_double(problem.dtype) and _count_fits(problem, path) >= min_fit_count
    sum_rows = partial(Design.sum_rows_precisely, is_split=True) if is_split else None
    summary = summarise_rows(problem, sum_rows)
    reads_rows = is_double(problem.dtype) and not is_split
    rows, error = problem if reads_rows else problem.drop_rows(), summary.error

    def solve_target(
        summary: Summary, y: Array, penalty: Penalty, rows: Problem, path: Array | None
    ) -> SolutionAndInverse:
        factors = jnp.ones(1) if path is None else to_float64(path)
        summary = summary._replace(error=error)  # The kernel takes it as a constant.
        results = _solve_target(summary, dataclasses.replace(rows, y=y), penalty, factors, options)
        return tree.map(lambda a: a[0], results) if path is None else results

    m = problem.column_count + 1
    # The kernel returns about eight vectors for each fit, and a matrix for derivatives.
    target_bytes = 8 * m * (8 + m * options.invert) * (1 if path is None else len(path))
    result = map_targets(solve_target, target_bytes, summary, rows.y, penalty, rows, path)
    status = result[0].status
    is_pending = ((status != 0) & (status != Status.INVALID_INPUT.value)).any()
    return fall_back_if_any(
        is_pending, lambda: _solve_reference(problem, penalty, path, options=options), result
    )


def _solve_target(
    summary: Summary, rows: Problem, penalty: Penalty, factors: Array, options: SolveOptions
) -> SolutionAndInverse:
    """Fit one target for each of `factors` on its lasso, along a leading axis."""
    equations = Equations.from_summary(summary, penalty.ridge, rows.intercept, options)
    nonsmooth = tall.build_nonsmooth_penalty(equations, penalty, rows.intercept)
    columns, m = equations.columns, len(equations.gram)
    # As in an elimination without pivoting, half of a pivot's digits must be above its noise.
    min_pivots = jnp.sqrt(columns.pivot_tolerance) * columns.norm
    limits = SearchLimits(min_pivots, equations.rounding, MAX_CANCELLATION, STEPS_PER_UNKNOWN * m)
    ridge = jnp.zeros(m - 1) if equations.ridge is None else equations.ridge[1:]
    transform = Design(rows, *summary.shifts, summary.units).transform
    is_split = isinstance(summary.sums.gram, DoubleDouble)

    def assess(state: tall.State, search: ActiveSetSearch, factor: Array) -> tall.State:
        scaled = nonsmooth.scale_by(factor)
        updated = _assess_search(equations, scaled, options, is_split, state, search)
        return select(state.refinement.unfinished[0], updated, state)

    def correct_all(states: tall.State) -> tall.State:
        mode = jnp.where(states.rounds == 0, SearchMode.SOLVE.value, SearchMode.CORRECT.value)
        modes = jnp.where(states.refinement.unfinished[:, 0], mode, SearchMode.SKIP.value)
        z = DoubleDouble.from_array(states.refinement.z)[:, :, 0]
        starts = jnp.stack([z.high, z.low, states.tableau.free], 1)
        searches = active_set.search_active_sets(
            *(rows.rows, transform, summary.sums, ridge, nonsmooth, limits),
            *(factors, modes, starts, options.invert),
        )
        return jax.vmap(assess)(states, searches, factors)

    def build_result(state: tall.State, factor: Array) -> SolutionAndInverse:
        is_valid = penalty.is_valid & (factor >= 0)
        return tall.build_solution(equations, nonsmooth.scale_by(factor), options, state, is_valid)

    start = RefinementState.from_zero(equations, options)
    start = start._replace(source=start.source + refinement.get_best_source(options))
    false, zeros = jnp.array(False), jnp.zeros(m)
    matrix: Any = jnp.zeros((m, m)) if options.invert else None
    initial = tall.State(
        start, Tableau(matrix, zeros, zeros != 0, false), zeros, false, jnp.int32(0)
    )
    states = tree.map(lambda a: jnp.broadcast_to(a, (len(factors), *a.shape)), initial)
    states = while_any(lambda states: states.refinement.unfinished, correct_all, states)
    return jax.vmap(build_result)(states, factors)


def _assess_search(
    equations: Equations,
    nonsmooth: NonsmoothPenalty,
    options: SolveOptions,
    is_split: bool,
    state: tall.State,
    search: ActiveSetSearch,
) -> tall.State:
    """Return the state after `search`. It has `failed` if only `tall.py` can confirm the fit."""
    z: Any = search.start[:, None]
    if is_double(options.dtype):
        z = DoubleDouble(z, state.refinement.z.low)
    tableau = Tableau(search.matrix, search.pivots, search.free, jnp.array(False))
    bounds = tall.estimate_conditioning(equations, tableau)
    next_z = nonsmooth.apply_change(z, search.change, search.point)
    updated = refinement.estimate_error(
        *(equations, bounds, options, state.refinement),
        Residual(search.gradient[:, None], search.rss[None]),
        refinement.get_best_source(options),
        Step(next_z, search.change[:, None], search.energies[:, None]),
    )
    noise = tall.describe_noise(equations, search.start, search.rss, is_double(options.dtype))
    tolerance = options.compute_tolerance(updated.size[0] + equations.targets.norm[0])
    failed = search.has_failed | needs_root(
        tableau, search.term_squares, search.point, search.values, nonsmooth, noise, tolerance
    )
    noise_fractions = jnp.where(search.free, noise.columns * jnp.abs(search.pivots), 0)
    failed |= ~(sum_small_array(noise_fractions) < 1 / 4)
    if is_split:  # No correction detects the rounding error of the sums.
        sums_error = SPLIT_ERROR_RATIO * noise.size
        updated = updated._replace(error=updated.error + bounds.bound * sums_error)
        rss_error = equations.rounding * noise.size * sums_error
        failed |= rss_error > refinement.RSS_RTOL * updated.rss[0]
    updated = updated._replace(unfinished=updated.unfinished & ~failed)
    return tall.State(updated, tableau, search.values, failed, state.rounds + 1)


def _describe_result(
    problem: Problem, penalty: Penalty, path: Array | None, options: SolveOptions
) -> SolutionAndInverse:
    describe: Any = jax.ShapeDtypeStruct
    shape, dtype = (problem.target_count, problem.column_count), get_real_dtype(problem.dtype)
    fields = *[describe(shape, dtype)] * 3, *[describe(shape, bool)] * 2
    inverse = ActiveSetInverse(*fields, describe((*shape, shape[1]), dtype))  # type: ignore[call-arg]
    result = describe_solution(problem), inverse if options.invert else None
    path_shape = () if path is None else path.shape
    return tree.map(lambda a: describe(path_shape + a.shape, a.dtype), result)


# A primitive, so that a program traces only the implementation for its platform.
solve_tall = Operation("active_set", _solve_reference, _describe_result, _solve_with_kernel)
