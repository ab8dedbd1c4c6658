"""Two scans that stack the outputs of `step(state, inputs[i]) -> (state, output)`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import control
from .tiles import zeros_like_result

type Step[T] = Callable[[Any, Any], tuple[Any, T]]


def scan_differentiably[T](step: Step[T], start: Any, inputs: Any, reverse: bool = False) -> T:
    """Return the stacked outputs of `step`, using `lax.scan`, which is differentiable."""
    return control.scan(step, start, inputs, reverse=reverse)[1]


def scan_with_prefetch[T](step: Step[T], start: Any, inputs: Any, reverse: bool = False) -> T:
    """Return the stacked outputs of `step`, in a loop that XLA can vectorise.

    Each input is read one iteration early and each output is stored one iteration late; otherwise
    XLA would not vectorise `step`.
    """
    count, step = len(jax.tree.leaves(inputs)[0]), jax.jit(step)

    def get_index(i: Array) -> Array:
        return jnp.clip(count - 1 - i if reverse else i, 0, count - 1)

    def read_input(i: Array) -> Any:
        return jax.tree.map(
            lambda a: lax.dynamic_index_in_dim(a, get_index(i), keepdims=False), inputs
        )

    def store_output(stack: T, output: T, i: Array) -> T:
        return jax.tree.map(
            lambda a, b: lax.dynamic_update_index_in_dim(a, b, get_index(i), 0), stack, output
        )

    def advance(i: Array, carry: tuple) -> tuple:
        state, output, current, stack = carry
        return *step(state, current), read_input(i + 1), store_output(stack, output, i - 1)

    zero, end = jnp.int32(0), jnp.int32(count)
    zero_output = zeros_like_result(step, start, read_input(zero))[1]
    stack = jax.tree.map(lambda a: jnp.zeros((count, *a.shape), a.dtype), zero_output)
    _, last, _, stack = control.fori_loop(
        zero, end, advance, (start, zero_output, read_input(zero), stack)
    )
    return store_output(stack, last, end - 1)
