"""The upper tail of the F distribution, which with one numerator degree of freedom is Student's t.

`jax.scipy.special.betainc` loses accuracy in the far tail and for many degrees of freedom, so
the incomplete beta function is computed here: as a logarithm, and always in float64.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from .._arrays import divide, double_precision, standard_promotion
from .._execution import control
from .._execution.xla_hints import materialize_once

_TERMS_PER_ITERATION = 4
_MAX_NEWTON_STEPS = 30
_STIRLING_COEFFICIENTS = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360
_STIRLING_ERROR_TABLE = [
    math.lgamma(z) - (z - 0.5) * math.log(z) + z - math.log(2 * math.pi) / 2
    for z in (i / 2 for i in range(1, 25))
]


def compute_log_tail(root: Array, numerator: Array | int, denominator: Array) -> Array:
    """Return `log P(F > root**2)` for these degrees of freedom. Differentiable in `root`."""
    a, b = (jnp.asarray(dof, jnp.int32) for dof in (denominator, numerator))
    return _compute_tail_and_slope(jnp.abs(root), a, b)[0]


@jax.custom_jvp
def _compute_tail_and_slope(
    root: Array, denominator: Array, numerator: Array
) -> tuple[Array, Array]:
    """Return the log tail probability, and its derivative with respect to `log(root)`."""
    with double_precision():
        a, b = (dof.astype(jnp.float64) / 2 for dof in (denominator, numerator))
        tail, slope = _compute_flat_log_beta(*jnp.broadcast_arrays(root.astype(jnp.float64), a, b))
        return tail.astype(root.dtype), slope.astype(root.dtype)


@_compute_tail_and_slope.defjvp
@standard_promotion()
def _tail_and_slope_jvp(primals: tuple, tangents: tuple) -> tuple:
    root, denominator, numerator = primals
    tail, slope = _compute_tail_and_slope(*primals)
    a, b = denominator.astype(root.dtype), numerator.astype(root.dtype)
    is_finite = jnp.isfinite(root)
    root, slope_or_zero = jnp.where(is_finite, root, 0), jnp.where(is_finite, slope, 0)
    curvature = slope_or_zero * ((a + b) * divide(a, a + b * root**2) - a - slope_or_zero)
    log_root_tangent = tangents[0] * divide(1, root)
    return (tail, slope), (slope_or_zero * log_root_tangent, curvature * log_root_tangent)


@custom_vmap
@double_precision()
def _compute_flat_log_beta(root: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """Flatten the batch for `_compute_log_beta`, since XLA vectorises only the last axis."""
    tail, slope = _compute_log_beta(*materialize_once((root.ravel(), a.ravel(), b.ravel())))
    return tail.reshape(root.shape), slope.reshape(root.shape)


@_compute_flat_log_beta.def_vmap
@double_precision()
def _batch_flat_log_beta(size: int, batched: list[bool], *args: Array) -> tuple:
    return _compute_flat_log_beta(*jnp.broadcast_arrays(*args)), (True, True)


def _compute_log_beta(root: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """Return `log I_x(a, b)` at `x = a / (a + b root**2)`, and its derivative in `log(root)`."""
    is_interior = (root > 0) & (root < jnp.inf) & (a > 0) & (b > 0)
    boundary_value = jnp.where((a > 0) & (b > 0), jnp.where(root == 0, 0, -root), jnp.nan)
    root, a, b = jnp.where(is_interior, root, 1), jnp.maximum(a, 0.5), jnp.maximum(b, 0.5)
    odds = b / a * jnp.clip(root, 1e-100, 1e100) ** 2
    x, y = 1 / (1 + odds), odds / (1 + odds)

    # `log(x**a y**b / B(a, b))`, arranged so that no large terms cancel.
    b_fraction, log_root = b / (a + b), jnp.log(root)
    excess = b_fraction * (root - 1) * (root + 1)
    log_ratio_by_sum = jnp.logaddexp(jnp.log(a / (a + b)), jnp.log(b_fraction) + 2 * log_root)
    log_ratio = jnp.where(jnp.abs(excess) < 0.5, jnp.log1p(excess), log_ratio_by_sum)
    constant = jnp.log(a * b_fraction / (2 * math.pi)) / 2
    constant += (
        _compute_stirling_error(a + b) - _compute_stirling_error(a) - _compute_stirling_error(b)
    )
    log_density = 2 * b * log_root - (a + b) * log_ratio + constant

    # Near the centre, the continued fraction for the opposite tail converges faster.
    use_complement = y * (a + b + 5) < b + 2.5
    a, b, x, y = (jnp.where(use_complement, v, u) for u, v in ((a, b), (b, a), (x, y), (y, x)))
    log_tail_by_fraction = log_density - jnp.log(_evaluate_continued_fraction(a, b, x, y))
    tail = jnp.where(
        use_complement, jnp.log1p(-jnp.exp(log_tail_by_fraction)), log_tail_by_fraction
    )
    return jnp.where(is_interior, tail, boundary_value), jnp.where(
        is_interior, -2 * jnp.exp(log_density - tail), 0
    )


def _compute_stirling_error(z: Array) -> Array:
    """Return `log Gamma(z)` minus Stirling's approximation, for `z` a multiple of one half."""
    series = (
        functools.reduce(lambda total, c: total / (z * z) + c, _STIRLING_COEFFICIENTS[::-1], 0 * z)
        / z
    )
    tabulated = jnp.array(_STIRLING_ERROR_TABLE).at[(2 * z).astype(jnp.int32) - 1].get(mode="clip")
    return jnp.where(2 * z <= len(_STIRLING_ERROR_TABLE), tabulated, series)


