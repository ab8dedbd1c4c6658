"""A lasso or bounds on the normal equations of a tall problem.

This is iterative refinement with an active-set search for each solve. The last correction uses a
recomputed gradient and may move any unknown, so if it is small, the optimality conditions hold.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays import divide, is_double, matmul, select, to_float64
from ..._execution.batches import compute_if_any, while_any
from ..._execution.fallbacks import fall_back_if_any, skips_fallbacks
from ..._linalg.cross import Sums
from ..._linalg.extended import round_to_float64, to_twice_precision
from ..._linalg.small import multiply_small, sum_each, sum_small_array
from ..._model.penalty import Penalty
from ..._model.solution import SolveOptions, to_status
from ..._model.status import Status
from ..._model.summary import Summary
from ..direct import refinement
from ..direct.data_access import DataAccess
from ..direct.equations import Equations
from ..direct.factor import FactorBounds
from ..direct.refinement import RefinementState, Residuals, ResidualSource, Step
from ..direct.result import (
    compute_inverse_coordinates,
    compute_normalising_scales,
    round_result,
    to_solution,
)
from .inverse import ActiveSetInverse
from .nonsmooth_penalty import NonsmoothPenalty
from .pivoting import STEPS_PER_UNKNOWN, RoundingErrors, Tableau, search_active_set
from .qr_tableau import add_ridge_rows, factor_root, needs_root
from .rank_check import is_rank_underestimated
from .targets import SolutionAndInverse, map_targets, scan_lasso_path

# Builds a `DataAccess` from one target's equations, sums and `y`, and the shared rows, if any.
GetAccess = Callable[[Equations, Sums, Any, Any], DataAccess]


class State(NamedTuple):
    """One fit's progress. `fused.py` has no use for the last three fields."""

    refinement: RefinementState
    tableau: Tableau
    gradient: Array  # (m,): for the fixed unknowns.
    failed: Array
    rounds: Array
    noise: Any = None  # The `RoundingErrors` of the last search.
    uses_root: Any = None  # Whether each tableau is computed from `root`.
    root: Any = None  # A square root of the penalised Gram matrix. Zeros until a search needs it.


def solve_tall_active_set(
    summary: Summary,
    penalty: Penalty,
    intercept: bool,
    options: SolveOptions,
    get_access: GetAccess,
    y: Any = None,
    rows: Any = None,
    path: Array | None = None,
) -> SolutionAndInverse:
    """Solve for every target from `summary`, whose sums may be `DoubleDouble`s.

    `y` (n, k) and `rows` are passed to `get_access`. A `path` of factors on the lasso adds a
    leading axis to the result.
    """

    def solve_target(
        summary: Summary, y: Any, penalty: Penalty, rows: Any, path: Array | None
    ) -> SolutionAndInverse:
        equations = Equations.from_summary(summary, penalty.ridge, intercept, options)
        access = get_access(equations, summary.sums, y, rows)
        return _solve_target(equations, penalty, intercept, options, access, path)

    m = len(summary.shifts[0]) + 1
    return map_targets(solve_target, 16 * m * m, summary, y, penalty, rows, path)


def build_nonsmooth_penalty(
    equations: Equations, penalty: Penalty, intercept: bool
) -> NonsmoothPenalty:
    """Return the terms (m,) of `penalty`. The first unknown is zero with no `intercept`."""
    units, bound = equations.units or (1, 1), np.inf if intercept else 0.0
    terms = NonsmoothPenalty.from_penalty(penalty, equations.column_count, *units)
    return NonsmoothPenalty._make(
        jnp.pad(a, (1, 0), constant_values=first)
        for a, first in zip(terms, (0.0, -bound, bound), strict=True)
    )


def describe_noise(
    equations: Equations, point: Array, rss: Array, is_from_rows: Any, is_from_root: Any = False
) -> RoundingErrors:
    """Return the error scales at `point`. A gradient from the rows has errors relative to `rss`."""
    columns, rss, rounding = equations.columns, jnp.abs(rss), jnp.zeros(()) + equations.rounding
    size = equations.targets.norm[0] + sum_small_array(columns.norm * jnp.abs(point))
    terms = jnp.where(is_from_rows, jnp.sqrt(rss) + rounding * size, size)
    return RoundingErrors(
        columns.norm**2, columns.noise, rounding, rss, terms, size, jnp.asarray(is_from_root)
    )


