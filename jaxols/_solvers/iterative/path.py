"""Every iterate of plain gradient descent, differentiable by ordinary autodiff."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..._arrays import divide, get_real_dtype, standard_promotion
from ..._execution import control
from ..._execution.jit_cache import cached_jit
from ..._execution.sharding import run_on_mesh
from ..._exported import exported_as
from ..._model.alignment import ColumnNames
from ..._model.conversion import as_real, is_traced, unwrap_array
from ..._model.inputs import Data, check_data, check_flag, raise_for_invalid
from ..._model.loss import check_parameters, compute_loss
from ..._model.options import check_count
from ..._model.penalty_inputs import NO_PENALTY, check_penalty
from ..._model.problem import Problem
from ..._model.result import Fit, format_briefly
from ..._model.status import FitWarning, describe_divergence
from ..._stored import stored_as
from .settings import check_step_size
from .step_size import (
    COARSE_ITERATION_COUNT,
    FINE_ITERATION_COUNT,
    draw_random_point,
    estimate_largest_eigenvalue,
)


@stored_as("jaxols")
@exported_as("jaxols.DescentPath")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DescentPath:
    """The start and every step of a descent. Under `vmap`, batch axes come first.

    Attributes:
        coef: (steps + 1, p), or (steps + 1, p, k) for k targets.
        intercept: (steps + 1,) or (steps + 1, k).
        loss: (steps + 1,), the `squared_error` of each iterate.
        step_size: The `step_size` argument, or the step size that was selected for `None`.

    Example:
        >>> import jaxols
        >>> path = jaxols.descent_path([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], 500)
        >>> print(path.coef.shape, f"{path.loss[0]:.1f} to {path.loss[-1]:.1f}")
        (501, 1) 55.0 to 3.6
    """

    coef: Array
    intercept: Array
    loss: Array
    step_size: Array

    def __repr__(self) -> str:
        return (
            f"DescentPath({', '.join(f'{k}={format_briefly(a)}' for k, a in vars(self).items())})"
        )


def descent_path(
    X: ArrayLike,
    y: ArrayLike,
    steps: int,
    *,
    step_size: ArrayLike | None = None,
    momentum: bool = False,
    init: ArrayLike | tuple[ArrayLike, ArrayLike] | Fit | None = None,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = NO_PENALTY,
) -> DescentPath:
    """Take `steps` steps of `theta - step_size * grad(squared_error)`, and keep every iterate.

    `theta` is the coefficients and the intercept, in the units of the data. Derivatives are those
    of the unrolled steps, so they can tune `step_size` or `init`. To solve, use `fit`.

    Args:
        X, y, intercept, weights, ridge: As for `fit`.
        steps: The number of steps. Static under `jit`.
        step_size: A scalar, or (steps,) for a schedule. `None` is half the largest stable step.
        momentum: Whether step `t` starts from Nesterov's extrapolation, by `t / (t + 3)` of the
            previous step. Its largest stable step size is two thirds of that of plain descent.
        init: The initial `coef`, a pair `(coef, intercept)` or a `Fit`. Zeros by default.

    Example:
        >>> import jaxols
        >>> path = jaxols.descent_path([1.0, 1.0], [2.0, 2.0], 3, step_size=0.125, intercept=False)
        >>> print(path.coef[:, 0], path.loss)
        [0.   1.   1.5  1.75] [8.    2.    0.5   0.125]
    """
    data = check_data(X, y, weights)
    data = data._replace(ridge=check_penalty(data, ColumnNames.from_tables(X, y), ridge).ridge)
    check_count("steps", steps, minimum=0)
    flags = check_flag("momentum", momentum), check_flag("intercept", intercept)
    start = _check_init(init, data, ColumnNames.from_tables(X, y), intercept)
    path = _compute_path(data, _check_step_schedule(step_size, steps), start, steps, *flags)
    if not is_traced(path.loss):
        _report_failure(path, data, momentum, intercept)
    return path


def _check_step_schedule(step_size: Any, steps: int) -> Any:
    if step_size is None:
        return None
    check_step_size(step_size, zero=True)
    sizes = as_real("step_size", step_size)
    if sizes.shape not in ((), (steps,)):
        raise ValueError(
            f"step_size must be a scalar or have shape ({steps},), one for each step, but has "
            f"shape {sizes.shape}. To try several, use jax.vmap."
        )
    return sizes


def _check_init(
    init: Any, data: Data, names: ColumnNames, intercept: bool
) -> tuple[Array, Array] | None:
    if init is None:
        return None
    if isinstance(init, Fit):
        names.require_same("init", init._names)
        init = init.coef, init.intercept
    rank = data.y.ndim if data.X.ndim == 2 else data.y.ndim - 1
    is_pair = isinstance(init, tuple) and len(init) == 2 and np.ndim(unwrap_array(init[0])) >= rank
    coef, intercept_value = init if is_pair else (init, 0.0)
    coef, intercept_value = check_parameters(coef, intercept_value, data, names, "init")
    if not intercept and not is_traced(intercept_value) and np.any(intercept_value):
        raise ValueError(f"init has an intercept of {intercept_value}, but intercept is False.")
    return coef, intercept_value


def _report_failure(path: DescentPath, data: Data, momentum: bool, intercept: bool) -> None:
    losses = np.asarray(path.loss)
    if not np.isfinite(losses[0]):
        raise_for_invalid(data)
        raise ValueError(
            f"The initial loss is {losses[0]}. init must be finite, and the data small enough for "
            f"its squares to fit in {losses.dtype}."
        )
    if not losses[-1] <= losses[0]:
        stable_step = float(_compute_stable_step(data, intercept)) * (2 / 3 if momentum else 1)
        if not np.asarray(path.step_size).max() <= stable_step:
            warnings.warn(describe_divergence(stable_step), FitWarning, stacklevel=3)


def _evaluate_loss(problem: Problem, theta: Array) -> tuple[Array, Array]:
    """Return the loss and its gradient at `theta` (p + 1, k), whose last row is the intercept."""

    def compute_total_loss(theta: Array) -> Array:
        intercept_value = theta[-1] * problem.intercept
        return compute_loss(theta[:-1], intercept_value, *problem.rows, problem.ridge).sum()

    value, gradient = jax.value_and_grad(compute_total_loss)(theta)
    return value, gradient.conj()


def _estimate_curvature(problem: Problem, iterations: int) -> Array:
    """Estimate the Hessian's largest eigenvalue. With `y = 0`, a gradient is a Hessian product."""
    homogeneous = dataclasses.replace(problem, y=jnp.zeros_like(problem.y[:, :1]))
    start = draw_random_point(jnp.zeros(problem.column_count + 1, problem.dtype))
    multiply_hessian = jax.checkpoint(lambda v: _evaluate_loss(homogeneous, v)[1])
    return estimate_largest_eigenvalue(multiply_hessian, start, iterations)


