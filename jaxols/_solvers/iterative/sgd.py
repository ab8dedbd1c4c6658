"""Stochastic gradient descent with any optax optimiser.

Averaging is from Polyak and Juditsky (1992), "Acceleration of stochastic approximation by
averaging".
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from ..._arrays import is_double, select, to_precision
from ..._execution import control
from ..._model.loss import compute_loss
from ..._model.options import check_count, check_rtol
from ..._model.problem import Problem, static_field
from ..._stored import stored_as
from .conjugate import Conjugate
from .driver import (
    DescentOutcome,
    IterativeResult,
    IterativeSolver,
    minimise_with_restarts,
    to_iterative_solution,
)
from .optimizer import Optimizer
from .settings import Limits
from .shuffle import shuffle_indices
from .standardise import standardise_problem
from .system import StandardisedSystem, compute_column_norms

# Up to this column count, one Gram matrix costs less than the passes over the rows that it saves.
_MAX_GRAM_COLUMNS = 512


@stored_as("jaxols")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SGD(IterativeSolver):
    """Minibatch descent with an optax optimiser, from zero, reshuffling the rows every epoch.

    The objective is the mean squared error of standardised columns and targets, so one learning
    rate suits data in any units. The result is the last iterate or the average of the final
    iterates, whichever fits better. Conjugate gradients then measure its distance from the optimum,
    which is `Fit.error`; above `rtol` the status is `NOT_CONVERGED`.

    Args:
        optimizer: An optax optimiser. An epoch is `ceil(n / batch_size)` updates. It gets one array
            of parameters and its gradient, which rules out `lookahead`, `contrib.sophia`,
            `contrib.dpsgd` and `contrib.sam` with `opaque_mode=True`.
        key: A JAX random key. The same key gives the same result.
        batch_size: Rows in a minibatch.
        epochs: Passes over the rows. `None` means 10, or more if needed to reach 2,000 updates.
        rtol: The relative error of the coefficients that counts as converged.

    Example:
        >>> import jax, jaxols, optax
        >>> solver = jaxols.SGD(optax.sgd(0.1), jax.random.key(0))
        >>> line = jaxols.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], solver=solver)
        >>> print(f"{line.coef[0]:.2f} x + {line.intercept:.2f}")
        0.80 x + 1.40
    """

    optimizer: Optimizer | Any
    key: Array
    batch_size: int = static_field(256)
    epochs: int | None = static_field(None)
    rtol: float = static_field(1e-2)

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        if self.epochs is not None:
            check_count("epochs", self.epochs)
        if self.rtol is None:
            object.__setattr__(self, "rtol", SGD.rtol)
        check_rtol(self.rtol)
        if not isinstance(self.optimizer, Optimizer):
            object.__setattr__(self, "optimizer", Optimizer.from_optax(self.optimizer))
            _check_key(self.key)

    def __repr__(self) -> str:
        return f"SGD(..., batch_size={self.batch_size}, epochs={self.epochs}, rtol={self.rtol})"

    def _solve(self, problem: Problem, invert: bool) -> IterativeResult:
        n, p = problem.shape
        system = standardise_problem(
            problem, stores_gram=p <= _MAX_GRAM_COLUMNS and not problem.is_wide
        )
        last, average = self._run_epochs(problem, system)
        last_loss, average_loss = (system.evaluate(problem, a)[0] for a in (last, average))
        point, value = select(average_loss < last_loss, (average, average_loss), (last, last_loss))
        point *= system.varying[:, None]

        # From zero, conjugate gradients find the minimum-norm optimum; from `point`, the nearest.
        is_finite = jnp.isfinite(point).all()
        initial_point = jnp.where(is_finite & ~system.is_wide, point, 0)
        limits = Limits.from_options(problem.dtype)
        optimum, estimate, _ = minimise_with_restarts(
            problem, system, Conjugate(), limits, initial_point
        )
        distance = _compute_relative_error(point, optimum.point, system)
        error = jnp.where(is_finite, jnp.maximum(distance, estimate.error), jnp.inf)
        steps = jnp.int32(math.prod(self._get_schedule(n)))
        progress = optimum._replace(point=point, value=value)
        outcome = DescentOutcome(progress, estimate._replace(error=error), steps)
        return to_iterative_solution(problem, system, outcome, self.rtol), (system, estimate)

    def _get_schedule(self, n: int) -> tuple[int, int]:
        """Return the number of epochs and the number of updates per epoch, for `n` rows."""
        batch_count = -(-n // self.batch_size)
        return self.epochs or max(10, -(-2000 // batch_count)), batch_count

    def _run_epochs(self, problem: Problem, system: StandardisedSystem) -> tuple[Array, Array]:
        """Return the last iterate (p, k), and the average over the last quarter of the epochs."""
        n, dtype = problem.row_count, problem.dtype
        size = min(self.batch_size, n)
        epochs, batch_count = self._get_schedule(n)
        averaged_steps = max(epochs // 4, 1) * batch_count if epochs > 1 else -(-batch_count // 2)
        rounded = to_precision(system, dtype)

        def take_step(carry: tuple, rows: Array) -> tuple[tuple, None]:
            point, state, total, remaining = carry
            point, state = self.optimizer.step(
                point, state, _make_objective(problem, rounded, rows)
            )
            total += jnp.where(remaining <= averaged_steps, point, 0)
            return (point, state, total, remaining - 1), None

        def run_epoch(carry: tuple, key: Array) -> tuple[tuple, None]:
            order = jnp.pad(shuffle_indices(key, n), (0, batch_count * size - n), constant_values=n)
            point, state, total, remaining = carry
            # Sum each epoch separately to limit the rounding error of `total`.
            epoch_carry = point, state, jnp.zeros_like(point), remaining
            point, state, epoch_total, remaining = control.scan(
                take_step, epoch_carry, order.reshape(batch_count, size)
            )[0]
            return (point, state, total + epoch_total, remaining), None

        with jax.enable_x64(is_double(dtype)):
            zero = jnp.zeros(system.rhs.shape, dtype)
            start = zero, self.optimizer.init(zero), zero, jnp.int32(epochs * batch_count)
            last, _, total, _ = control.scan(run_epoch, start, jax.random.split(self.key, epochs))[
                0
            ]
        return last.astype(system.rhs.dtype), total.astype(system.rhs.dtype) / averaged_steps


def _compute_relative_error(point: Array, optimum: Array, system: StandardisedSystem) -> Array:
    """Return the largest relative error of `point` over targets, in standardised or input units."""
    errors = [
        compute_column_norms(units * (point - optimum))
        / jnp.maximum(compute_column_norms(units * optimum), 1e-30)
        for units in (1, system.units)
    ]
    return jnp.maximum(*errors).max()


def _make_objective(problem: Problem, system: StandardisedSystem, rows: Array) -> Partial:
    """Build an estimator of the standardised squared error from `rows`. Index `n` is padding."""
    n, is_present = problem.row_count, rows < problem.row_count
    batch = problem.take_rows(rows, is_present if n % len(rows) else None)
    x, y, _ = system.centre_block(problem, *batch.rows)
    penalty = system.penalty * is_present.sum() / n
    return Partial(
        _compute_batch_loss, n / len(rows), x * system.to_coef.T, y * system.y.scale, penalty
    )


def _compute_batch_loss(factor: float, A: Array, b: Array, penalty: Array, point: Array) -> Array:
    return factor * compute_loss(point, jnp.zeros((), A.dtype), A, b, None, penalty).sum()


def _check_key(key: Any) -> None:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    is_typed_key = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed_key else dtype == jnp.uint32 and len(shape or ()) == 1):
        raise TypeError(
            f"key must be one random key, such as jax.random.key(0), but is {key!r}. "
            "For several, use jax.vmap."
        )
