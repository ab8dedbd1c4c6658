"""Bound flips, which move many fixed coefficients of a wide fit to their next kink at once.

A working set adds only a few columns per pass over `X`. Under tight bounds nearly every coefficient
must move to a bound, which would take O(p) passes.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays import adjoint_matmul, argmax, divide, matmul
from ..._model.wide_design import WideDesign
from . import dual
from .nonsmooth_penalty import NonsmoothPenalty


def find_flips(nonsmooth: NonsmoothPenalty, z: Array, gradient: Array) -> tuple[Array, Array]:
    """Return each coefficient's next kink downhill and its gain, or `z` and zero if it has none."""
    gains, is_upward = nonsmooth.compute_gains(z, gradient)
    low, high = nonsmooth.get_segment(nonsmooth.get_slope(z, is_upward))
    next_kinks = jnp.where(is_upward, high, low)
    can_flip = (gains > 0) & jnp.isfinite(next_kinks) & ~(nonsmooth.is_interior(z) & (z != 0))
    return jnp.where(can_flip, next_kinks, z), jnp.where(can_flip, gains, 0)


def flip_to_kinks(
    A: WideDesign, ridge: Array | None, nonsmooth: NonsmoothPenalty, z: Array, gradient: Array
) -> Array:
    """Return `z` (p,) with its steepest coefficients moved to their next kinks.

    The number of moved coefficients maximises the decrease in the objective. Two rankings are
    tried: by `gradient` (p,), and by a damped Newton step, in which a factor that all columns share
    does not dominate.
    """
    next_kinks, gains = find_flips(nonsmooth, z, gradient)
    low, high = nonsmooth.get_segment(nonsmooth.get_slope(z, z < nonsmooth.upper))
    widths = jnp.where(jnp.isfinite(high - low), high - low, 0)
    step_scales = divide(widths, A.norms * divide(gains, A.norms).max())
    whitener = dual.compute_dual_whitener(A, step_scales)
    first_step = step_scales * gains * jnp.sign(next_kinks - z)
    response = matmul(
        whitener, adjoint_matmul(whitener, A.multiply(first_step[:, None]) * A.sqrt_weights)
    )
    damped_gradient = gradient - A.multiply_adjoint(response)[:, 0]

    def flip_best_prefix(ranking_gradient: Array) -> tuple[Array, Array]:
        next_kinks, gains = find_flips(nonsmooth, z, ranking_gradient)
        order = jnp.argsort(-divide(gains, A.norms).astype(jnp.float32))
        ranks = jnp.zeros(len(z), jnp.int32).at[order].set(jnp.arange(len(z), dtype=jnp.int32))
        counts = (gains > 0).sum(dtype=jnp.int32) * np.append(np.geomspace(1, 1 / len(z), 15), 0)
        changes = jnp.where(ranks[:, None] < counts, (next_kinks - z)[:, None], 0)
        slopes = gradient - nonsmooth.get_slope(z, next_kinks > z)
        decreases = 2 * (slopes[:, None] * changes).sum(0) - A.sum_squares(A.multiply(changes))
        if ridge is not None:
            decreases -= (ridge[:, None] * changes**2).sum(0)
        return jnp.where(ranks < counts[argmax(decreases)], next_kinks, z), decreases.max()

    points, decreases = lax.map(flip_best_prefix, jnp.stack([gradient, damped_gradient]))
    return points[argmax(decreases)]
