"""R² on rows that a fit may not have seen."""

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import abs2, compute_unit_scale, divide, standard_promotion
from .._execution.jit_cache import cached_jit
from .._execution.sharding import run_on_mesh


def compute_r2(rss: Array, tss: Array) -> Array:
    """Return `1 - rss / tss`. As in scikit-learn, if `tss == 0`: one if `rss == 0`, else zero."""
    return jnp.where((tss == 0) & (rss > 0), 0, 1 - divide(rss, tss)) + 0 * rss


@cached_jit(static_argnums=(3, 4))
@standard_promotion()
def score_rows(y: Array, residuals: Array, weights: Array, batch: int, vector: bool) -> Array:
    """Return the weighted R² of each target.

    `residuals` has `batch` batch axes, then row axes, then a target axis unless `vector`.
    """

    def compute_score(_: int, y: Array, residuals: Array, weights: Array) -> Array:
        row_axes = tuple(range(batch, residuals.ndim - 1))

        def sum_rows(a: Array) -> Array:
            return a.sum(row_axes, keepdims=True)

        def max_over_rows(a: Array, empty: float = 0) -> Array:
            return lax.stop_gradient(a).max(row_axes, keepdims=True, initial=empty)

        w = jnp.broadcast_to(weights.astype(residuals.real.dtype), residuals.shape[:-1])[..., None]
        w = jnp.where((w >= 0) & (w < jnp.inf), w, jnp.nan)
        w = w * compute_unit_scale(max_over_rows(w))
        y = jnp.broadcast_to(y.astype(residuals.dtype), residuals.shape)
        # Subtracting one of its own values makes a constant target exactly zero.
        y -= max_over_rows(jnp.where((w == max_over_rows(w)) & (w > 0), y.real, -jnp.inf), -jnp.inf)
        y, residuals = (jnp.where(w == 0, 0, a) for a in (y, residuals))
        y -= divide(sum_rows(w * y), sum_rows(w))
        scale = compute_unit_scale(
            jnp.maximum(max_over_rows(jnp.abs(y)), max_over_rows(jnp.abs(residuals)))
        )
        r2 = compute_r2(*(sum_rows(w * abs2(a * scale)) for a in (residuals, y)))
        return jnp.where(sum_rows(w != 0) > 1, r2, jnp.nan).squeeze(row_axes)

    if vector:
        return run_on_mesh(compute_score, y[..., None], residuals[..., None], weights)[..., 0]
    return run_on_mesh(compute_score, y, residuals, weights)