def _solve_target(
    equations: Equations,
    penalty: Penalty,
    intercept: bool,
    options: SolveOptions,
    access: DataAccess,
    path: Array | None,
) -> SolutionAndInverse:
    gram, nonsmooth = equations.penalised, build_nonsmooth_penalty(equations, penalty, intercept)
    # Sweep on the column of ones first, which centres the other columns.
    intercept_mask = (gram[0, 0] > 0) & (np.arange(len(gram)) == 0)
    base_tableau = Tableau.from_gram(gram).sweep(intercept_mask, gram[0], divide(1, gram[0, 0]))

    def is_unfinished(s: State) -> Array:
        can_improve = refinement.can_improve(
            s.refinement, options, _select_residuals(access, options)
        )
        can_improve &= ~(s.uses_root & skips_fallbacks())
        return can_improve & (s.rounds < refinement.MAX_STEPS + STEPS_PER_UNKNOWN * len(gram))

    def solve_path_point(previous: State, factor: Any) -> tuple[State, SolutionAndInverse]:
        scaled = nonsmooth.scale_by(to_float64(jnp.asarray(factor)))
        warm_start = initial._replace(
            refinement=initial.refinement._replace(z=previous.refinement.z),
            tableau=previous.tableau,
            root=previous.root,
        )
        final = while_any(
            is_unfinished,
            lambda s: _apply_correction(equations, scaled, options, access, base_tableau, s),
            warm_start,
        )
        search = final.tableau, round_to_float64(final.refinement.z)[:, 0], final.gradient
        is_rank_too_low = is_rank_underestimated(
            *search, scaled, final.noise, access.is_dependence_spurious
        )
        is_valid = penalty.is_valid & (factor >= 0)
        result = build_solution(
            equations,
            scaled,
            options,
            final._replace(
                failed=final.failed | is_rank_too_low | (final.uses_root & skips_fallbacks())
            ),
            is_valid,
        )
        return final, result

    false, zero = jnp.array(False), jnp.zeros(())
    current = RefinementState.from_zero(equations, options)._replace(
        z=to_twice_precision(nonsmooth.start[:, None], options.dtype)
    )
    noise = describe_noise(equations, nonsmooth.start, zero, False)
    root = (
        add_ridge_rows(jnp.zeros_like(gram), equations.ridge) * 0
        if access.compute_r_factor
        else zero
    )
    initial = State(current, base_tableau, 0 * gram[0], false, jnp.int32(0), noise, false, root)
    return scan_lasso_path(solve_path_point, initial, path)


def _select_residuals(access: DataAccess, options: SolveOptions) -> Residuals:
    """Return the residual functions. Precise sums replace the rows until `uses_root`."""
    if access.precise_residual is None:
        return access.residuals
    return {ResidualSource(refinement.get_best_source(options)): access.precise_residual}


