"""A lasso or bounds with more columns than rows.

Each round computes the gradient of every column from the rows, and searches a working set: the free
columns and those with the largest gains. The size of the set depends on n alone. The last round
changes the point by less than the tolerance, so the optimality conditions hold.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, tree

from ..._arrays import (
    abs2,
    norm,
    select,
    to_float64,
)
from ..._execution.batches import compute_if_any, map_in_batches, while_any
from ..._execution.fallbacks import skips_fallbacks
from ..._linalg.extended import round_to_float64, to_twice_precision
from ..._model import penalty as penalties
from ..._model.penalty import Penalty
from ..._model.problem import Problem
from ..._model.solution import SolveOptions, to_status
from ..._model.status import Status
from ..._model.wide_design import WideDesign, WideTargets
from ..direct.refinement import MAX_STEP_RATIO
from ..direct.result import round_result
from ..direct.wide import build_solution, is_wide_fit_accurate
from . import dual
from .bound_flips import find_flips, flip_to_kinks
from .nonsmooth_penalty import NonsmoothPenalty
from .pivoting import STEPS_PER_UNKNOWN, Tableau
from .targets import SolutionAndInverse, join_targets, scan_lasso_path
from .working_set import (
    RoundResult,
    RoundState,
    build_wide_inverse,
    get_capacity,
    is_required,
    is_set_full,
    is_set_rank_underestimated,
    minimise_working_set,
)


def solve_wide_active_set(
    problem: Problem, penalty: Penalty, options: SolveOptions, path: Array | None
) -> SolutionAndInverse:
    shift_x, shift_y = problem.select_shifts(jnp.float64)
    A = WideDesign.from_problem(problem, shift_x)
    targets = WideTargets.from_problem(problem, shift_y)
    leaves, structure = tree.flatten(penalty)

    def solve_target(target_args: tuple) -> SolutionAndInverse:
        targets, columns = target_args
        arrays = (a if b is None else b for a, b in zip(leaves, columns, strict=True))
        penalty = tree.unflatten(structure, arrays).squeeze_target_axis()
        return _solve_target(A, tree.map(lambda a: a[..., None], targets), penalty, options, path)

    target_args = tree.map(lambda a: a.T, targets), [a.T if a.ndim == 2 else None for a in leaves]
    size = get_capacity(problem)[0] ** 2 + problem.column_count
    size += 0 if penalty.ridge is None else problem.size // 16
    return join_targets(map_in_batches(solve_target, target_args, size // 4), path)


def _solve_target(
    A: WideDesign, target: WideTargets, penalty: Penalty, options: SolveOptions, path: Array | None
) -> SolutionAndInverse:
    p, (m, reserved), unit = len(A.norms), get_capacity(A.problem), A.unit * A.weight_unit
    nonsmooth = NonsmoothPenalty.from_penalty(penalty, p, unit, target.unit * A.weight_unit)
    ridge = penalties.scale_ridge(penalty.ridge, jnp.full(p, unit))
    tss = A.sum_squares(target.y)
    valid = jnp.isfinite(A.norms.sum() + tss.sum()) & penalty.is_valid
    # Every column may have to pass through the working set on its way to a bound.
    max_rounds = 100 + 10 * p // max(reserved, 1) * (reserved > 0)

    def is_unfinished(s: RoundState) -> Array:
        return s.unfinished & (s.rounds < max_rounds + s.uses_root * STEPS_PER_UNKNOWN * m)

    def solve_path_point(
        previous: RoundState, factor: Any
    ) -> tuple[RoundState, SolutionAndInverse]:
        scaled = nonsmooth.scale_by(to_float64(jnp.asarray(factor)))
        is_valid = valid & (factor >= 0)
        warm_start = initial._replace(z=previous.z, move=previous.move, unfinished=is_valid)
        final = while_any(
            is_unfinished,
            lambda s: _run_round(A, target.y, ridge, scaled, options, max_rounds, s),
            warm_start,
        )
        z, result = round_to_float64(final.z)[:, 0], final.move
        is_converged = (
            is_wide_fit_accurate(A, options, final.z, final.error, tss)[0] | result.is_negligible
        )
        rss = A.sum_squares(target.y - A.multiply(final.z))
        is_converged &= ~(
            result.failed
            | final.unfinished
            | is_set_rank_underestimated(A, ridge, scaled, final, rss[0])
        )
        free = jnp.zeros(p, bool).at[result.slots].set(result.tableau.free)
        free = jnp.where(
            is_set_full(A, ridge, scaled, z) | result.tableau.needs_refactorization,
            is_required(scaled, z),
            free,
        )
        status = to_status(is_converged, Status.NOT_CONVERGED)
        steps = jnp.maximum(final.rounds - 2, 0)
        solution = build_solution(A, target, final.z, rss, free.sum(dtype=jnp.int32), status, steps)
        at_upper = scaled.is_at_upper(z, final.gradient) & ~free
        inverse = build_wide_inverse(A, ridge, free, at_upper) if options.invert else None
        return final, round_result(solution.invalidate_where(~is_valid), inverse, options)

    false = jnp.array(False)
    empty_tableau = Tableau.from_gram(jnp.zeros((m, m)))._replace(
        needs_refactorization=jnp.array(True)
    )
    z = to_twice_precision(nonsmooth.start[:, None], options.dtype)
    slots = jnp.arange(m, dtype=jnp.int32)
    result = RoundResult(
        nonsmooth.start, jnp.zeros(p), slots, empty_tableau, false, false, false, false
    )
    initial = RoundState(
        z, result, jnp.zeros(p), jnp.full((), jnp.inf), false, jnp.int32(0), jnp.int32(1), false
    )
    return scan_lasso_path(solve_path_point, initial, path)


def _run_round(
    A: WideDesign,
    y: Any,
    ridge: Array | None,
    nonsmooth: NonsmoothPenalty,
    options: SolveOptions,
    max_rounds: int,
    s: RoundState,
) -> RoundState:
    """Compute the full gradient and update `s.z`. After `max_rounds`, switch to QR tableaus."""
    z, residual = round_to_float64(s.z)[:, 0], (y - A.multiply(s.z)) * A.sqrt_weights
    gradient = A.multiply_adjoint(residual)[:, 0] - (0 if ridge is None else ridge * z)
    rss, tss = abs2(round_to_float64(residual)).sum(), A.sum_squares(y)
    is_full, false = is_set_full(A, ridge, nonsmooth, z), jnp.array(False)
    gains = find_flips(nonsmooth, z, gradient)[1]
    uses_flips = (
        (s.rounds >= s.next_flip)
        & ((gains > 0).sum() > len(s.move.slots))
        & ~(s.uses_root | is_full)
    )
    result = RoundResult(z, 0 * z, s.move.slots, s.move.tableau, false, false, false, false)

    def apply_flips() -> RoundResult:
        point = flip_to_kinks(A, ridge, nonsmooth, z, gradient)
        tableau = s.move.tableau
        is_free_moved = ((point != z)[result.slots] & tableau.free).any()
        tableau = tableau._replace(
            needs_refactorization=tableau.needs_refactorization | is_free_moved
        )
        return result._replace(point=point, change=point - z, tableau=tableau, is_partial=~false)

    def correct_dual() -> RoundResult:
        point, change, failed = dual.compute_dual_correction(A, ridge, nonsmooth, z, gradient)  # type: ignore[arg-type]
        tableau = result.tableau._replace(needs_refactorization=~false)
        may_be_inaccurate = dual.is_damped(A, ridge).any()  # type: ignore[arg-type]
        return RoundResult(
            point, change, result.slots, tableau, failed, may_be_inaccurate, false, false
        )

    def search_working_set() -> RoundResult:
        return minimise_working_set(
            A, ridge, nonsmooth, options, s, gradient, rss, jnp.sqrt(tss[0]), is_full
        )

    # Dual corrections alternate with searches over the columns that they damp.
    uses_dual = is_full & ~(s.uses_root & s.move.tableau.needs_refactorization)
    primal_result = compute_if_any(
        uses_flips,
        apply_flips,
        compute_if_any(~(uses_flips | uses_dual), search_working_set, result),
    )
    result = (
        primal_result
        if is_full is False
        else compute_if_any(uses_dual, correct_dual, primal_result)
    )
    point, change = result.point, result.change
    error, updated_z = norm(A.norms * change), nonsmooth.apply_change(s.z, change, point)
    offsets = (norm(A.sqrt_weights) * jnp.abs(round_to_float64(A.mean) * change)).sum()
    tolerance = options.rtol * norm(A.norms * point)
    is_same_segment = nonsmooth.is_interior(point) & (jnp.sign(point) == jnp.sign(z))
    is_same_active_set = (jnp.where(nonsmooth.is_interior(z), is_same_segment, point == z)).all()
    is_converged = (error + offsets <= tolerance) & (is_same_active_set | (s.error <= tolerance))
    is_stalled = (is_same_active_set | (error <= tolerance)) & ~(error < MAX_STEP_RATIO * s.error)
    is_running = ~(is_converged | is_stalled) | result.is_partial

    may_be_inaccurate = (
        result.failed
        | result.may_be_inaccurate
        | ~is_wide_fit_accurate(A, options, updated_z, error, tss)[0]
    )
    is_escalated = (
        jnp.where(is_running, s.rounds + 1 >= max_rounds, may_be_inaccurate) & ~s.uses_root
    )
    is_abandoned = is_escalated & skips_fallbacks()
    unfinished = (is_running | is_escalated) & jnp.isfinite(error) & ~is_abandoned
    result = result._replace(failed=result.failed | is_abandoned)
    restarts = is_escalated | result.is_partial
    error = jnp.where(
        uses_flips | (is_full & ~uses_dual), s.error, jnp.where(restarts, jnp.inf, error)
    )
    # A flip costs as much as several searches, so back off after one that moved few columns.
    delay = jnp.where((change != 0).sum() > len(result.slots), 2, 16)
    next_flip = jnp.where(uses_flips, s.rounds + delay, s.next_flip).astype(jnp.int32)
    uses_root = s.uses_root | is_escalated
    next_state = RoundState(
        updated_z, result, gradient, error, unfinished, s.rounds + 1, next_flip, uses_root
    )
    return select(s.unfinished, next_state, s)
