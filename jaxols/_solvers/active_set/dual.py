"""The correction of a wide fit whose ridge leaves more free columns than the working set holds.

For the change `d`, let `u = A d`. Given `u`, each entry of `d` has a closed form, so Newton's
method solves n piecewise linear equations, each step with an exact line search. See Li, Sun and
Toh (2018), "A highly efficient semismooth Newton augmented Lagrangian method for solving lasso
problems".
"""

import jax.numpy as jnp
from jax import Array

from ..._arrays import adjoint_matmul, matmul
from ..._execution import control
from ..._execution.batches import compute_if_any, while_any
from ..._model.wide_design import WideDesign
from ..._ops.factor import inverse_cholesky
from .nonsmooth_penalty import NonsmoothPenalty

# The minimum ridge, as a fraction of a column's sum of squares. A smaller ridge is raised to this
# by a proximal term around the current point. Later corrections remove the resulting bias.
_MIN_RIDGE_FRACTION = 1e-10
_MAX_STEPS = 200
_BISECTIONS = 50


def compute_damped_ridge(A: WideDesign, ridge: Array) -> Array:
    return jnp.where(
        A.norms > 0, jnp.maximum(ridge, _MIN_RIDGE_FRACTION * A.norms**2), ridge + (ridge == 0)
    )


def is_damped(A: WideDesign, ridge: Array) -> Array:
    """Return the mask (p,) of columns for which `compute_dual_correction` takes a damped step."""
    return ridge < _MIN_RIDGE_FRACTION * A.norms**2


def eliminate_columns(
    A: WideDesign, ridge: Array, is_eliminated: Array, excess: Array
) -> tuple[Array, Array]:
    """Eliminate the columns in `is_eliminated` (p,), treating their unknowns as unconstrained.

    `excess` (p,) is their gradient minus their lasso slope. Returns the (n, n) whitener of the
    other columns, and the (n, 1) vector to multiply them by for the decrease in their gradient.
    """
    reciprocals = is_eliminated / compute_damped_ridge(A, ridge)
    W = compute_dual_whitener(A, reciprocals)
    return W, adjoint_matmul(W, A.multiply((reciprocals * excess)[:, None]) * A.sqrt_weights)


def compute_dual_whitener(A: WideDesign, reciprocals: Array) -> Array:
    """Return the (n, n) inverse Cholesky factor of `I + A diag(reciprocals) A^T`."""
    return inverse_cholesky(jnp.eye(len(A.sqrt_weights)) + A.compute_gram(jnp.sqrt(reciprocals)))


def compute_dual_correction(
    A: WideDesign, ridge: Array, nonsmooth: NonsmoothPenalty, z: Array, gradient: Array
) -> tuple[Array, Array, Array]:
    """Return `(point, change, failed)`. `change` (p,) is more accurate than `point - z`."""
    curvature = compute_damped_ridge(A, ridge)
    positive_excess, negative_excess = gradient - nonsmooth.slope, gradient + nonsmooth.slope

    def compute_primal(image: Array) -> tuple[Array, Array]:
        """Return `(point, change)` for `image = A^T u`."""
        increase = (positive_excess - image) / curvature
        decrease = (negative_excess - image) / curvature
        change = jnp.where(z + increase > 0, increase, jnp.where(z + decrease < 0, decrease, -z))
        point = jnp.clip(z + change, nonsmooth.lower, nonsmooth.upper)
        return point, jnp.where(point == z + change, change, point - z)

    def take_step(carry: tuple) -> tuple:
        u, image, is_running, steps = carry
        point, change = compute_primal(image)
        is_interior = nonsmooth.is_interior(point)
        W = compute_dual_whitener(A, is_interior / curvature)
        direction = (
            matmul(W, adjoint_matmul(W, A.multiply(change[:, None]) * A.sqrt_weights - u))
            * is_running
        )
        image_step = A.multiply_adjoint(direction)[:, 0]
        slope = (direction * u).sum()
        norm_squared = (direction * direction).sum()

        def bisect_step(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (interval[0] + interval[1]) / 2
            overshoots = (
                slope + middle * norm_squared
                > (image_step * compute_primal(image + middle * image_step)[1]).sum()
            )
            return jnp.where(overshoots, interval[0], middle), jnp.where(
                overshoots, middle, interval[1]
            )

        def search_line() -> Array:
            return control.fori_loop(0, _BISECTIONS, bisect_step, (jnp.zeros(()), jnp.ones(())))[1]

        # If the full Newton step crosses no kink, it solves the equations.
        trial = compute_primal(image + image_step)[0]
        same_segment = nonsmooth.is_interior(trial) & (
            nonsmooth.get_slope(trial, is_interior) == nonsmooth.get_slope(point, is_interior)
        )
        crosses_kink = ~jnp.where(is_interior, same_segment, trial == point).all() & jnp.isfinite(
            norm_squared
        )
        length = compute_if_any(crosses_kink, search_line, jnp.ones(()))
        return u + length * direction, image + length * image_step, crosses_kink, steps + 1

    initial = jnp.zeros_like(A.sqrt_weights), jnp.zeros_like(z), jnp.array(True), jnp.int32(0)
    _, image, failed, _ = while_any(
        lambda carry: carry[2] & (carry[3] < _MAX_STEPS), take_step, initial
    )
    return *compute_primal(image), failed