def _apply_correction(
    equations: Equations,
    nonsmooth: NonsmoothPenalty,
    options: SolveOptions,
    access: DataAccess,
    base_tableau: Tableau,
    s: State,
) -> State:
    """Search from a recomputed gradient, and decide whether to repeat and with which tableau."""
    current = s.refinement
    point = round_to_float64(s.refinement.z)[:, 0]
    residual, source = refinement.compute_next_residual(
        _select_residuals(access, options), current, False
    )
    is_from_rows = source > ResidualSource.SUMS.value if is_double(options.dtype) else s.uses_root
    if access.precise_residual is not None:
        residual = fall_back_if_any(
            s.uses_root, lambda: access.residuals[max(access.residuals)](current.z), residual
        )
    noise = describe_noise(equations, point, residual.squares[0], is_from_rows, s.uses_root)
    gradient = refinement.compute_penalised_gradient(equations, current, residual)[:, 0]
    tableau, root = select(s.tableau.needs_refactorization, base_tableau, s.tableau), s.root
    if compute_root := access.compute_r_factor:

        def factor_from_root() -> tuple:
            root = compute_if_any(
                ~s.root.any(), lambda: add_ridge_rows(compute_root(), equations.ridge), s.root
            )
            return *factor_root(root, s.tableau.free, point, gradient, nonsmooth), root

        tableau, gradient, root = fall_back_if_any(
            s.uses_root, factor_from_root, (tableau, gradient, root)
        )
    search = search_active_set(tableau, point, gradient, nonsmooth, noise)

    change = search.change[:, None]
    energies = change * multiply_small(equations.penalised, change)
    if compute_root:
        energies = fall_back_if_any(s.uses_root, lambda: _measure_energies(root, change), energies)
    step = Step(nonsmooth.apply_change(current.z, search.change, search.point), change, energies)
    factor = estimate_conditioning(equations, search.tableau)
    updated = refinement.estimate_error(equations, factor, options, current, residual, source, step)
    # A second search always verifies the first. A finished target keeps its `failed` flag.
    updated = updated._replace(unfinished=updated.unfinished | (s.rounds == 0))
    failed = select(current.unfinished[0], search.failed, s.failed)

    is_escalated = jnp.array(False)
    if compute_root or is_double(options.dtype):
        tolerance = options.compute_tolerance(updated.size[0] + equations.targets.norm[0])
        may_be_inaccurate = failed | ~_is_accurate(equations, factor, options, updated)
        terms = search.tableau.measure_terms(noise.squares)
        may_be_inaccurate |= needs_root(
            search.tableau, terms, search.point, search.values, nonsmooth, noise, tolerance
        )
        has_ended = (
            current.unfinished[0] & ~updated.unfinished[0] & jnp.isfinite(noise.size + noise.rss)
        )
        is_escalated = has_ended & may_be_inaccurate & ~s.uses_root
    # Reset the stall test on a restart. Without `compute_root`, the requested `source` is
    # unavailable, so the loop ends with the target unfinished.
    restarts = is_escalated | (search.is_interrupted & current.unfinished[0])
    updated = updated._replace(
        unfinished=updated.unfinished | restarts,
        correction=jnp.where(restarts, jnp.inf, updated.correction),
        source=jnp.where(restarts, refinement.get_best_source(options), updated.source),
        steps=jnp.where(restarts, jnp.minimum(updated.steps, 2), updated.steps),
    )
    uses_root = s.uses_root | (is_escalated & (compute_root is not None))
    return State(
        updated, search.tableau, search.values, failed, s.rounds + 1, noise, uses_root, root
    )


def _is_accurate(
    equations: Equations, factor: FactorBounds, options: SolveOptions, state: RefinementState
) -> Array:
    p, tss = equations.column_count, equations.targets.tss
    return refinement.is_accurate(factor, options, state, p, tss)


def _measure_energies(root: Array, change: Array) -> Array:
    """Return the squares of `root @ change`, summed over blocks of `m` rows to shape (m, 1)."""
    return (matmul(root, change) ** 2).reshape(-1, *change.shape).sum(0)


def estimate_conditioning(equations: Equations, tableau: Tableau) -> FactorBounds:
    """Bound the conditioning from the diagonal of the inverse, by the triangle inequality."""
    columns, variances = equations.columns, jnp.where(tableau.free, jnp.abs(tableau.diagonal), 0)
    growth, coef_variance, intercept_deviation, norms, rank = sum_each(
        columns.norm * jnp.sqrt(variances),
        columns.spread * variances,
        jnp.abs(columns.mean) * jnp.sqrt(variances),
        columns.norm,
        (tableau.free & (np.arange(len(variances)) > 0)).astype(jnp.int32),
    )
    sensitivities = jnp.sqrt(coef_variance), columns.norm[0] * intercept_deviation
    return FactorBounds(
        jnp.isfinite(norms), rank, growth, equations.rounding * growth, *sensitivities
    )


def build_solution(
    equations: Equations,
    nonsmooth: NonsmoothPenalty,
    options: SolveOptions,
    state: State,
    valid: Array,
) -> SolutionAndInverse:
    factor, current = estimate_conditioning(equations, state.tableau), state.refinement
    is_converged = (
        _is_accurate(equations, factor, options, current) & ~state.failed & ~current.unfinished[0]
    )
    # Exclude the correction that only verifies the optimum from the step count.
    current = current._replace(steps=jnp.maximum(current.steps - 1, 0))
    solution = to_solution(
        equations, factor, current, to_status(is_converged, Status.NOT_CONVERGED), options
    )

    def build_inverse() -> ActiveSetInverse:
        scale, free = compute_normalising_scales(equations), state.tableau.free
        at_upper = nonsmooth.is_at_upper(round_to_float64(current.z)[:, 0], state.gradient) & ~free
        matrix = state.tableau.inverse[1:, 1:] / scale / scale[:, None]
        return ActiveSetInverse(
            *compute_inverse_coordinates(equations), free[1:], at_upper[1:], matrix
        )

    inverse = build_inverse() if options.invert else None
    return round_result(solution.invalidate_where(~valid), inverse, options)
