"""Fallbacks for ill-conditioned data, which an eager call compiles only if its data needs them.

Fallbacks are most of a program's compile time. An eager call therefore first runs the same code
with its fallbacks skipped. Code that skips a fallback that was needed must give a status other than
`OK`, and the call is then repeated in full.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from .batches import compute_if_any

_skip_setting = jax.make_user_context(False)


def skips_fallbacks() -> bool:
    """Return whether the program that is being traced is the first attempt of an eager call."""
    return _skip_setting.value


def fall_back_if_any[T](needed: Array, compute: Callable[[], T], otherwise: Any) -> T:
    """Apply `compute_if_any`, or return `otherwise` if `skips_fallbacks()`."""
    return otherwise if skips_fallbacks() else compute_if_any(needed, compute, otherwise)


def is_eager(*args: Any) -> bool:
    """Return whether a call on `args` gives concrete results: no trace is active."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        is_outside_trace = state == get_opaque_trace_state()
    return is_outside_trace and not any(
        isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(args)
    )


def defer_fallbacks(
    function: Callable, needs_fallbacks: Callable[[np.ndarray], Any] = np.any
) -> Callable:
    """Wrap a jitted `function`, whose result has a `status`, to try eager calls without fallbacks.

    `needs_fallbacks(status)` decides whether the call is repeated with them.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if is_eager(*args):
            with _skip_setting(True), jax.debug_nans(False):
                attempt = function(*args)
            if not needs_fallbacks(np.asarray(attempt.status)):
                return attempt
        return function(*args)

    return call
