"""The iterative solvers' settings: their defaults and their checks."""

import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays import get_epsilon, is_double
from ..._model.conversion import as_real
from ..._model.options import check_count, check_rtol


class Limits(NamedTuple):
    target_rtol: float  # The relative error to stop at.
    # The relative error that counts as converged. It is `target_rtol` unless `rtol` is 0.
    accepted_rtol: float
    steps: int

    @staticmethod
    def from_options(dtype: Any, rtol: float | None = None, max_steps: int | None = None) -> Limits:
        """Apply the defaults: about half the digits of `dtype`, and enough steps to reach them."""
        default_rtol, steps = (1e-8, 100_000) if is_double(dtype) else (1e-4, 10_000)
        target_rtol = default_rtol if rtol is None else max(rtol, get_epsilon(dtype))
        steps = steps if max_steps is None else min(max_steps, 2**31 - 1)
        return Limits(target_rtol, target_rtol if rtol else default_rtol, steps)


def check_limits(rtol: Any, max_steps: Any) -> None:
    check_rtol(rtol)
    if max_steps is not None:
        check_count("max_steps", max_steps)


def check_step_size(step_size: Any, zero: bool = False) -> None:
    """Raise `ValueError` for an invalid scalar `step_size`. `zero` allows the value 0.

    Other types are not checked, because JAX unflattens solvers with arbitrary objects as leaves.
    """
    is_number = isinstance(step_size, numbers.Real) and not isinstance(step_size, bool)
    if isinstance(step_size, str | complex) or (
        is_number and not (0 < step_size < np.inf or (zero and step_size == 0))
    ):
        raise ValueError(f"step_size must be None or a positive number, but is {step_size!r}.")


def to_scalar_step_size(step_size: Any) -> Array:
    step = as_real("step_size", step_size)
    if step.ndim:
        raise ValueError(
            f"step_size must be one number, but has shape {step.shape}. To try several, use "
            "jax.vmap; for a schedule, use descent_path."
        )
    return jnp.asarray(step, float)
