"""Runs a `DescentMethod` until the `StoppingRule` is met.

Where rounding errors end a run early, it restarts from a recomputed gradient. This is
iterative refinement: Higham (2002), "Accuracy and stability of numerical algorithms", chapter 12.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, tree

from ..._arrays import get_epsilon, is_double
from ..._execution import control
from ..._execution.batches import compute_if_any
from ..._linalg.small import vectorize_trailing_batch
from ..._model.problem import Problem
from ..._model.solution import Solution, to_status
from ..._model.status import Status
from .inverse import IterativeInverse
from .loop import EPSILON, DescentMethod, run_descent
from .settings import Limits
from .step_size import draw_random_point
from .stopping import ErrorEstimate, Progress, StoppingRule
from .system import GramOperator, StandardisedSystem, compute_column_norms

_MAX_RUNS = 6  # A run that converges gains several digits, and float64 has only sixteen.
# The squared error is updated by differences. Below this fraction of `tss`, it is recomputed.
_RECOMPUTE_FRACTION, _RECOMPUTE_FRACTION_FLOAT32 = 1e-3, 0.1
# Estimates of a gradient's rounding error. Errors of both signs mostly cancel in a sum over rows.
_ROW_ROUNDING = EPSILON / 8  # From that sum, per unit norm of the residual.
_GRAM_ROUNDING = 2 * EPSILON  # From storing and applying `G`, per unit norm of the point.
_MIN_POINT_NORM = 1e-3  # Below this norm of the point, the attainable error is absolute.

IterativeResult = tuple[Solution, tuple[StandardisedSystem, ErrorEstimate] | None]


class IterativeSolver:
    """The base class of the iterative `Solver`s. It processes a batch one tile at a time."""

    def solve(self, problem: Problem, invert: bool) -> tuple[Solution, Any]:
        problem = problem.cast()

        def solve_batch_element(args: tuple[Problem, IterativeSolver]) -> IterativeResult:
            problem, solver = args
            solution, inverse_inputs = solver._solve(problem, invert)
            return solution, inverse_inputs if invert else None

        solution, inverse_inputs = problem.tile_batches(solve_batch_element)((problem, self))
        return solution, inverse_inputs and IterativeInverse.from_system(problem, *inverse_inputs)

    def _solve(self, problem: Problem, invert: bool) -> IterativeResult:
        """Return the solution and, at least if `invert`, the `(system, error estimate)` pair."""
        raise NotImplementedError


class DescentOutcome(NamedTuple):
    end: Progress
    error_estimate: ErrorEstimate
    steps: Array


def minimise_with_restarts(
    problem: Problem,
    system: StandardisedSystem,
    method: DescentMethod,
    limits: Limits,
    first: Array | None = None,
    uses_float32: bool = False,
) -> DescentOutcome:
    """Minimise `system` with `method` from `first` (p, k), or from zero, within `limits`.

    The probe column of `stopping.py` is added here, and is not returned. If `uses_float32`, the
    first run multiplies by the rows in single precision.
    """
    probe = draw_random_point(system.rhs) * system.varying[:, None]
    point = jnp.concatenate([jnp.zeros_like(system.rhs) if first is None else first, probe], 1)

    def init_carry(uses_float32: bool) -> tuple[DescentOutcome, Array]:
        value, gradient = system.evaluate(problem, point, uses_float32)
        start = Progress(
            point, value, gradient, compute_column_norms(gradient), time=jnp.zeros_like(value)
        )
        zero, false = jnp.zeros(()), jnp.array(False)
        initial_estimate = ErrorEstimate(
            error=zero, inverse_norm=zero, has_bound=false, regular=false, diverged=false
        )
        return DescentOutcome(start, initial_estimate, jnp.int32(0)), jnp.int32(0)

    def restart_descent(
        carry: tuple[DescentOutcome, Array], uses_float32: bool = False
    ) -> tuple[DescentOutcome, Array]:
        (start, _, previous_steps), run_count = carry
        precision = get_epsilon(jnp.float32) if uses_float32 else EPSILON

        def run_method(
            gram: GramOperator,
            method: DescentMethod,
            system: StandardisedSystem,
            start: Progress,
            steps_left: Array,
        ) -> DescentOutcome:
            rule = StoppingRule.from_system(system, limits.target_rtol, problem.row_count)
            estimate_error = partial(rule.estimate_error, start, precision=precision)
            state, steps = run_descent(
                gram, method, start.gradient, steps_left, lambda state: estimate_error(state)[0]
            )
            return DescentOutcome(start.accumulate(state), estimate_error(state)[1], steps)

        steps_left = limits.steps - previous_steps
        progress, estimate, steps = system.call_with_gram(
            problem, run_method, method, system, start, steps_left, uses_float32=uses_float32
        )
        is_done = (
            (estimate.has_bound & (estimate.error <= limits.target_rtol))
            | estimate.diverged
            | ~system.valid
        )
        is_done |= (steps >= steps_left) | ((steps == 0) & (run_count > 0))
        is_stale = ~is_done
        if uses_float32 or is_double(problem.dtype):
            fraction = _RECOMPUTE_FRACTION_FLOAT32 if uses_float32 else _RECOMPUTE_FRACTION
            is_stale |= jnp.any(progress.value[:-1] < fraction * system.tss)
        recompute = partial(system.measure, problem, progress.point)
        value, gradient = compute_if_any(is_stale, recompute, (progress.value, progress.gradient))
        outcome = DescentOutcome(
            progress._replace(value=value, gradient=gradient), estimate, previous_steps + steps
        )
        return outcome, jnp.where(is_done, _MAX_RUNS, run_count + 1)

    carry = init_carry(uses_float32)
    if uses_float32:
        # Skip this run for a wide system: no later run would undo its drift out of the row space.
        carry = compute_if_any(~system.is_wide, lambda: restart_descent(carry, uses_float32), carry)
        carry = compute_if_any(system.is_wide, lambda: init_carry(False), carry)
    progress, estimate, steps = control.while_loop(
        lambda carry: carry[1] < _MAX_RUNS, restart_descent, carry
    )[0]
    progress = tree.map(lambda a: a[..., :-1], progress)
    compute_floor = vectorize_trailing_batch(
        partial(_estimate_error_floor, system.is_gram_sufficient(problem))
    )
    # An infinite error means divergence, so any other must stay finite in float32.
    error = jnp.clip(estimate.error, compute_floor(system, progress, estimate), 1e30)
    return DescentOutcome(
        progress, estimate._replace(error=jnp.where(estimate.diverged, jnp.inf, error)), steps
    )


def _estimate_error_floor(
    from_gram: bool, system: StandardisedSystem, end: Progress, estimate: ErrorEstimate
) -> Array:
    """Estimate the error that restarts leave: gradient rounding and drift out of the row space."""
    residual = jnp.sqrt(jnp.maximum(end.value - system.compute_penalty(end.point), 0))
    drift = compute_column_norms(system.rhs) * (system.is_wide & ~estimate.regular)
    size = compute_column_norms(end.point)
    gradient_error = _ROW_ROUNDING * (residual + drift) + from_gram * _GRAM_ROUNDING * size
    return (estimate.inverse_norm * gradient_error / jnp.maximum(size, _MIN_POINT_NORM)).max(0)


def to_iterative_solution(
    problem: Problem, system: StandardisedSystem, outcome: DescentOutcome, rtol: float
) -> Solution:
    """Convert `outcome` to a `Solution` in the units and dtype of the input data."""
    progress, estimate, steps = outcome
    solution = Solution(
        estimates=vectorize_trailing_batch(StandardisedSystem.to_estimates)(
            system, progress.point, progress.value
        ),
        rank=None,
        status=to_status(estimate.has_bound & (estimate.error <= rtol), Status.NOT_CONVERGED),
        steps=steps,
        error=jnp.where(system.valid, estimate.error, jnp.nan),
    )
    solution = solution.flag_underflow(jnp.abs(progress.point), system.tss, problem.dtype)
    return solution.round_to(problem.dtype).invalidate_where(~system.valid)
