"""Gradient descent on the squared error.

The momentum is from Nesterov (1983), "A method of solving a convex programming problem with
convergence rate O(1/k^2)", and its restarts are from O'Donoghue and Candes (2015), "Adaptive
restart for accelerated gradient schemes".
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._arrays import get_real_dtype
from ..._execution import control
from ..._model.inputs import check_flag
from ..._model.problem import Problem, compute_weighted_mean, static_field, sum_weighted_squares
from ..._model.solution import Estimates, Solution
from ..._model.status import Status
from ..._stored import stored_as
from .driver import IterativeResult, IterativeSolver, minimise_with_restarts, to_iterative_solution
from .loop import DescentState
from .settings import Limits, check_limits, check_step_size, to_scalar_step_size
from .standardise import standardise_problem
from .step_size import compute_safe_step, compute_stable_step
from .system import GramOperator, dot_columns

_HALF_MOMENTUM_AGE = 8  # The age, in steps, at which the momentum coefficient is 1/2.
_RESTART_AGE = 3.0  # The age of the momentum at the start and after a restart.
# The gradient oscillates if its projection on the previous one is below this multiple of that one.
_OSCILLATION_RATIO = -0.8
_STEPS_PER_CHECK = 10  # The stopping rule costs as much as several steps.


def compute_added_error(change: Array, gram: GramOperator, start: Array) -> Array:
    """Compute half the increase in squared error from `change`, at a point with gradient `start`.

    The quadratic term is written so that its gradient costs one product with the Hermitian `gram`.
    """
    detached = lax.stop_gradient(change)
    return (dot_columns(change, start) + dot_columns(change - detached / 2, gram(detached))).sum()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Nesterov:
    """A `DescentMethod`. `memory` is the velocity (p, m), its duration (m,) and its age (m,)."""

    step_size: Array
    momentum: bool = static_field(True)
    steps: int = static_field(1)

    def init_memory(self, start: Array) -> tuple[Array, ...]:
        zeros = jnp.zeros(start.shape[1:])
        return jnp.zeros_like(start), zeros, zeros + _RESTART_AGE

    def advance(self, gram: GramOperator, start: Array, state: DescentState) -> DescentState:
        velocity, duration, age = state.memory
        beta = self.momentum * age / (age + _HALF_MOMENTUM_AGE)

        def apply_momentum(
            position: Array, velocity: Array, gradient: Array | int
        ) -> tuple[Array, Array]:
            velocity = beta * velocity - self.step_size * gradient
            return position + (beta * velocity - self.step_size * gradient), velocity

        def take_step(_: int, carry: tuple) -> tuple:
            change, velocity, gradient, _ = carry
            change, velocity = apply_momentum(change, velocity, gradient)
            return (
                change,
                velocity,
                jax.grad(compute_added_error)(change, gram, start).conj(),
                gradient,
            )

        carry = take_step(0, (state.change, velocity, state.gradient, state.gradient))
        change, velocity, gradient, previous = control.fori_loop(1, self.steps, take_step, carry)
        time = state.time
        for _ in range(self.steps):
            time, duration = apply_momentum(time, duration, -1)

        # Restart the momentum when it points uphill. Suspend it when the gradient oscillates, which
        # makes it stable for every step size for which plain descent is stable.
        is_uphill = dot_columns(previous, velocity) > 0
        is_oscillating = dot_columns(previous, gradient) < _OSCILLATION_RATIO * dot_columns(
            previous, previous
        )
        next_age = jnp.minimum(age + self.steps, jnp.maximum(2 * age, _RESTART_AGE))
        age = jnp.where(is_oscillating, 0, jnp.where(is_uphill, _RESTART_AGE, next_age))
        memory = jnp.where(is_uphill, 0, velocity), jnp.where(is_uphill, 0, duration), age
        return state._replace(change=change, gradient=gradient, time=time, memory=memory)


@stored_as("jaxols")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GradientDescent(IterativeSolver):
    """Descend `squared_error`, with gradients from `jax.grad`, until the coefficients are close.

    By default it selects the step size, and the columns' units and offsets do not matter. The step
    count grows with the condition number of the standardised columns. The defaults cover 100 in
    float32 and 1,000 in float64; a fit that reaches `max_steps` is `NOT_CONVERGED`.

    Args:
        rtol: The relative error of the coefficients to reach. `None` means 1e-4 in float32 and
            1e-8 in float64.
        max_steps: `None` means 10,000 in float32 and 100,000 in float64.
        step_size: The factor on the gradient of `squared_error` in the units of the data, as in
            `descent_path`. It may be traced. `None` standardises the columns and selects a step.
        momentum: Whether to use Nesterov momentum, restarted whenever it points uphill.

    Example:
        >>> import jaxols
        >>> x, y = [0, 1000, 2000, 3000, 4000], [1, 3, 2, 5, 4]
        >>> line = jaxols.fit(x, y, solver=jaxols.GradientDescent())
        >>> print(f"{line.coef[0]:.4f} x + {line.intercept:.2f}")
        0.0008 x + 1.40
    """

    rtol: float | None = static_field(None)
    max_steps: int | None = static_field(None)
    step_size: ArrayLike | None = None
    momentum: bool = static_field(True)

    def __post_init__(self) -> None:
        check_limits(self.rtol, self.max_steps)
        check_step_size(self.step_size)
        check_flag("momentum", self.momentum)

    def _solve(self, problem: Problem, invert: bool) -> IterativeResult:
        limits = Limits.from_options(problem.dtype, self.rtol, self.max_steps)
        if self.step_size is not None and not invert:
            return self._solve_unstandardised(problem, limits), None
        system = standardise_problem(problem, stores_gram=not problem.is_wide)
        steps = math.gcd(limits.steps, _STEPS_PER_CHECK)
        method = Nesterov(compute_safe_step(problem, system), self.momentum, steps)
        outcome = minimise_with_restarts(problem, system, method, limits)
        if self.step_size is not None:
            return self._solve_unstandardised(problem, limits), (system, outcome.error_estimate)
        return to_iterative_solution(problem, system, outcome, limits.accepted_rtol), (
            system,
            outcome.error_estimate,
        )

    def _solve_unstandardised(self, original: Problem, limits: Limits) -> Solution:
        """Use `step_size`. A wide fit eliminates the intercept to exclude it from the norm."""
        problem = original if original.is_wide else original.append_ones_column()
        system = standardise_problem(
            problem, stores_gram=not problem.is_wide, uses_shared_scale=True
        )
        step = to_scalar_step_size(self.step_size)
        stable_step = compute_stable_step(problem, system)
        system = system._replace(valid=system.valid & (step > 0) & (step < jnp.inf))
        method = Nesterov(2 * step / system.x.scale[0] / system.x.scale[0], self.momentum)
        outcome = minimise_with_restarts(problem, system, method, limits)
        solution = to_iterative_solution(problem, system, outcome, limits.accepted_rtol)
        diverged = (solution.status == Status.NOT_CONVERGED.value) & (step > stable_step)
        solution = solution._replace(
            error=jnp.where(diverged, jnp.inf, solution.error),  # type: ignore[arg-type]
            stable_step=stable_step.astype(get_real_dtype(problem.dtype)),
        )
        if problem is original:
            return solution
        coef, rss = solution.estimates.coef, solution.estimates.rss
        y = original.y - original.select_shifts()[1]
        tss = sum_weighted_squares(y - compute_weighted_mean(original.weights, y), original.weights)
        return solution._replace(estimates=Estimates.from_scaled(coef[:-1], coef[-1], rss, tss))
