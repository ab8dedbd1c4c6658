"""The working set of a wide fit: its selection, its search, its rank check and its inverse."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax, tree

from ..._arrays import (
    UNIT_ROUNDOFF,
    abs2,
    adjoint_matmul,
    compute_unit_scale,
    divide,
    get_epsilon,
    matmul,
    norm,
)
from ..._execution.batches import compute_if_any
from ..._execution.fallbacks import fall_back_if_any
from ..._linalg.extended import round_to_float64
from ..._linalg.small import get_diagonal
from ..._model import penalty as penalties
from ..._model.design import Design
from ..._model.problem import Problem
from ..._model.solution import SolveOptions
from ..._model.summary import compute_column_noise
from ..._model.wide_design import WideDesign
from ..._ops.factor import factor_gram
from . import dual
from .inverse import ActiveSetInverse
from .nonsmooth_penalty import NonsmoothPenalty
from .pivoting import RoundingErrors, Tableau, compute_excess, search_active_set
from .qr_tableau import add_ridge_rows, factor_root, needs_root
from .rank_check import is_rank_underestimated


class RoundResult(NamedTuple):
    """The result of one round."""

    point: Array  # (p,)
    change: Array  # (p,): more accurate than a difference of points.
    slots: Array  # (m,): the columns in the working set.
    tableau: Tableau
    failed: Array  # Whether the search ended with a gain above the rounding error.
    may_be_inaccurate: Array  # Whether the working set's Gram matrix may be too ill-conditioned.
    is_partial: Array  # Whether another round must follow, however small the change.
    is_negligible: Array  # Whether a square-root factor shows the change in `A z` to be rounding.


class RoundState(NamedTuple):
    z: Any  # (p, 1), with twice the precision of the data.
    move: RoundResult
    gradient: Array  # (p,), before the last change.
    error: Array  # The norm of the last change in the scaled coefficients.
    unfinished: Array
    rounds: Array
    next_flip: Array  # The first round that may flip columns in bulk.
    uses_root: Array  # Whether each tableau is from a QR factorisation of the working set.


def get_capacity(problem: Problem) -> tuple[int, int]:
    """Return the size of the working set, and the number of slots reserved for new columns."""
    n, p = problem.shape
    reserved = max(n // 4, 16)
    return (n + reserved, reserved) if n + reserved < p else (p, 0)


def is_required(nonsmooth: NonsmoothPenalty, z: Array) -> Array:
    """Return the mask of nonzero unknowns between kinks, which the working set must include."""
    return nonsmooth.is_interior(z) & (z != 0)


def is_set_full(A: WideDesign, ridge: Array | None, nonsmooth: NonsmoothPenalty, z: Array) -> Any:
    """Return whether the working set is too small. Without `ridge`, at most n columns are free."""
    m, reserved = get_capacity(A.problem)
    return (
        ridge is not None and reserved > 0 and is_required(nonsmooth, z).sum() > m - reserved // 2
    )


def _find_top_indices(scores: Array, count: int) -> Array:
    """Return the indices of the `count` largest `scores`, sorted so that ties favour the first."""
    return jnp.sort(lax.top_k(scores.astype(jnp.float32), count)[1])


def minimise_working_set(
    A: WideDesign,
    ridge: Any,
    nonsmooth: NonsmoothPenalty,
    options: SolveOptions,
    s: RoundState,
    gradient: Array,
    rss: Array,
    target_norm: Array,
    is_full: Any,
) -> RoundResult:
    """Minimise over the working set, after reselecting it if a column outside it has a gain.

    If `is_full`, the set consists of the columns with the smallest ridge, and the other
    free columns are eliminated.
    """
    z = round_to_float64(s.z)[:, 0]
    squares = A.norms**2 + (0 if ridge is None else ridge)
    previous = s.move
    gains = divide(nonsmooth.compute_gains(z, gradient)[0], jnp.sqrt(squares))
    scores = jnp.where(is_required(nonsmooth, z), jnp.inf, jnp.where(squares > 0, gains, -jnp.inf))
    was_free = jnp.zeros(len(z), bool).at[previous.slots].set(previous.tableau.free)
    if is_full is not False:
        scores = jnp.where(
            is_full, A.norms**2 / jnp.maximum(ridge, UNIT_ROUNDOFF**2 * squares), scores
        )
        scores = jnp.nan_to_num(scores, posinf=jnp.inf, neginf=-jnp.inf)
        was_free = jnp.where(is_full, is_required(nonsmooth, z), was_free)

    def select_slots() -> tuple[Array, Tableau]:
        slots = _find_top_indices(scores, len(previous.slots))
        return slots, Tableau.from_gram(_compute_gram(A.take_columns(slots), ridge, slots))

    is_outside = jnp.ones(len(z), bool).at[previous.slots].set(False)
    is_stale = previous.tableau.needs_refactorization | (is_outside & (scores > 0)).any()
    slots, tableau = compute_if_any(is_stale, select_slots, (previous.slots, previous.tableau))
    point, values, subset = tree.map(lambda a: a[slots], (z, gradient, nonsmooth))
    size = target_norm + (A.norms * jnp.abs(z)).sum()
    noise = _describe_noise(A, ridge, slots, rss, size, s.uses_root)

    def factor_qr() -> tuple[Tableau, Array, Array]:
        columns, reduced_gradient = A.take_columns(slots), values
        if is_full is not False:
            is_eliminated = (was_free & is_full).at[slots].set(False)
            excess = compute_excess(is_eliminated, z, gradient, nonsmooth)
            whitener, response = dual.eliminate_columns(A, ridge, is_eliminated, excess)
            columns = adjoint_matmul(whitener, columns)
            reduced_gradient -= adjoint_matmul(columns, response)[:, 0]
        root = add_ridge_rows(columns, None if ridge is None else ridge[slots])
        return *factor_root(root, was_free[slots], point, reduced_gradient, subset), root

    zero_root = jnp.zeros((len(A.sqrt_weights) + len(slots) * (ridge is not None), len(slots)))
    tableau, values, root = fall_back_if_any(s.uses_root, factor_qr, (tableau, values, zero_root))
    search_noise = noise._replace(terms=jnp.where(s.uses_root, noise.terms, size))
    search = search_active_set(tableau, point, values, subset, search_noise)
    is_negligible = (
        norm(matmul(root, search.change[:, None]))[0] <= get_epsilon(options.dtype) / 2 * size
    )
    tolerance = options.compute_tolerance(size)
    terms = search.tableau.measure_terms(noise.squares)
    return RoundResult(
        z.at[slots].set(search.point),
        jnp.zeros_like(z).at[slots].set(search.change),
        slots,
        search.tableau._replace(
            needs_refactorization=search.tableau.needs_refactorization & ~s.uses_root
        ),
        search.failed,
        needs_root(search.tableau, terms, search.point, search.values, subset, noise, tolerance),
        search.is_interrupted | is_full,
        is_negligible & s.uses_root,
    )


def _describe_noise(
    A: WideDesign, ridge: Array | None, slots: Array, rss: Array, size: Array, uses_root: Array
) -> RoundingErrors:
    """Return the `RoundingErrors` of the working set `slots`, for a gradient from the rows."""
    rounding = jnp.asarray((len(A.sqrt_weights) + len(slots)) * UNIT_ROUNDOFF)
    offsets = abs2(A.sqrt_weights).sum() * abs2(round_to_float64(A.mean))
    noise = compute_column_noise(A.problem.dtype, A.norms**2, offsets)
    squares, terms = A.norms**2 + (0 if ridge is None else ridge), jnp.sqrt(rss) + rounding * size
    return RoundingErrors(squares[slots], noise[slots], rounding, rss, terms, size, uses_root)


def is_set_rank_underestimated(
    A: WideDesign, ridge: Array | None, nonsmooth: NonsmoothPenalty, s: RoundState, rss: Array
) -> Array:
    """Check the rank of the last working set. Return `False` if the dual correction replaced it."""
    slots, z = s.move.slots, round_to_float64(s.z)[:, 0]
    noise = _describe_noise(A, ridge, slots, rss, (A.norms * jnp.abs(z)).sum(), s.uses_root)

    def is_spurious(probe: Array, _null: Array) -> Array:
        subproblem = A.problem.take_columns(slots)
        vectors = probe, divide(1, jnp.sqrt(noise.squares))
        return (
            Design.from_problem(subproblem).measure_row_gap(
                *(jnp.pad(a * A.unit, (1, 0)) for a in vectors)
            )
            > 0
        )

    point, gradient, subset = tree.map(lambda a: a[slots], (z, s.gradient, nonsmooth))
    is_rank_too_low = is_rank_underestimated(
        s.move.tableau, point, gradient, subset, noise, is_spurious
    )
    return jnp.where(is_set_full(A, ridge, nonsmooth, z), False, is_rank_too_low)


def _compute_gram(columns: Array, ridge: Array | None, slots: Array) -> Array:
    return penalties.add_ridge(
        adjoint_matmul(columns, columns), None if ridge is None else ridge[slots]
    )


def build_wide_inverse(
    A: WideDesign, ridge: Array | None, free: Array, at_upper: Array
) -> ActiveSetInverse:
    """Build the inverse for derivatives. Its `slots` are the free columns of smallest ridge."""
    scale, m = compute_unit_scale(A.norms), get_capacity(A.problem)[0]
    curvature = jnp.ones(()) if ridge is None else dual.compute_damped_ridge(A, ridge)
    slots = _find_top_indices(
        jnp.where(free, 1 if ridge is None else A.norms**2 / curvature, -1), m
    )
    columns, slot_scale = A.take_columns(slots) * free[slots], scale[slots]
    extra_fields: tuple = ()
    if ridge is not None:
        reciprocals = (free / curvature).at[slots].set(0)
        W = dual.compute_dual_whitener(A, reciprocals)
        columns, folded = adjoint_matmul(W, columns), A.multiply_adjoint(W).T * reciprocals
        ridge = ridge * free
        extra_fields = (columns * slot_scale, folded / scale, reciprocals / scale / scale)
    gram = _compute_gram(columns, ridge, slots)
    root = factor_gram(gram, UNIT_ROUNDOFF * get_diagonal(gram)).whitener / slot_scale[:, None]
    scaling = A.shift, A.mean_offset, scale * A.unit * A.weight_unit
    return ActiveSetInverse(*scaling, free, at_upper, matmul(root, root.T), slots, *extra_fields)
