"""The fused primitive: cross-products, factor, solution and error norms in one call.

It is defined here because its reference implementation is built from the steps of this package.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._arrays import abs2, adjoint_matmul, divide, is_double, matmul
from ..._execution.rows import bound_reference_summation_error
from ..._linalg.elimination import Basis
from ..._linalg.extended import DoubleDouble
from ..._linalg.small import get_diagonal
from ..._model.design import Design, get_row_margin
from ..._model.problem import Problem
from ..._model.solution import SolveOptions
from ..._model.summary import Summary, compute_column_noise
from ..._ops.cross_products import compute_cross_products
from ..._ops.factor import describe_basis, factor_gram
from ..._ops.gpu import support
from ..._ops.primitive import Operation, describe_real
from ..._ops.records import (
    Attempt,
    CrossProducts,
    FactorNorms,
    InverseParts,
    RowChecks,
    Rows,
    StepNorms,
    Tolerances,
)
from .equations import Equations
from .factor import PROJECTION_ERROR, build_factor, find_dependent, measure_factor
from .refinement import RefinementState, measure_step, solve_step
from .result import compute_intercept


def get_tolerances(dtype: Any, p: int) -> Tolerances:
    noise_coefficients: Any = (compute_column_noise(dtype, *unit) for unit in [(1, 0), (0, 1)])  # type: ignore[arg-type]
    # Refining more dependences than this would cost more than a second Gram matrix.
    null_capacity = min(p, 8 + p // 16)
    return Tolerances._make(
        [*noise_coefficients, get_row_margin(dtype), PROJECTION_ERROR, null_capacity]
    )


def _solve_reference(
    rows: Rows,
    products: CrossProducts | None,
    ridge: Array | None,
    z: Any,
    is_active: Array | None,
    *,
    intercept: bool,
    tolerances: Tolerances,
    invert: bool,
) -> Attempt:
    """Solve the penalised normal equations of real `rows`, for the least-norm solution.

    The CUDA kernel only counts dependent columns: if it finds any, its result is unspecified.

    Args:
        products: The cross-products of `rows`, or None to compute them.
        ridge: () or (p,), in float64.
        z: (m, k): the unknowns to correct once from the rows. If None, solve from the sums, and
            then correct once if the data is float64. If columns are dependent, the last of those
            steps is repeated, so that the repetition measures the error.
        is_active: (k,), given with `z`. The results of the other targets are unspecified.
        invert: Whether to return the factor.
    """
    options, is_float64 = SolveOptions.from_dtype(rows.y.dtype), is_double(rows.y.dtype)
    sums, *shifts = products or compute_cross_products(rows, None, intercept=intercept, devices=1)
    summary = Summary(
        sums, (shifts[0], shifts[1]), None, bound_reference_summation_error(*rows.sizes[:2])
    )
    equations = Equations.from_summary(summary, ridge, intercept, options)
    design, columns = Design(Problem(*rows, None, intercept), *shifts), equations.columns
    basis = factor_gram(equations.penalised, columns.pivot_tolerance)
    squares = get_diagonal(equations.gram)

    checks: Any = [0.0, 0.0, jnp.inf, 0.0]
    if is_float64:
        basis, ratios = _refine_dependences(design, equations, basis)
        is_constant = ~design.problem.shift_columns(design.shift_x).any(0)
        min_squares = jnp.where(is_constant, jnp.inf, squares[1:]).min(initial=jnp.inf)
        checks = *ratios, min_squares, (squares + squares[0] * columns.mean**2)[1:].max(initial=0)
    factor = build_factor(
        equations, basis, columns.noise if is_float64 else columns.pivot_tolerance
    )
    gap = jnp.where(
        factor.bounds.deficient, design.measure_row_gap(factor.probe, columns.reciprocal), 0
    )

    def take_step(z: Any, from_rows: bool) -> tuple[Any, StepNorms]:
        residual = (
            design.compute_residual(squares, z) if from_rows else equations.compute_residual(z)
        )
        step = solve_step(equations, factor, initial_state._replace(z=z), residual)
        return step.z, measure_step(equations, residual, step)

    initial_state = RefinementState.from_zero(equations, options)
    result = take_step(initial_state.z, False) if z is None else take_step(z, True)
    if z is None:
        result = take_step(result[0], True) if is_float64 else result
        repeated = take_step(result[0], is_float64)
        result = jax.tree.map(
            lambda a, b: jnp.where(factor.bounds.deficient, a, b), repeated, result
        )
    least_norm = Basis(factor.whitener + factor.null, basis.independent)
    return Attempt(
        *result,
        compute_intercept(equations, result[0]),
        equations.targets.tss,
        measure_factor(columns, basis.independent, factor.whitener),
        RowChecks(gap, *checks),
        equations.rounding,
        InverseParts(least_norm, design.shift_x, equations.gram[0], squares) if invert else None,
    )


def _refine_dependences(design: Design, equations: Equations, basis: Basis) -> tuple[Basis, list]:
    """Correct each null vector once from the rows. Also return the null ratios of `RowChecks`."""
    columns, (n, m) = equations.columns, (design.problem.row_count, len(equations.gram))
    null = jnp.where(find_dependent(basis.independent, columns), basis.columns, 0)
    problem = Problem(*design.problem.rows._replace(y=jnp.zeros((n, m))))
    homogeneous = Design(problem, design.shift_x, jnp.zeros(m))
    gradient, squares = homogeneous.compute_residual(
        get_diagonal(equations.gram), DoubleDouble.from_array(null)
    )
    penalty = 0 if equations.ridge is None else equations.ridge[:, None] * null
    whitened = adjoint_matmul(basis.whitener, gradient - penalty)
    squares, noise = squares + (penalty * null).sum(0), (columns.noise[:, None] * null**2).sum(0)
    ratios = [divide(a, noise).max() for a in (squares - abs2(whitened).sum(0), squares)]
    return basis._replace(columns=basis.columns + matmul(basis.whitener, whitened)), ratios


def _describe_attempt(rows: Rows, invert: bool, **_: Any) -> Any:
    p, k = rows.sizes[1:]
    scalar: Any = describe_real()
    per_target, z, per_column = (describe_real(*shape) for shape in [(k,), (p + 1, k), (p + 1,)])
    basis = describe_basis(describe_real(p + 1, p + 1))
    return Attempt._make(
        [
            DoubleDouble(z, z) if is_double(rows.y.dtype) else z,  # type: ignore[arg-type]
            StepNorms._make(per_target for _name in StepNorms._fields),
            per_target,
            per_target,
            FactorNorms._make(scalar for _name in FactorNorms._fields),
            RowChecks._make(scalar for _name in RowChecks._fields),
            scalar,
            InverseParts._make([basis, describe_real(p), per_column, per_column])
            if invert
            else None,
        ]
    )


solve_normal_equations = Operation(
    "normal_equations",
    _solve_reference,
    _describe_attempt,
    "jaxols._ops.cpu.normal_equations:solve_normal_equations",
    merges_targets=True,
    cuda="jaxols._ops.gpu.lowerings:solve_normal_equations",
    prefers_cuda=support.supports_solve,
)
