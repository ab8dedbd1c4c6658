"""The normal equations of a tall problem. The intercept is their first unknown."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays import UNIT_ROUNDOFF, abs2, divide, to_float64
from ..._execution.xla_hints import fuse_outputs
from ..._linalg.extended import round_to_float64
from ..._linalg.small import get_diagonal, multiply_small, sum_small_array
from ..._model import penalty
from ..._model.solution import SolveOptions
from ..._model.summary import ColumnScales, Summary, compute_column_noise
from ..._ops.records import Residual

# A sum of squares below this may have underflowed in the low part of its `DoubleDouble`.
_UNDERFLOW_LIMIT = 2.0**-916


class ColumnStatistics(NamedTuple):
    """Statistics of the columns of `A`, computed from the sums. Each field is (m,)."""

    mean: Array  # Of the unshifted column. Zero for the intercept column.
    spread: Array  # The sum of squares about the mean.
    norm: Array  # Includes the ridge. Rounding errors are relative to this.
    reciprocal: Array  # `1 / norm`, or zero where `norm` is zero.
    noise: Array  # `compute_column_noise`. Zero for the intercept column.
    pivot_tolerance: Array  # `noise + rounding * norm**2`. A pivot at or below it counts as zero.


class TargetStatistics(NamedTuple):
    """Statistics of the columns of `y`, computed from the sums. Each field is (k,)."""

    mean: Array
    tss: Array
    squares: Array  # The sum of squares about the shift.
    norm: Array


class Equations(NamedTuple):
    """`(A^H A + diag(ridge)) z = A^H y`, in float64, for the m weighted columns `A = [1 x]`.

    `x` and `y` are the user's columns times `units`, minus their shifts. Without an intercept, the
    first column is zero.
    """

    gram: Array  # (m, m): `A^H A`.
    cross: Array  # (m, k): `A^H y`.
    shifts: tuple[Array, Array]  # (p,) and (k,)
    ridge: Array | None  # (m,): NaN if it is not valid.
    columns: ColumnStatistics
    targets: TargetStatistics
    units: ColumnScales | None
    rounding: Any  # The error of a sum, elimination included, relative to its two column norms.

    @staticmethod
    def from_summary(
        summary: Summary, ridge: Array | None, intercept: bool, options: SolveOptions
    ) -> Equations:
        """Build the equations from `summary`. `ridge` is () or (p,), in the user's units."""
        sums, shifts, units, error = summary.round_sums()
        gram = sums.gram if intercept else jnp.pad(sums.gram[1:, 1:], (1, 0))
        units = to_float64(units)
        rounding = error + len(gram) * UNIT_ROUNDOFF
        diagonal = get_diagonal(gram)
        total_weight = gram[0, 0].real
        if ridge is not None:
            ridge = jnp.broadcast_to(penalty.replace_invalid_with_nan(ridge), shifts[0].shape)
            ridge = prepend_intercept(penalty.scale_ridge(ridge, units and units.x))

        is_feature = np.arange(len(gram)) > 0
        mean_offset = divide(gram[0], jnp.full_like(diagonal, total_weight))
        mean = jnp.where(is_feature, prepend_intercept(shifts[0]) + mean_offset, 0)
        squares = diagonal
        squares += 0 if ridge is None else ridge
        noise = jnp.where(
            is_feature, compute_column_noise(options.dtype, diagonal, total_weight * abs2(mean)), 0
        )
        norm, spread = jnp.sqrt(squares), jnp.abs(diagonal - total_weight * abs2(mean_offset))
        columns = ColumnStatistics(
            mean, spread, norm, divide(1, norm), noise, noise + rounding * squares
        )

        squares = sums.squares
        mean_offset = divide(sums.cross[0], jnp.full_like(squares, total_weight))
        tss = jnp.maximum(squares - total_weight * abs2(mean_offset), 0)
        targets = TargetStatistics(shifts[1] + mean_offset, tss, squares, jnp.sqrt(squares))
        ridge, columns = fuse_outputs((ridge, columns))
        return Equations(
            gram, sums.cross, shifts, ridge, columns, fuse_outputs(targets), units, rounding
        )

    @property
    def column_count(self) -> int:
        return len(self.gram) - 1

    @property
    def penalised(self) -> Array:
        """(m, m): `G`, the matrix of the equations."""
        return penalty.add_ridge(self.gram, self.ridge)

    @property
    def user_scales(self) -> Any:
        """(m,): each unknown's scale in the user's units, up to a factor that keeps it in range."""
        if self.units is None:
            return np.minimum(np.arange(len(self.gram)), 1.0)
        geometric_midpoint = jnp.sqrt(self.units.x.max()) * jnp.sqrt(self.units.x.min())
        return prepend_intercept(jnp.clip(self.units.x / geometric_midpoint, 2.0**-450, 2.0**450))

    @property
    def is_in_range(self) -> Array:
        """Whether no column's squares have overflowed, or lost their digits to underflow."""
        squares = jnp.concatenate([get_diagonal(self.gram)[1:], self.targets.squares])
        means = jnp.concatenate(self.shifts)
        is_tiny = squares + self.gram[0, 0].real * abs2(means) < _UNDERFLOW_LIMIT
        return (jnp.isfinite(squares) & ~(is_tiny & ((squares > 0) | (means != 0)))).all()

    def compute_residual(self, z: Any) -> Residual:
        """Compute the residual products of `z` (m, k) from the sums, with no pass over the rows."""
        gradient = self.cross - multiply_small(self.gram, round_to_float64(z))
        explained = sum_small_array((round_to_float64(z).conj() * (self.cross + gradient)).real)
        return Residual(gradient, self.targets.squares - explained)


def prepend_intercept(per_column: Any) -> Array:
    """Pad `per_column` from (p,) to (m,), with a leading zero for the intercept."""
    return jnp.pad(per_column, (1, 0))
