"""The lasso and the bounds, which are linear between kinks (points of nondifferentiability)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, tree

from ..._arrays import to_float64
from ..._linalg.extended import DoubleDouble, round_to_float64
from ..._model.penalty import Penalty


class NonsmoothPenalty(NamedTuple):
    """The term `sum(slope * |z|)` of half the objective, subject to `lower <= z <= upper`.

    Each field is (m,). In this package, `gradient` is half the negative gradient of the smooth
    part: `A^H r - ridge * z`.
    """

    slope: Array
    lower: Array
    upper: Array

    @staticmethod
    def from_penalty(penalty: Penalty, p: int, unit_x: Any, unit_y: Any) -> NonsmoothPenalty:
        """Convert one target's `penalty`, for `X` scaled by `unit_x` and `y` by `unit_y`."""
        _, lasso, low, high = (
            jnp.broadcast_to(a[:, 0], p) for a in to_float64(penalty).to_matrices()
        )
        return NonsmoothPenalty(
            lasso / 2 * unit_x * unit_y, low * unit_y / unit_x, high * unit_y / unit_x
        )

    def scale_by(self, factor: Any) -> NonsmoothPenalty:
        return self._replace(slope=self.slope * factor)

    @property
    def start(self) -> Array:
        return jnp.clip(0, self.lower, self.upper)

    def is_interior(self, z: Array) -> Array:
        """Return whether each entry of `z` is strictly between kinks."""
        return (z > self.lower) & (z < self.upper) & ((z != 0) | (self.slope == 0))

    def get_slope(self, z: Array, upward: Array) -> Array:
        """Return the one-sided slope at `z`: from above where `upward`, otherwise from below."""
        return jnp.where((z > 0) | ((z == 0) & upward), self.slope, -self.slope)

    def get_segment(self, signed_slope: Array) -> tuple[Array, Array]:
        """Return the ends `(low, high)` of the interval on which the slope is `signed_slope`."""
        low = jnp.where(signed_slope > 0, jnp.maximum(self.lower, 0), self.lower)
        return low, jnp.where(signed_slope < 0, jnp.minimum(self.upper, 0), self.upper)

    def compute_gains(self, z: Array, gradient: Array) -> tuple[Array, Array]:
        """Return each unknown's gain (rate of descent), and whether descent increases it.

        `z` is optimal if and only if no gain is positive.
        """
        up_gain = jnp.where(z < self.upper, gradient - self.get_slope(z, jnp.array(True)), -jnp.inf)
        down_gain = jnp.where(
            z > self.lower, self.get_slope(z, jnp.array(False)) - gradient, -jnp.inf
        )
        return jnp.maximum(up_gain, down_gain), up_gain >= down_gain

    def is_at_upper(self, z: Array, gradient: Array) -> Array:
        """Return where `z` is at `upper`. If `lower == upper`, `gradient` must be positive."""
        return (z == self.upper) & ((z > self.lower) | (gradient > 0))

    def apply_change(self, z: Any, change: Array, point: Array) -> Any:
        """Return `z + change`, (m, 1), in the precision of `z`, but exactly `point` at a kink."""
        if not isinstance(z, DoubleDouble):
            return point[:, None]
        total, point = z + change[:, None], point[:, None]
        rounded = round_to_float64(total)[:, 0]
        is_smooth = self.is_interior(point[:, 0]) & self.is_interior(rounded)
        is_smooth &= self.get_slope(rounded, is_smooth) == self.get_slope(point[:, 0], is_smooth)
        return tree.map(
            lambda a, b: jnp.where(is_smooth[:, None], a, b), total, DoubleDouble.from_array(point)
        )