def _evaluate_continued_fraction(a: Array, b: Array, x: Array, y: Array) -> Array:
    """Evaluate the continued fraction for `x**a y**b / (B(a, b) I_x(a, b))`, where `y = 1 - x`.

    Terms are taken in pairs, and use `y` wherever `1 - x` would cancel. Evaluation runs backwards,
    from a depth at which the truncation error is below rounding error.
    """
    distance = a * y - b * x + 1

    def apply_term(j: Array, remainder: Array) -> Array:
        low, high, common_factor = a + 2 * j - 1, a + 2 * j + 1, j * (b - j) * x
        denominator = (j * low + common_factor) * high + low * (a + j) * (distance + j * (1 + y))
        numerator = (
            high * jnp.where(j == 1, 1, low - 2) * (a + j - 1) * (a + b + j - 1) * common_factor * x
        )
        return numerator / (denominator + remainder)

    def apply_terms(iteration: Array, remainder: Array) -> Array:
        for j in range(_TERMS_PER_ITERATION):
            remainder = apply_term(
                (iteration_count - iteration) * _TERMS_PER_ITERATION - jnp.float64(j), remainder
            )
        return remainder

    depth = jnp.maximum(8 + 10 * jnp.cbrt(jnp.minimum(a, b).max(initial=0)), 32)
    iteration_count = jnp.ceil(depth / _TERMS_PER_ITERATION).astype(jnp.int32)
    fraction_tail = control.fori_loop(jnp.int32(0), iteration_count, apply_terms, jnp.zeros_like(x))
    return (a * distance + fraction_tail) / (a + 1)


@jax.custom_jvp
def compute_critical_t(alpha: Array, dof: Array) -> Array:
    """Return the `t` that `|T|` exceeds with probability `alpha`. NaN unless `0 < alpha < 1`."""
    with double_precision():
        target_probability = jnp.where(
            (alpha > 0) & (alpha < 1), alpha.astype(jnp.float64), jnp.nan
        )
        a, b = dof.astype(jnp.float64) / 2, jnp.full((), 0.5)

        # The log of the tail is concave in `log(t)`, so Newton's method always converges.
        def take_newton_step(state: tuple) -> tuple:
            step_count, t, _ = state
            tail, slope = _compute_log_beta(t, a, b)
            step = (jnp.log(target_probability) - tail) / slope
            return step_count + 1, t * jnp.exp(step), jnp.any(jnp.abs(step) > 1e-9)

        # A bound on the normal quantile. `erf_inv` of float64 does not lower while x64 is off.
        normal_bound = jnp.sqrt(-2 * jnp.log(target_probability))
        initial_state = 0, normal_bound * jnp.ones_like(a), jnp.array(True)
        t = control.while_loop(
            lambda s: s[2] & (s[0] < _MAX_NEWTON_STEPS), take_newton_step, initial_state
        )[1]
        return t.astype(alpha.dtype)


@compute_critical_t.defjvp
@standard_promotion()
def _critical_t_jvp(primals: tuple, tangents: tuple) -> tuple:
    alpha, dof = primals
    t = compute_critical_t(alpha, dof)
    return t, tangents[0] * (t / (alpha * _compute_tail_and_slope(t, dof, jnp.ones_like(dof))[1]))
