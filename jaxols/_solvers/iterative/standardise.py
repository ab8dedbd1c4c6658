"""Builds the `StandardisedSystem` of a `Problem`. Column scaling is Jacobi preconditioning."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._arrays import abs2, compute_unit_scale, divide, is_double, to_float64
from ..._linalg.cross import Sums
from ..._linalg.small import get_diagonal, sum_first_axis, vectorize_trailing_batch
from ..._model.design import Design, compute_column_scales
from ..._model.penalty import add_ridge
from ..._model.problem import Problem
from ..._model.summary import ColumnScales, compute_column_noise
from .system import Scaling, StandardisedSystem


def standardise_problem(
    problem: Problem, stores_gram: bool, uses_shared_scale: bool = False
) -> StandardisedSystem:
    """Standardise in one pass. `stores_gram` keeps `G`; `uses_shared_scale` takes one scale."""
    sqrt_ridge = jnp.sqrt(to_float64(problem.penalty))
    units = ColumnScales(jnp.ones(()), jnp.ones(()))
    if is_double(problem.dtype):  # The squares of float32 numbers are always within range.
        units = compute_column_scales(problem)
        units = units._replace(x=compute_unit_scale(jnp.maximum(1 / units.x, sqrt_ridge)))
    design = Design.from_problem(problem, units)
    if stores_gram:
        sums = design.sum_rows()
        squares = get_diagonal(sums.gram)[1:]
    else:
        sums, squares = design.sum_columns()
    wide = problem.row_mask.sum() - problem.intercept < problem.column_count
    build_system = vectorize_trailing_batch(
        partial(_build_system, problem.dtype, problem.intercept, uses_shared_scale)
    )
    system = build_system(
        sums, squares, to_float64(problem.select_shifts()), units, sqrt_ridge, wide
    )
    return system._replace(valid=system.valid & problem.ridge_is_valid)


def _build_system(
    dtype: Any,
    intercept: bool,
    uses_shared_scale: bool,
    sums: Sums,
    squares: Array,
    shifts: tuple[Array, Array],
    units: ColumnScales,
    sqrt_ridge: Array,
    wide: Array,
) -> StandardisedSystem:
    """Centre and scale `sums` into a `StandardisedSystem`. Batch axes, if any, come last."""
    (shift_x, shift_y), (gram, cross, yy), weight = shifts, sums, sums.gram[0, 0].real
    offset_x, offset_y = (a * divide(intercept, weight) for a in (gram[0, 1:], cross[0]))
    centred_squares = jnp.maximum(squares - weight * abs2(offset_x), 0)
    tss = jnp.maximum(yy - weight * abs2(offset_y), 0)
    noise = compute_column_noise(
        dtype, centred_squares, weight * abs2(shift_x * units.x + offset_x)
    )
    varying = (centred_squares > noise) | ((sqrt_ridge > 0) & (centred_squares > 0))

    norms = jnp.sqrt(centred_squares + (sqrt_ridge * units.x) ** 2) / units.x * varying
    scale = _compute_scales(
        norms, None if uses_shared_scale else sqrt_ridge, wide | uses_shared_scale
    )
    scale_y = divide(1, jnp.sqrt(tss)) + (tss == 0)
    ratio, penalty = scale / units.x * varying, (sqrt_ridge * scale * varying) ** 2

    def standardise_products(products: Array, mean_offset: Array, factor: Array) -> Array:
        return (
            (products - gram[0, 1:].conj()[:, None] * mean_offset[None])
            * ratio[:, None]
            * factor[None]
        )

    return StandardisedSystem(
        x=Scaling(shift_x, offset_x / units.x, scale),
        y=Scaling(shift_y, offset_y / units.y, scale_y * units.y),
        weight=weight,
        varying=varying,
        noise=noise * ratio**2,
        penalty=penalty,
        gram=add_ridge(standardise_products(gram[1:, 1:], offset_x, ratio), penalty)
        if len(gram) > 1
        else None,
        rhs=standardise_products(cross[1:], offset_y, scale_y),
        tss=tss * scale_y**2,
        is_wide=wide,
        valid=jnp.isfinite(sum_first_axis(squares) + sum_first_axis(yy) + weight),
    )


def _compute_scales(norms: Array, sqrt_ridge: Array | None, shared: Array) -> Array:
    """Return the column scales (p,): `1 / norms`, unless `shared`.

    If `shared`, the scales make the coefficient norm, or the ridge penalty, an unweighted sum of
    squares. Descent from zero stays in the row space, so it converges to the minimum of that norm.
    """
    relative_scale = jnp.ones_like(norms)
    if sqrt_ridge is not None:
        min_sqrt_ridge = jnp.where(sqrt_ridge > 0, sqrt_ridge, jnp.inf).min(0)
        relative_scale = jnp.where(sqrt_ridge > 0, divide(min_sqrt_ridge, sqrt_ridge), 1)
    max_norm = (relative_scale * norms).max(0)
    shared_scale = relative_scale / jnp.where(max_norm > 0, max_norm, 1)
    return jnp.where(shared | (norms == 0), shared_scale, divide(1, norms))
