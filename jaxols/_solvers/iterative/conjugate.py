"""Hestenes and Stiefel (1952), "Methods of conjugate gradients for solving linear systems"."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._arrays import divide
from .loop import DescentState
from .system import GramOperator, dot_columns


class Conjugate(NamedTuple):
    """A `DescentMethod`. `memory` is the direction (p, m) and the `time` (m,) of a unit step."""

    @property
    def steps(self) -> int:
        return 1

    def init_memory(self, start: Array) -> tuple[Array, Array]:
        return -start, jnp.ones(start.shape[1:])

    def advance(self, gram: GramOperator, start: Array, state: DescentState) -> DescentState:
        direction, duration = state.memory
        image, gradient_squares = gram(direction), dot_columns(state.gradient, state.gradient)
        alpha = divide(gradient_squares, jnp.maximum(dot_columns(direction, image), 0))
        gradient = state.gradient + alpha * image
        beta = divide(dot_columns(gradient, gradient), gradient_squares)
        return state._replace(
            change=state.change + alpha * direction,
            gradient=gradient,
            time=state.time + alpha * duration,
            memory=(beta * direction - gradient, beta * duration + 1),
        )
