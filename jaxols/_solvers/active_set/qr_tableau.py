"""A `Tableau` from Householder QR, for columns that their Gram matrix cannot resolve.

A search from it loses digits in proportion to the condition number, and not to its square. See
Lawson and Hanson (1974), "Solving Least Squares Problems", chapter 23.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays import adjoint_matmul, matmul
from ..._execution.batches import while_any
from .nonsmooth_penalty import NonsmoothPenalty
from .pivoting import PIVOT_TOLERANCE, RoundingErrors, Tableau, compute_excess

# Above this squared condition number of the free columns, a Gram matrix gives under five digits.
_MAX_GRAM_CONDITION = 1e11


def add_ridge_rows(root: Array, ridge: Array | None) -> Array:
    """Extend `root`, a square root of `A^T A`, to a square root of `A^T A + diag(ridge)`."""
    return root if ridge is None else jnp.concatenate([root, jnp.diag(jnp.sqrt(ridge))])


def factor_root(
    root: Array, free: Array, point: Array, gradient: Array, nonsmooth: NonsmoothPenalty
) -> tuple[Tableau, Array]:
    """Return the tableau of `root^T root` swept on `free`, and the `values` of a search from it.

    A free column that depends on the free columns before it becomes fixed.
    """
    m, squares = len(free), (root * root).sum(0)
    root = jnp.pad(root, ((0, max(m - len(root), 0)), (0, 0)))

    def factor_columns(state: tuple) -> tuple:
        order = jnp.argsort(~state[0]).astype(jnp.int32)
        r_factor = jnp.linalg.qr(root[:, order], mode="r")
        is_dependent = r_factor.diagonal() ** 2 <= PIVOT_TOLERANCE**2 * squares[order]
        is_dependent &= state[0][order]
        # Remove only the first dependent column: later ones were projected off its rounding error.
        is_first = is_dependent & (jnp.cumsum(is_dependent, dtype=jnp.int32) == 1)
        return state[0].at[order].set(state[0][order] & ~is_first), order, r_factor, is_first

    initial_state = free, jnp.zeros(m, jnp.int32), jnp.zeros((m, m)), jnp.ones(m, bool)
    free, order, r_factor, _ = while_any(lambda state: state[3], factor_columns, initial_state)
    is_free, inverse_order = free[order], jnp.argsort(order)
    leading = jnp.where(is_free, r_factor, jnp.eye(m))
    coupling, trailing = (
        jnp.where(a[:, None] & ~is_free, r_factor, 0) for a in (is_free, ~is_free)
    )

    def solve_triangular(v: Array, transpose: bool = False) -> Array:
        return lax.linalg.triangular_solve(leading, v, left_side=True, transpose_a=transpose)

    solved = solve_triangular(coupling + jnp.diag(is_free))
    inverse, regression = solved * is_free, solved * ~is_free
    matrix = (
        regression + regression.T + adjoint_matmul(trailing, trailing) - matmul(inverse, inverse.T)
    )
    # Use triangular solves: the explicit inverse in `matrix` would square the condition number.
    whitened = solve_triangular(
        compute_excess(free, point, gradient, nonsmooth)[order, None], transpose=True
    )
    fixed_gradient = gradient[order] - adjoint_matmul(coupling, whitened)[:, 0]
    values = jnp.where(is_free, solve_triangular(whitened)[:, 0], fixed_gradient)
    tableau = Tableau.from_gram(matrix[inverse_order][:, inverse_order])._replace(free=free)
    return tableau, values[inverse_order]


def needs_root(
    tableau: Tableau,
    terms: Array,
    point: Array,
    gradient: Array,
    nonsmooth: NonsmoothPenalty,
    noise: RoundingErrors,
    tolerance: Array,
) -> Array:
    """Return whether rounding in the Gram matrix may have moved `point` by more than `tolerance`.

    `tolerance` applies to the norm of the scaled unknowns. `gradient` is for the fixed unknowns,
    and `terms` is `tableau.measure_terms(noise.squares)`.
    """
    _, pivots, free, _ = tableau
    growth = jnp.where(free, jnp.sqrt(noise.squares * jnp.abs(pivots)), 0).sum()
    gains = (
        nonsmooth.compute_gains(point, gradient)[0] + noise.rounding * jnp.sqrt(terms) * noise.terms
    )
    curvatures = jnp.maximum(pivots - noise.rounding * terms, 0)
    may_move = ~free & (gains * jnp.sqrt(terms) > tolerance * curvatures)
    return may_move.any() | (growth**2 > _MAX_GRAM_CONDITION)
