"""A fit's targets and residuals, in a basis where its columns are orthonormal."""

import jax.numpy as jnp
from jax import Array

from .._arrays import divide, matmul
from .._linalg.extended import round_to_float64
from .._linalg.small import multiply_small, sum_small_array
from .._model.design import Design
from .._model.whitening import Whitened, rewhiten_basis
from .._solvers.direct.equations import Equations
from .._solvers.direct.factor import Factor
from .._solvers.direct.refinement import RefinementState


def whiten_from_rows(design: Design, basis: Array, coef: Array) -> Whitened:
    """Whiten in one pass over the rows. The targets are `y`, then the residuals `y - x @ coef`."""
    return rewhiten_basis(
        design, basis, lambda b: jnp.concatenate([b.y, b.y - matmul(b.x, coef)], 1)
    )


def whiten_from_factor(
    design: Design, basis: Array, equations: Equations, factor: Factor, end: RefinementState
) -> Whitened:
    """Return the result of `whiten_from_rows` without a pass, if `factor` is already accurate."""
    (scale_x, scale_y), z = equations.units or (1, 1), round_to_float64(end.z)
    weight, shift_change = equations.gram[0, 0], design.shift_x * scale_x - equations.shifts[0]
    mean_offset_x = (divide(equations.gram[0, 1:], weight) - shift_change) / scale_x
    target_means = (
        divide(equations.cross[0], weight),
        z[0] + sum_small_array(shift_change[:, None] * z[1:]),
    )
    effects = multiply_small(factor.whitener.T, equations.cross)[1:] / scale_y
    return Whitened(
        basis,
        sum_small_array(mean_offset_x[:, None] * basis),
        weight,
        jnp.concatenate([target_mean / scale_y for target_mean in target_means]),
        jnp.pad(effects, ((0, 0), (0, z.shape[1]))),
        jnp.concatenate([a / scale_y / scale_y for a in (equations.targets.tss, end.rss)]),
        mean_offset_x,
        equations.columns.spread[1:] / scale_x / scale_x + weight * mean_offset_x**2,
    )
