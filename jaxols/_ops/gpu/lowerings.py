"""The CUDA implementation of each primitive, for one problem. `vmap` batches the kernels."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._arrays import UNIT_ROUNDOFF
from ..._execution import control
from ..._execution.batches import any_in_batch
from ..._linalg.cross import Sums
from ..._linalg.elimination import Basis, eliminate
from ..._linalg.extended import DoubleDouble
from ..._linalg.small import get_diagonal
from ..blocks import select_shifts
from ..records import (
    Attempt,
    CrossProducts,
    FactorNorms,
    InverseParts,
    Residual,
    RowChecks,
    Rows,
    StepNorms,
    Tolerances,
    Transform,
)
from .configs import choose_gram_config
from .cross_products import compute_upper_gram
from .elimination import factor_in_order
from .launch import call_with_batch_axis
from .normal_equations import solve_gram
from .residual_products import multiply_residuals


def _to_basis(rows: Array) -> Basis:
    """From a kernel's (m + 1, m) output: the combinations, and then the independent flags."""
    return Basis(rows[:-1].T, rows[-1] != 0)


def compute_cross_products(
    rows: Rows, transform: Transform | None, *, intercept: bool, **_: Any
) -> CrossProducts:
    shifts = transform[:2] if transform else select_shifts(rows, intercept, 1, jnp.float64)
    m = rows.X.shape[1] + 1
    upper = call_with_batch_axis(compute_upper_gram, rows, jnp.concatenate(shifts))
    gram = jnp.where(jnp.tri(m, dtype=bool), upper[:m, :m].T, upper[:m, :m])
    return CrossProducts(Sums(gram, upper[:m, m:], get_diagonal(upper)[m:]), *shifts)


def compute_residual_products(rows: Rows, transform: Transform, z: Any, **_: Any) -> Residual:
    shifts = jnp.concatenate(transform[:2])
    scales = jnp.ones_like(shifts)
    if transform.scale_x is not None and transform.scale_y is not None:
        scales = jnp.concatenate([transform.scale_x, transform.scale_y])
    parts = z if isinstance(z, DoubleDouble) else DoubleDouble.from_array(z)
    operands = jnp.stack([shifts, scales]), jnp.stack([parts.high.T, parts.low.T], 1)
    sums = call_with_batch_axis(multiply_residuals, rows, *operands)
    return Residual(sums[:, :-1].T, sums[:, -1])


def factor_gram(gram: Array, noise: Array, **_: Any) -> Basis:
    """If the kernel leaves out a nonzero column, the reference pivots."""

    basis = _to_basis(call_with_batch_axis(factor_in_order, gram, noise))
    is_left_out = ~basis.independent & (get_diagonal(gram) != 0)
    return control.cond(
        any_in_batch(is_left_out.any()), lambda: eliminate(gram, noise), lambda: basis
    )


def solve_normal_equations(
    rows: Rows,
    ridge: Array | None,
    *,
    intercept: bool,
    tolerances: Tolerances,
    invert: bool,
    **_: Any,
) -> Attempt:
    """Where `dependence_count` is positive, the other results are unspecified."""
    (n, p), k = rows.X.shape, rows.y.shape[1]

    def solve_batch(rows: Rows, shifts: Array, ridge: Array | None) -> tuple:
        gram = compute_upper_gram(rows, shifts)
        config = choose_gram_config(len(gram), n, 1 + p + k)
        rounding = config.bound_summation_error(n) + (p + 1) * UNIT_ROUNDOFF
        limits = tolerances.spread_noise, tolerances.offset_noise, rounding
        solution = solve_gram(
            gram, shifts, ridge, limits, target_count=k, intercept=intercept, invert=invert
        )
        batch_size = len(solution.z)
        gram = jnp.broadcast_to(gram, (batch_size, *gram.shape[1:]))
        return solution, jnp.full(batch_size, rounding), gram if invert else None

    shifts = select_shifts(rows, intercept, 1, jnp.float64)
    ridge = None if ridge is None else jnp.broadcast_to(ridge, p)
    (z, factor, targets, basis), rounding, upper = call_with_batch_axis(
        solve_batch, rows, jnp.concatenate(shifts), ridge
    )

    terms = targets.terms + jnp.sqrt(targets.squares)
    step = StepNorms(
        jnp.sqrt(targets.energy),
        jnp.maximum(targets.rss, 0),
        terms,
        terms,  # The step starts from zero.
        jnp.sqrt(targets.size_squared),
        factor.ones_norm * jnp.abs(targets.intercept),
        targets.squares,
    )
    norms = FactorNorms(
        jnp.sqrt(factor.growth_squared),
        jnp.sqrt(factor.coef_squares),
        factor.ones_norm * jnp.sqrt(factor.intercept_squares),
        factor.rank,
        factor.dependent_count,
        factor.norm_sum,
    )
    inverse = None
    if invert:
        is_used = intercept | (jnp.arange(p + 1) > 0)
        totals = jnp.where(intercept, upper[0, : p + 1], 0)
        squares = jnp.where(is_used, get_diagonal(upper)[: p + 1], 0)
        inverse = InverseParts(_to_basis(basis), shifts[0], totals, squares)
    checks = RowChecks._make([0.0, 0.0, 0.0, jnp.inf, 0.0])
    tss = jnp.maximum(targets.tss, 0)
    return Attempt(z, step, targets.intercept, tss, norms, checks, rounding, inverse)
