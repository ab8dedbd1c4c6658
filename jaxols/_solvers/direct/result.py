"""The results of the closed-form solvers: a solution, and the inverse that derivatives need."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._arrays import (
    abs2,
    adjoint_matmul,
    compute_unit_scale,
    divide,
    matmul,
    split_shift,
    to_precision,
)
from ..._linalg.extended import DoubleDouble, round_to_float64
from ..._linalg.small import get_diagonal, sum_small_array
from ..._model.problem import static_field
from ..._model.solution import Estimates, Solution, SolveOptions
from ..._ops.extended_products import multiply_extended
from .equations import Equations
from .factor import Factor, FactorBounds
from .refinement import RefinementState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FactoredInverse:
    """An `Inverse` that holds `G^+ = whitener @ whitener^H`."""

    shift: Array
    mean_offset: Array
    scale: Array
    metric: Array
    whitener: Array
    null_basis: Array  # Orthonormal in the norm that is minimised.
    dual: bool = static_field(False)

    def solve(self, gram: Any, v: Array) -> Array:
        return matmul(self.whitener, adjoint_matmul(self.whitener, v))

    def solve_in_null_space(self, gram: Any, v: Array) -> Array:
        return matmul(self.null_basis, adjoint_matmul(self.null_basis, v))


def round_result(solution: Solution, inverse: Any, options: SolveOptions) -> tuple[Solution, Any]:
    """Round a float64 `solution`, and its `inverse` if `options.invert`, to `options.dtype`."""
    if not options.invert:
        return solution.round_to(options.dtype), None
    mean = inverse.shift + inverse.mean_offset
    mean_error = (inverse.shift - mean) + inverse.mean_offset
    shift, mean_offset = split_shift(options.dtype, mean, mean_error)
    inverse = dataclasses.replace(inverse, shift=shift, mean_offset=mean_offset)
    return solution.round_to(options.dtype), to_precision(inverse, options.dtype)


def to_solution(
    equations: Equations,
    factor: FactorBounds,
    state: RefinementState,
    status: Array,
    options: SolveOptions,
) -> Solution:
    (unit_x, unit_y), coef = equations.units or (jnp.ones(()), 1), state.z[1:]
    targets = equations.targets
    intercept = compute_intercept(equations, state.z)
    coef = round_to_float64(coef) * (unit_x[:, None] if equations.units else 1)
    estimates = Estimates.from_scaled(coef, intercept, state.rss, targets.tss, unit_y)
    solution = Solution(estimates, factor.rank, status, state.steps.max())
    effects = jnp.abs(round_to_float64(state.z)[1:]) * jnp.sqrt(equations.columns.spread[1:, None])
    solution = solution.flag_underflow(effects, targets.tss, options.dtype)
    is_valid = factor.finite & jnp.isfinite(targets.squares).all()
    return solution.invalidate_where(~is_valid)


def compute_intercept(equations: Equations, z: Any) -> Array:
    """Return the intercepts (k,) for the unknowns `z` (m, k), in the units of `equations`."""
    shift_x, shift_y = equations.shifts
    offsets: DoubleDouble | Array
    if isinstance(z, DoubleDouble):
        offsets = multiply_extended(DoubleDouble.from_array(shift_x.conj()[:, None]), z[1:])[0]
    else:
        offsets = sum_small_array(shift_x[:, None] * z[1:])
    return round_to_float64(z[0] + shift_y - offsets)


def compute_normalising_scales(equations: Equations) -> Array:
    """Return the powers of two (p,) that scale the columns of `equations` to about unit norm."""
    return compute_unit_scale(jnp.sqrt(get_diagonal(equations.gram)[1:]))


def compute_inverse_coordinates(equations: Equations) -> tuple[Array, Array, Array]:
    """Return the `shift`, `mean_offset` and `scale` fields of an `Inverse`, in the user's units."""
    units = equations.units.x if equations.units else 1
    mean_offset = divide(equations.gram[0, 1:], equations.gram[0, 0])
    return (
        equations.shifts[0] / units,
        mean_offset / units,
        compute_normalising_scales(equations) * units,
    )


def build_inverse_from_factor(equations: Equations, factor: Factor) -> FactoredInverse:
    scale, lengths = compute_normalising_scales(equations), equations.user_scales[1:]
    return build_inverse(
        compute_inverse_coordinates(equations), scale, lengths, factor.whitener, factor.null
    )


def build_inverse(
    coordinates: tuple[Array, Array, Array],
    scale: Array,
    lengths: Any,
    whitener: Array,
    null: Array,
) -> FactoredInverse:
    """Build the inverse for centred columns times `scale` (p,), so that it fits the data's dtype.

    `lengths` (p,) converts each coefficient to the user's units. `whitener` and `null` are (m, m).
    """
    # The intercept was eliminated first, so the other combinations are of centred columns.
    whitener, null = whitener[1:, 1:], null[1:, 1:]
    lengths, in_null_space = scale * lengths, sum_small_array(abs2(null), 1) > 0
    lengths = jnp.minimum(
        lengths * compute_unit_scale(jnp.where(in_null_space, lengths, 0).max()), 2.0**40
    )
    lengths = jnp.where(in_null_space.any(), lengths, 0)
    whitener, null = (a * (1 / scale)[:, None] for a in (whitener, null))
    null *= divide(1, jnp.sqrt(sum_small_array(abs2(lengths[:, None] * null))))
    return FactoredInverse(*coordinates, lengths**2, whitener, null)
