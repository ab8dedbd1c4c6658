"""The default fit of a tall problem, where the fused primitive has a kernel.

The kernel solves, and returns a few norms. `factor.py` and `refinement.py` turn those into the
error bound and the status, and the kernel runs again for batch elements that need a correction.
`tall.py` fits if there is no kernel, and fits float64 elements that one Gram matrix cannot resolve.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._arrays import compute_unit_scale, divide, get_real_dtype, is_double, select
from ..._execution import control
from ..._execution.batches import any_in_batch, recompute_where, while_any
from ..._execution.fallbacks import skips_fallbacks
from ..._execution.tuning import GPU, has_fast_float64
from ..._linalg.extended import round_to_float64
from ..._model.design import is_in_range
from ..._model.problem import Problem
from ..._model.solution import Estimates, Solution, SolveOptions, to_status
from ..._ops.cross_products import compute_cross_products
from ..._ops.gpu import support
from ..._ops.primitive import Batching, Operation
from ..._ops.records import Attempt
from . import tall
from .attempt import get_tolerances, solve_normal_equations
from .factor import FactorBounds, FactorMethod, bound_factor
from .refinement import (
    RefinementState,
    ResidualSource,
    assess_step,
    count_corrections,
    get_best_source,
    is_accurate,
)
from .result import FactoredInverse, build_inverse, round_result

# If `X` has at least this many entries, the corrections reuse its cross-products.
_MIN_ENTRIES_FOR_REUSE = 2**17
_FALLBACK_GROUP_BYTES = 2**21

# `solve_normal_equations` on one problem. It takes `z`, `is_active` and `invert`.
Solve = Callable[..., Attempt]


def _bind_primitive(problem: Problem, products: Any = None) -> Solve:
    tolerances = get_tolerances(problem.dtype, problem.column_count)
    operands = problem.rows, products, problem.checked_ridge
    return functools.partial(
        solve_normal_equations, *operands, intercept=problem.intercept, tolerances=tolerances
    )


def _make_first_attempt(
    solve: Solve, options: SolveOptions
) -> tuple[Attempt, FactorBounds, RefinementState]:
    attempt = solve(None, None, invert=options.invert)
    m, k = round_to_float64(attempt.z).shape
    bounds = bound_factor(attempt.factor, attempt.rounding, m)
    source = get_best_source(options) if is_double(options.dtype) else ResidualSource.SUMS.value
    start = RefinementState.from_source(k, source)
    state = assess_step(bounds, options, attempt.rounding, start, source, attempt.step)
    return attempt, bounds, state._replace(z=attempt.z)


def solve_and_correct(
    solve: Solve, options: SolveOptions, zeros_are_exact: Any = False, is_needed: Any = True
) -> tuple[tuple[Solution, Any], Any, FactorBounds]:
    """Call `solve` until it meets the tolerance. Return `(result, is_resolved, bounds)`.

    Args:
        zeros_are_exact: Whether a sum of squares of zero cannot have underflowed.
        is_needed: If false, the result is not corrected.
    """
    first, bounds, state = _make_first_attempt(solve, options)
    is_resolved = _is_resolved(first, bounds, options, zeros_are_exact)
    source = get_best_source(options)

    def correct_solution(carry: tuple[RefinementState, Array]) -> tuple[RefinementState, Array]:
        previous = carry[0]._replace(source=jnp.full_like(carry[0].source, source))
        attempt = solve(previous.z, previous.unfinished, invert=False)
        state = assess_step(bounds, options, first.rounding, previous, source, attempt.step)
        return select(previous.unfinished, (state._replace(z=attempt.z), attempt.intercept), carry)

    state = state._replace(unfinished=state.unfinished & is_resolved & is_needed)
    state, intercept = while_any(
        lambda carry: carry[0].unfinished, correct_solution, (state, first.intercept)
    )
    return _build_result(options, first, bounds, state, intercept), is_resolved, bounds


def _solve_with_kernel(
    problem: Problem, options: SolveOptions, batching: Batching
) -> tuple[Solution, Any]:
    mapped, products = batching.is_mapped["problem"], None
    if mapped.shares_rows and (problem.size >= _MIN_ENTRIES_FOR_REUSE or mapped.y or mapped.ridge):
        products = compute_cross_products(
            problem.rows, None, intercept=problem.intercept, devices=1
        )
    result, is_resolved, _ = solve_and_correct(_bind_primitive(problem, products), options)
    if not is_double(options.dtype):
        return result
    solve = functools.partial(_solve_reference, options=options)
    return recompute_elements(~is_resolved, solve, problem, result)


def _solve_on_gpu(
    problem: Problem, options: SolveOptions, batching: Batching
) -> tuple[Solution, Any]:
    """Run the kernel once, with all fallbacks in one `cond`: each branch synchronises the host."""
    mapped = batching.is_mapped["problem"]
    if mapped.shares_rows and (mapped.y or mapped.ridge):
        return _solve_reference(problem, options)
    attempt, factor, state = _make_first_attempt(_bind_primitive(problem), options)
    result = _build_result(options, attempt, factor, state, attempt.intercept)
    is_pending = state.unfinished.any() | factor.deficient

    def solve_pending() -> tuple[Solution, Any]:
        solve = functools.partial(_solve_reference, options=options)
        return recompute_elements(is_pending, solve, problem, result, GPU.recompute_bytes)

    if skips_fallbacks():
        return solve_pending()
    return control.cond(any_in_batch(is_pending), solve_pending, lambda: result)


def _build_result(
    options: SolveOptions,
    first: Attempt,
    factor: FactorBounds,
    state: RefinementState,
    intercept: Array,
) -> tuple[Solution, Any]:
    p = len(round_to_float64(state.z)) - 1
    is_ok = is_accurate(factor, options, state, p, first.tss) & ~(first.checks.gap > 0)
    estimates = Estimates.from_scaled(
        round_to_float64(state.z)[1:], intercept, state.rss, first.tss
    )
    solution = Solution(
        estimates, factor.rank, to_status(is_ok), count_corrections(options, state).max()
    )
    effects = jnp.abs(estimates.coef) * first.factor.norm_sum
    solution = solution.flag_underflow(effects, first.tss, options.dtype)
    is_valid = factor.finite & jnp.isfinite(first.step.target_squares).all()
    inverse = _build_inverse(first) if options.invert else None
    return round_result(solution.invalidate_where(~is_valid), inverse, options)


def recompute_elements(
    pending: Array,
    solve: Callable[[Problem], tuple[Solution, Any]],
    problem: Problem,
    result: tuple[Solution, Any],
    group_bytes: int = _FALLBACK_GROUP_BYTES,
) -> tuple[Solution, Any]:
    """Return `result`, replaced by `solve(problem)` for the batch elements that are `pending`."""
    if skips_fallbacks():
        return result[0].flag_inaccurate(pending), result[1]

    def get_group_size(mapped: Problem) -> int:
        element_bytes = 8 * (problem.size + problem.y.size)
        return sys.maxsize if mapped.shares_rows else -(-group_bytes // element_bytes)

    return recompute_where(pending, jax.jit(solve), problem, result, get_group_size)


def _is_resolved(
    attempt: Attempt, factor: FactorBounds, options: SolveOptions, zeros_are_exact: Any
) -> Any:
    """Return whether the sums were in range, and resolved every direction above the noise.

    This always holds for float32 data, since float64 has over twice its digits and range.
    """
    if not is_double(options.dtype):
        return True
    checks, p = attempt.checks, len(attempt.z.high) - 1
    extremes = jnp.stack([jnp.minimum(checks.min_squares, 1), jnp.maximum(checks.max_squares, 1)])
    squares = attempt.step.target_squares
    in_range = is_in_range(extremes).all()
    in_range &= (is_in_range(squares) | ((squares == 0) & zeros_are_exact)).all()
    # The correction of a null vector leaves up to `contraction` of its squared norm.
    are_null = checks.null_ratio + factor.contraction * checks.unrefined_null_ratio <= 1
    are_null &= attempt.factor.dependence_count <= get_tolerances(options.dtype, p).null_capacity
    return factor.finite & in_range & are_null & factor.is_well_conditioned(options)


def _build_inverse(attempt: Attempt) -> FactoredInverse:
    assert attempt.inverse is not None
    basis, shift, totals, squares = attempt.inverse
    scale = compute_unit_scale(jnp.sqrt(squares[1:]))
    coordinates = shift, divide(totals[1:], totals[0]), scale
    return build_inverse(coordinates, scale, 1, basis.whitener, basis.null)


def _solve_reference(problem: Problem, options: SolveOptions) -> tuple[Solution, Any]:
    tries_float32 = not has_fast_float64()  # This is traced when the target device is known.
    solve = problem.tile_batches(
        lambda args: tall.solve_tall_problem(args[0], options, FactorMethod.GRAM, tries_float32)[:2]
    )
    return solve((problem,))


def describe_solution(problem: Problem) -> Solution:
    p, k, dtype = problem.column_count, problem.target_count, problem.dtype
    describe: Callable = jax.ShapeDtypeStruct
    statistics, count = [describe((k,), get_real_dtype(dtype))] * 3, describe((), jnp.int32)
    estimates = Estimates(describe((p, k), dtype), describe((k,), dtype), *statistics)
    return Solution(estimates, count, count, count)


def describe_result(problem: Problem, options: SolveOptions) -> tuple[Solution, Any]:
    p, dtype = problem.column_count, problem.dtype
    describe: Callable = jax.ShapeDtypeStruct
    vectors = [describe((p,), dtype)] * 2 + [describe((p,), get_real_dtype(dtype))] * 2
    inverse = FactoredInverse(*vectors, *[describe((p, p), dtype)] * 2)
    return describe_solution(problem), inverse if options.invert else None


# A primitive, so that a program traces only the implementation for its platform.
solve_tall = Operation(
    "solve_tall",
    _solve_reference,
    describe_result,
    _solve_with_kernel,
    cuda=_solve_on_gpu,
    prefers_cuda=lambda problem, options: support.supports_solve(problem.rows),
)
