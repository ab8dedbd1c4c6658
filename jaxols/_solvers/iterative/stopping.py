"""The stopping rule of all iterative solvers: a bound on the error of the coefficients.

A small gradient is insufficient: the error can be as large as the gradient over the smallest
eigenvalue of `G`. A method therefore also runs on a probe column, from a random point towards zero.
Along an eigenvector, the fraction of the error removed is at most the eigenvalue times the method's
`time`. Once the probe has converged to zero, or to the numerical null space of `G`, its `time` is
therefore at least the reciprocal of the smallest eigenvalue outside that null space.

For random probes, see Dixon (1983), "Estimating extremal eigenvalues and condition numbers of
matrices".
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._arrays import abs2, divide
from ..._linalg.small import indices_like, sum_first_axis
from .loop import DescentState, estimate_rounding, has_stagnated
from .system import StandardisedSystem, compute_column_norms, dot_columns

# The probe starts with a standard normal component along each eigenvector. It has converged when
# its entries are this fraction of `rtol`. Its norm is then about the probability of a missed one.
_PROBE_RTOL_FRACTION = 0.3
_MIN_PROBE_RTOL = 1e-4  # A smaller probability is not worth the extra steps.
_MAX_PROBE_NORM = 0.01  # A larger final norm is unsafe for any `rtol`.
# If `G` is singular, a target runs for this multiple of the probe's `time`: enough to gain several
# times as many digits, but too little to fit the rounding noise along a null direction.
_SINGULAR_TIME = 8
_OVERFIT_TIME = 1000  # After this multiple of the probe's `time`, a target fits noise.
_DIVERGENCE_FACTOR = 1e9  # A gradient norm that grows by this factor means divergence.
_ROUNDING_COUNT = 4  # Per gradient: its product, its sum, and those of the change.
_RTOL_FRACTION = 0.8  # The remainder of `rtol` is for those roundings.
# Cancellation in the intercept or in the input units can tighten `rtol` by at most this factor.
_MIN_SIZE_FRACTION = 1e-3


class Progress(NamedTuple):
    """The descent state accumulated over all restarts. The last of `k + 1` columns is the probe."""

    point: Array  # (p, k + 1)
    value: Array  # (k + 1,): the squared error.
    gradient: Array
    min_gradient_norm: Array
    time: Array

    def accumulate(self, state: DescentState) -> Progress:
        return Progress(
            point=self.point + state.change,
            value=self.value + dot_columns(state.change, self.gradient + state.gradient),
            gradient=state.gradient,
            min_gradient_norm=jnp.minimum(self.min_gradient_norm, state.min_gradient_norm),
            time=self.time + state.time,
        )


class ErrorEstimate(NamedTuple):
    error: Array  # The largest relative error over the targets.
    inverse_norm: Array  # 1 / the smallest eigenvalue of `G`; an upper bound if `certain`.
    has_bound: Array
    regular: Array  # Whether `G` is known to be nonsingular.
    diverged: Array


class StoppingRule(NamedTuple):
    """The loop-invariant inputs of the stopping test. Batch axes, if any, come last."""

    system: StandardisedSystem
    offsets: Array  # (p, 1): the decrease in the intercept per unit of each coefficient.
    level: Array  # (k + 1,): the intercept when all coefficients are zero.
    ridge_bound: Array  # (): the bound on `inverse_norm` that the ridge alone gives.
    probe_tolerance: Array  # (): the squared norm at which the probe has converged to zero.
    rtol: float
    rows: int

    @staticmethod
    def from_system(system: StandardisedSystem, rtol: float, rows: int) -> StoppingRule:
        x, y, sqrt_weight = system.x, system.y, jnp.sqrt(system.weight)
        base_intercept = (y.shift + y.mean_offset) * y.scale * sqrt_weight
        penalty = jnp.where(system.penalty > system.noise, system.penalty, 0)
        entry_tolerance = _PROBE_RTOL_FRACTION * max(rtol, _MIN_PROBE_RTOL)
        return StoppingRule(
            system=system,
            offsets=(x.shift + x.mean_offset)[:, None] * system.to_coef * sqrt_weight,
            level=jnp.concatenate([base_intercept, jnp.zeros_like(base_intercept[:1])]),
            ridge_bound=1 / jnp.where(system.varying, penalty, 1).min(0),
            probe_tolerance=jnp.minimum(
                entry_tolerance**2 * sum_first_axis(system.varying * 1.0), _MAX_PROBE_NORM**2
            ),
            rtol=rtol,
            rows=rows,
        )

    def compute_size(self, point: Array) -> Array:
        """Return the denominator of the relative error, valid for input units and the intercept."""
        size = compute_column_norms(point)
        intercept = jnp.abs(self.level - sum_first_axis(self.offsets * point))
        intercept_size = (intercept + size) / jnp.maximum(compute_column_norms(self.offsets), 1)
        min_size = jnp.minimum(compute_column_norms(self.system.units * point), intercept_size)
        return jnp.maximum(jnp.maximum(min_size, size * _MIN_SIZE_FRACTION), 1e-200)

    def estimate_error(
        self, start: Progress, state: DescentState, precision: float
    ) -> tuple[Array, ErrorEstimate]:
        """Return each column's deadline, as a `time` since `start`, and the `ErrorEstimate`."""
        point, value, _, min_gradient_norm, time = start.accumulate(state)
        gradient_norm = compute_column_norms(state.gradient)
        gradient_error = _ROUNDING_COUNT * estimate_rounding(start.gradient, state, precision)
        diverged = ~(gradient_norm <= _DIVERGENCE_FACTOR * compute_column_norms(start.gradient))
        is_stalled = diverged | has_stagnated(start.gradient, state, precision)

        # Bound the norm of the inverse of `G` from the probe.
        squares = abs2(point[:, -1])
        probe_squares = sum_first_axis(squares)
        probe_noise = sum_first_axis(self.system.noise * squares)
        probe_is_zero = probe_squares <= self.probe_tolerance
        probe_value = value[-1] + gradient_error[-1] * compute_column_norms(state.change)[-1]
        is_singular = ~probe_is_zero & (probe_value <= probe_noise)
        probe_done, has_ridge = probe_is_zero | is_singular, self.ridge_bound < jnp.inf
        inverse_norm = jnp.minimum(jnp.maximum(time[-1], 1), self.ridge_bound)
        inverse_norm = jnp.where(has_ridge & ~probe_done, self.ridge_bound, inverse_norm)
        is_nonsingular = probe_is_zero | (has_ridge & ~is_singular)
        has_bound = probe_done | has_ridge

        # Data rounding leaves a small gradient along null directions, which contain about p / n of
        # the squared residual. A target at that noise floor pauses until the probe converges.
        null_gradient = divide(probe_noise, probe_squares) * value * (len(point) / self.rows)
        at_noise_floor = ~is_nonsingular & (min_gradient_norm**2 <= null_gradient)
        deadline = jnp.where(at_noise_floor, 0, jnp.inf)
        deadline = jnp.where(is_singular, _SINGULAR_TIME * inverse_norm - start.time, deadline)

        # A true gradient can be as small, so a tall fit ignores it only on a stall or at its
        # deadline. A wide fit never ignores it, because it must also have the minimum norm.
        size = self.compute_size(point)
        error = gradient_norm * jnp.maximum(inverse_norm, jnp.where(is_singular, time, 0)) / size
        error = jnp.where(
            at_noise_floor & ~self.system.is_wide & (is_stalled | (state.time >= deadline)),
            0,
            error,
        )
        error = jnp.where(
            is_singular & (time > _OVERFIT_TIME * inverse_norm), jnp.maximum(error, 1), error
        )
        deadline = jnp.where((error > _RTOL_FRACTION * self.rtol) & ~is_stalled, deadline, 0)

        # With a ridge, the probe runs only while a target does, in case it gives a tighter bound.
        probe_runs = (
            ~probe_done & ~is_stalled[-1] & (~has_ridge | (sum_first_axis(deadline[:-1]) > 0))
        )
        is_probe = indices_like(deadline) == len(deadline) - 1
        deadline = jnp.where(is_probe, jnp.where(probe_runs, jnp.inf, 0), deadline)

        error = (error + gradient_error * inverse_norm / size)[:-1].max(0)
        error = jnp.maximum(error, jnp.where(has_bound, 0, jnp.sqrt(probe_squares / len(point))))
        return deadline, ErrorEstimate(
            error, inverse_norm, has_bound, is_nonsingular, diverged.any(0)
        )
