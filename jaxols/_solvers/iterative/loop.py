"""The loop of all iterative solvers, which solves `gram(change) + start = 0` for each column.

A method's `time` is the distance that it would have moved under a constant gradient of one. For
plain descent it is the sum of the step sizes: the time of the gradient flow. Along an eigenvector
of `gram`, the fraction of the error that a method has removed is at most the eigenvalue times
`time`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ..._arrays import get_epsilon, select
from ..._execution import control
from ..._linalg.small import sum_first_axis
from .system import GramOperator, compute_column_norms

EPSILON = get_epsilon("float64")
# Below this multiple of its rounding error, a gradient is too noisy for momentum to reduce it.
_STAGNATION_FACTOR = 1024
# A step whose `time` reaches this multiple of the deadline is rejected, because a single conjugate
# gradient step can fit the noise along a null direction.
_MAX_OVERSHOOT = 2


class DescentState(NamedTuple):
    """The state of one run, for `m` independent columns. Batch axes, if any, come last."""

    change: Array  # (p, m): the displacement since the start of the run.
    gradient: Array  # (p, m)
    min_gradient_norm: Array  # (m,): the minimum norm of `gradient` so far.
    time: Array  # (m,)
    memory: Any  # State that is specific to the `DescentMethod`.


class DescentMethod(Protocol):
    """A pytree that takes `steps` steps in each `advance`. `start` is the initial gradient."""

    @property
    def steps(self) -> int: ...

    def init_memory(self, start: Array) -> Any: ...

    def advance(self, gram: GramOperator, start: Array, state: DescentState) -> DescentState: ...


def estimate_rounding(start: Array, state: DescentState, precision: float = EPSILON) -> Array:
    """Estimate one rounding error of `state.gradient`, given that `gram` has a norm near one."""
    return precision * (compute_column_norms(state.change) + compute_column_norms(start))


def has_stagnated(start: Array, state: DescentState, precision: float = EPSILON) -> Array:
    """Return whether the gradient is at its rounding error, so that progress needs a restart.

    Only conjugate gradients run with single `precision`, and they need no margin.
    """
    margin = _STAGNATION_FACTOR if precision == EPSILON else 1
    return ~(
        compute_column_norms(state.gradient) > margin * estimate_rounding(start, state, precision)
    )


def run_descent(
    gram: GramOperator,
    method: DescentMethod,
    start: Array,
    max_steps: Array,
    get_deadline: Callable[[DescentState], Array],
) -> tuple[DescentState, Array]:
    """Advance each column from the gradient `start` (p, m), and return `(state, step_count)`.

    A column stops when its `time` reaches `get_deadline(state)`, (m,), or after `max_steps` steps.
    """

    def get_active_deadlines(state: DescentState, steps: Array) -> Array:
        """Return the deadlines, with zeros for the columns that have finished."""
        deadlines = get_deadline(state)
        return jnp.where((state.time < deadlines) & (steps < max_steps), deadlines, 0)

    def advance_columns(carry: tuple) -> tuple:
        state, steps, deadlines = carry
        trial = method.advance(gram, start, state)
        trial = trial._replace(
            min_gradient_norm=jnp.minimum(
                state.min_gradient_norm, compute_column_norms(trial.gradient)
            )
        )
        rejected_state = state._replace(time=jnp.maximum(state.time, deadlines))
        state = select(trial.time < _MAX_OVERSHOOT * deadlines, trial, rejected_state)
        steps += (sum_first_axis(deadlines) > 0) * jnp.int32(method.steps)
        return state, steps, get_active_deadlines(state, steps)

    def init_state(start: Array) -> DescentState:
        time, memory = jnp.zeros(start.shape[1:]), method.init_memory(start)
        return DescentState(jnp.zeros_like(start), start, compute_column_norms(start), time, memory)

    if start.ndim > 2:
        # Batch elements that share the initial gradient may have different ones after a step.
        outputs = jax.eval_shape(
            lambda: (gram(start), get_deadline(init_state(start)), method, max_steps)
        )
        shape = jnp.broadcast_shapes(start.shape, *(a.shape for a in jax.tree.leaves(outputs)))
        start = jnp.broadcast_to(start, shape)
    state, steps = init_state(start), jnp.zeros(start.shape[2:], jnp.int32)
    carry = state, steps, get_active_deadlines(state, steps)
    return control.while_loop(lambda carry: jnp.any(carry[2] > 0), advance_columns, carry)[:2]
