"""Coordinates in which the weighted design has orthonormal columns."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._arrays import abs2, adjoint_matmul, divide, matmul
from .._linalg.cross import Sums
from .._linalg.whiten import compute_whitener
from .._ops.blocks import Block
from .design import Design


class Whitened(NamedTuple):
    """`(x - shift) @ basis - mean` has orthonormal or zero columns, once weighted."""

    basis: Array  # (p, p)
    mean: Array  # (p,)
    weight: Array
    rest_y: Array  # (k,): the targets' means minus their shifts.
    effects: Array  # (p, k): the coefficients of the targets in this basis.
    squares: Array  # (k,): the sums of squares of the centred targets.
    rest_x: Array  # (p,): the columns' means minus their shifts.
    squares_x: Array  # (p,): the sums of squares about the shift.

    @property
    def inflation(self) -> Array:
        """The approximate variance inflation factor of each column."""
        return abs2(self.basis * jnp.sqrt(self.squares_x)[:, None]).sum(1)


def rewhiten_basis(
    design: Design, basis: Array, targets: Callable[[Block], Array] = lambda block: block.y
) -> Whitened:
    """Correct an approximately whitening `basis` in one pass; regress `targets(block)` on it."""

    def summarise(block: Block) -> tuple[Sums, Array, Array]:
        sums = design.sum_block(Block(matmul(block.x, basis), targets(block), block.sqrt_weights))
        return sums, (block.sqrt_weights[:, None] * block.x).sum(0), abs2(block.x).sum(0)

    sums, totals, squares = design.reduce(summarise)
    s = design.centre(sums)
    correction = compute_whitener(s.xx, (basis != 0).any(0))
    basis, mean = matmul(basis, correction), matmul(s.rest_x[None], correction)[0]
    rest_x = totals * divide(design.problem.intercept, s.weight)
    return Whitened(
        basis, mean, s.weight, s.rest_y, adjoint_matmul(correction, s.xy), s.yy, rest_x, squares
    )
