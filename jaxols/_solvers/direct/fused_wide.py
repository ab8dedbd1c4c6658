"""The default float32 fit of a wide problem with a scalar ridge, where `solve_dual` has a kernel.

The kernel solves the dual, and measures the error in the pass that forms the coefficients. Batch
elements whose rows are dependent, or whose error is too large, are fitted by `wide.py`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._arrays import abs2, adjoint_matmul, compute_unit_scale, is_double, matmul, norm
from ..._linalg.extended import round_to_float64
from ..._linalg.orthogonal import MAX_CONTRACTION, compute_amplification
from ..._model import penalty
from ..._model.dual import DualPenalty
from ..._model.problem import Problem
from ..._model.solution import Estimates, Solution, SolveOptions, to_status
from ..._model.wide_design import WideDesign, WideTargets
from ..._ops.primitive import Batching, Operation, describe_real
from ..._ops.records import DualAttempt, DualNorms, DualStepNorms, Rows, Tolerances
from . import wide
from .attempt import get_tolerances
from .fused import describe_solution, recompute_elements
from .result import FactoredInverse, round_result


def _solve_dual_reference(
    rows: Rows, ridge: Array | None, *, intercept: bool, tolerances: Tolerances, invert: bool
) -> DualAttempt:
    """Solve the dual of real float32 `rows` with a scalar `ridge`, and measure the error."""
    problem = Problem(*rows, ridge, intercept)
    shift_x, shift_y = problem.select_shifts(jnp.float64)
    design = WideDesign.from_problem(problem, shift_x)
    targets = WideTargets.from_problem(problem, shift_y)
    unit, rho = design.unit * design.weight_unit, 0 if ridge is None else ridge
    scaled_ridge = DualPenalty.from_ridge(penalty.scale_ridge(ridge, unit), float)
    basis, whitener, squares = wide.eliminate_dual(design, scaled_ridge)
    A = design.take_columns(jnp.arange(len(shift_x))) / unit
    sqrt_weights = design.sqrt_weights / design.weight_unit
    whitener = whitener * unit
    norms = jnp.sqrt(squares) / unit
    mean = round_to_float64(design.mean) / design.unit

    y = sqrt_weights * targets.y / targets.unit
    u = matmul(whitener, adjoint_matmul(whitener, y))
    coef = adjoint_matmul(A, u)
    step = DualStepNorms(
        norm(adjoint_matmul(whitener, y - matmul(A, coef) - rho * u)),
        norm(adjoint_matmul(whitener, y)),
        (norms[:, None] * jnp.abs(u)).sum(0),
        norm(norm(A)[:, None] * coef),
        targets.mean / targets.unit - (mean[:, None] * coef).sum(0),
        abs2(rho * u).sum(0),
        abs2(y).sum(0),
    )
    growth = compute_amplification(basis.whitener * unit, norms)
    sizes = (norm(A).max(), norm(sqrt_weights, None) * norm(mean))
    scalars = DualNorms(growth, basis.rank, problem.row_mask.sum(), *sizes)
    return DualAttempt(
        coef, step, scalars, jnp.asarray(design.rounding), whitener if invert else None
    )


def _describe_attempt(rows: Rows, invert: bool, **_: Any) -> Any:
    n, p, k = rows.sizes
    step = DualStepNorms._make(describe_real(k) for _name in DualStepNorms._fields)
    norms = DualNorms._make(describe_real() for _name in DualNorms._fields)
    whitener = describe_real(n, n) if invert else None
    return DualAttempt._make([describe_real(p, k), step, norms, describe_real(), whitener])


solve_dual = Operation(
    "dual",
    _solve_dual_reference,
    _describe_attempt,
    "jaxols._ops.cpu.dual:solve_dual",
    merges_targets=True,
)


def _solve_wide_with_kernel(
    problem: Problem, options: SolveOptions, batching: Batching
) -> tuple[Solution, Any]:
    mapped, p = batching.is_mapped["problem"], problem.column_count
    if mapped.shares_rows and mapped.ridge:  # `wide.py` forms the dual once for all ridges.
        return _solve_wide_reference(problem, options)
    settings = dict(intercept=problem.intercept, tolerances=get_tolerances(problem.dtype, p))
    coef, step, norms, rounding, whitener = solve_dual(
        problem.rows, problem.checked_ridge, invert=options.invert, **settings
    )

    # A bound on the norm of the coefficients' error. `docs/accuracy.md` derives it.
    contraction = rounding * norms.growth**2
    error = (step.correction + 3 * rounding * norms.growth * step.solution_norm) / (1 - contraction)
    error += 2 * rounding * step.terms
    is_ok = ((norms.max_norm + norms.offset_norm) * error <= options.rtol * step.size).all()
    is_ok &= (norms.independent_count == norms.row_count) & (contraction <= MAX_CONTRACTION)

    rank = wide.count_rank(problem, norms.independent_count.astype(jnp.int32) - problem.intercept)
    estimates = Estimates.from_scaled(coef, step.intercept, step.rss, step.tss)
    solution = Solution(estimates, rank, to_status(is_ok), jnp.int32(0))
    solution = solution.flag_underflow(jnp.abs(coef) * norms.max_norm, step.tss, options.dtype)

    def build_inverse() -> FactoredInverse:
        unit, zeros = compute_unit_scale(norms.max_norm), jnp.zeros(p)
        scaled = whitener / unit
        return FactoredInverse(
            zeros, zeros, unit, 0 * unit, scaled, jnp.zeros_like(scaled), dual=True
        )

    result = round_result(solution, build_inverse() if options.invert else None, options)
    return recompute_elements(
        ~is_ok, functools.partial(_solve_wide_reference, options=options), problem, result
    )


def _solve_wide_reference(problem: Problem, options: SolveOptions) -> tuple[Solution, Any]:
    return problem.tile_batches(lambda args: wide.solve_wide_problem(args[0], options))((problem,))


def _describe_result(problem: Problem, options: SolveOptions) -> tuple[Solution, Any]:
    (n, p), dtype = problem.shape, problem.dtype
    vector: Any = jax.ShapeDtypeStruct((p,), dtype)
    scalar: Any = jax.ShapeDtypeStruct((), jnp.finfo(dtype).dtype)
    matrix: Any = jax.ShapeDtypeStruct((n, n), dtype)
    inverse = FactoredInverse(vector, vector, scalar, scalar, matrix, matrix, dual=True)
    return describe_solution(problem), inverse if options.invert else None


def _prefers_kernel(problem: Problem, options: SolveOptions) -> bool:
    """Require a scalar ridge, float32 and `rtol > 0`: one pass cannot verify a tighter `rtol`."""
    is_scalar = problem.ridge is None or problem.ridge.ndim == 0
    return is_scalar and not is_double(problem.dtype) and options.rtol > 0


solve_wide = Operation(
    "solve_wide", _solve_wide_reference, _describe_result, _solve_wide_with_kernel, _prefers_kernel
)
