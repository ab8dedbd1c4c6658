"""A factor from float32 products, for GPUs whose float64 is many times slower.

No useful bound holds for such a factor, so its error is measured on the rows. It only preconditions
the corrections, which are in float64 and take `n p` operations each.
"""

import jax.numpy as jnp
from jax import Array

from ..._arrays import (
    UNIT_ROUNDOFF,
    abs2,
    adjoint_matmul,
    get_epsilon,
    matmul,
    to_float64,
    to_precision,
)
from ..._execution.tuning import Tuning
from ..._linalg.cross import Sums, compute_block_gram, concatenate_columns
from ..._linalg.probes import estimate_norm_bound
from ..._linalg.skinny import multiply_adjoint_skinny
from ..._model.design import Design
from ..._model.problem import Problem
from ..._model.solution import SolveOptions
from ..._model.summary import Summary
from ..._ops.blocks import Block
from .equations import Equations
from .factor import Factor, factor_if_regular

_COLUMNS_PER_TARGET = 16  # With more targets, corrections cost as much as the float64 sums.


def supports_float32_factor(problem: Problem, options: SolveOptions, tuning: Tuning) -> bool:
    """Return whether `p` is large enough, and no derivative needs an accurate factor."""
    p, k = problem.column_count, problem.target_count
    return p >= max(tuning.min_float32_columns, _COLUMNS_PER_TARGET * k) and not options.invert


def factor_in_float32(problem: Problem, options: SolveOptions) -> tuple[Equations, Factor]:
    design = Design.from_problem(problem)
    error = design.rounding / UNIT_ROUNDOFF * get_epsilon(jnp.float32) / 2
    summary = Summary(
        design.reduce(_sum_block, copies=2), (design.shift_x, design.shift_y), None, error
    )
    equations = Equations.from_summary(summary, problem.ridge, problem.intercept, options)

    def measure_contraction(whitener: Array) -> Array:
        mask = (whitener != 0).any(0)[:, None]

        def apply_deviation(probes: Array) -> Array:
            z = matmul(whitener, probes)
            penalty = 0 if equations.ridge is None else equations.ridge[:, None] * z
            return adjoint_matmul(whitener, design.multiply_gram(z) + penalty) - mask * probes

        return estimate_norm_bound(apply_deviation, whitener)

    return equations, factor_if_regular(equations, measure_contraction)


def _sum_block(block: Block) -> Sums:
    """Compute the off-diagonal entries of `x^H x` in float32, and all other sums in float64."""
    x, y, sqrt_weights = block
    skinny_products = multiply_adjoint_skinny(
        concatenate_columns(sqrt_weights, x), concatenate_columns(sqrt_weights, y)
    )
    float32_gram = to_float64(compute_block_gram(*to_precision((sqrt_weights, x), jnp.float32)))
    squares = abs2(concatenate_columns(sqrt_weights, x)).sum(0).astype(float32_gram.dtype)
    gram = jnp.fill_diagonal(float32_gram, squares, inplace=False)
    gram = gram.at[:, 0].set(skinny_products[:, 0]).at[0].set(skinny_products[:, 0].conj())
    return Sums(gram, skinny_products[:, 1:], abs2(y).sum(0))