@cached_jit(static_argnums=1)
@standard_promotion()
def _compute_stable_step(data: Data, intercept: bool) -> Array:
    return run_on_mesh(
        lambda _, data: 2 / _estimate_curvature(data.to_problem(intercept), FINE_ITERATION_COUNT),
        data,
    )


@cached_jit(static_argnums=(3, 4, 5))
@standard_promotion()
def _compute_path(
    data: Data, step_size: Any, init: Any, steps: int, momentum: bool, intercept: bool
) -> DescentPath:
    def run_steps(_: int, data: Data, step_size: Any, init: Any) -> DescentPath:
        problem = data.to_problem(intercept)
        dtype, p, k = problem.dtype, problem.column_count, problem.target_count
        if step_size is None:
            step_size = divide(1, _estimate_curvature(problem, COARSE_ITERATION_COUNT))
        step_size = jnp.asarray(step_size).astype(get_real_dtype(dtype))
        theta = jnp.zeros((p + 1, k), dtype)
        if init is not None and 0 not in data.y.shape[1:]:
            theta = theta.at[: data.columns].set(init[0].astype(dtype).reshape(data.columns, k))
            theta = theta.at[-1].set(jnp.asarray(init[1]).astype(dtype) * intercept)
        valid = problem.ridge_is_valid & (problem.weights is None or ~jnp.any(problem.weights < 0))

        # Recompute each step's residuals, so that a derivative does not need O(steps * n) memory.
        @jax.checkpoint
        def take_step(
            carry: tuple[Array, Array], inputs: tuple[Array, Array]
        ) -> tuple[tuple, tuple]:
            (theta, previous), (size, t) = carry, inputs
            value, gradient = _evaluate_loss(problem, theta)
            extrapolated = theta
            if momentum:
                extrapolated += t / (t + 3) * (theta - previous)
                gradient = _evaluate_loss(problem, extrapolated)[1]
            return (extrapolated - size * gradient, theta), (theta, value)

        # The step after the last iterate has size zero and is discarded.
        sizes = jnp.pad(jnp.broadcast_to(step_size, steps), (0, 1))
        theta = jnp.where(valid, theta, jnp.nan)
        step_indices = jnp.arange(steps + 1, dtype=sizes.dtype)
        thetas, losses = control.scan(take_step, (theta, theta), (sizes, step_indices))[1]
        coef, intercept_value = (
            data.select_targets(thetas[:, : data.columns]),
            data.select_targets(thetas[:, -1]),
        )
        return DescentPath(coef, intercept_value, losses, step_size)

    return run_on_mesh(run_steps, data, step_size, init)
