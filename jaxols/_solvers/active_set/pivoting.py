"""A primal active-set method on a swept Gram matrix, for a quadratic plus `NonsmoothPenalty`.

The free unknowns stay at their joint minimum while one other, the driving variable, moves downhill.
Either it becomes free, or an unknown reaches a kink and is fixed there. Every step descends and
takes one sweep. A dependent column can only replace another, so the free columns stay independent.

See van de Panne and Whinston (1969), "The symmetric formulation of the simplex method for
quadratic programming", and Goodnight (1979), "A tutorial on the SWEEP operator".
Batch axes, if any, come last.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, tree

from ..._arrays import UNIT_ROUNDOFF, divide
from ..._execution import control
from ..._execution.xla_hints import materialize_once, split_fusion
from ..._linalg.lookup import find_maximum, gather_row, select_entries, sum_vectors
from ..._linalg.small import (
    get_diagonal,
    indices_like,
    multiply_trailing_batch,
    sum_small_array,
    vectorize_trailing_batch,
)
from .nonsmooth_penalty import NonsmoothPenalty

STEPS_PER_UNKNOWN = 30  # Two or three are usual.
# A pivot is usable above this fraction of the terms whose difference it is.
PIVOT_TOLERANCE = 32 * UNIT_ROUNDOFF
# This fraction of a column's sum of squares is added to the curvature in its score. Among columns
# with equal gains, the most independent is then selected regardless of rounding.
_MIN_CURVATURE_FRACTION = 1e-6
_PRIORITY = 1e30  # Ranks unknowns between kinks above all unknowns at a kink.
_MIN_GAIN = 1e-300  # Represents zero gain, but keeps the sign of the better direction.
# The maximum step along a linear dependence, relative to `RoundingErrors.size`. A longer step would
# give coefficients that cancel, whose predictions are dominated by rounding error.
_MAX_GROWTH = 4
MAX_CANCELLATION = 1e6  # A sweep that cancels by a larger factor forces a refactorisation.


class Tableau(NamedTuple):
    """`G` swept on the `free` unknowns F: `[[-G_FF^-1, G_FF^-1 G_FN], [., Schur complement]]`."""

    matrix: Array  # (m, m)
    diagonal: Array  # (m,)
    free: Array  # (m,)
    needs_refactorization: Array  # Whether `matrix` must be recomputed.

    @staticmethod
    def from_gram(gram: Array) -> Tableau:
        return Tableau(gram, get_diagonal(gram), jnp.zeros(len(gram), bool), jnp.array(False))

    @property
    def inverse(self) -> Array:
        """The inverse (m, m) of the free unknowns' Gram matrix, with zeros for fixed unknowns."""
        return jnp.where(self.free & self.free[:, None], -self.matrix, 0)

    def measure_terms(self, squares: Array) -> Array:
        """Sum the columns' `squares` (m,) over each fixed column less its fit by the free ones."""
        return squares + sum_small_array((self.free * squares)[:, None] * self.matrix**2)

    def sweep(self, mask: Array, row: Array, reciprocal: Array) -> Tableau:
        """Free or fix the unknown in `mask`, if any, given its `row` and `1 / pivot`."""
        row = materialize_once(jnp.where(mask, -jnp.sign(reciprocal), row))
        multipliers, unmasked = materialize_once((row * reciprocal, 1.0 - mask))
        matrix = self.matrix * unmasked[:, None] * unmasked[None] - multipliers[:, None] * row[None]
        pivots = self.diagonal * unmasked - multipliers * row
        return Tableau(matrix, pivots, self.free ^ mask, self.needs_refactorization)


class RoundingErrors(NamedTuple):
    """Error scales that separate dependent from weak columns, and true gains from rounding."""

    squares: Array  # (m,): the diagonal of `G`.
    columns: Array  # (m,): the squared rounding noise of the data in each column.
    rounding: Array  # Error in an entry of `G` or the gradient, over the norms of its two vectors.
    rss: Array
    terms: Array  # The norm of the vectors whose products with the columns form the gradient.
    size: Array  # The norm of `y`, plus the norms of the terms of `A z`.
    is_from_root: Array  # Whether the tableau is from `factor_root`, and so valid for one sweep.


class SearchState(NamedTuple):
    tableau: Tableau
    point: Array  # (m,): a fixed unknown is exactly at its kink.
    change: Array  # (m,): the sum of the steps, which is more accurate than a difference of points.
    values: Array  # (m,): if free, the step to the minimum; if fixed, the gradient at that minimum.
    slopes: Array  # (m,): the signed lasso slope of each free unknown.
    skipped: Array  # (m,): dependent columns that have no gain.
    is_minimising_free: Array  # Whether the free unknowns have yet to reach their joint minimum.
    failed: Array  # Whether the search ended with a gain above the rounding error.
    is_interrupted: Array  # Whether a tableau from `factor_root` was swept and must be recomputed.


class _Driver(NamedTuple):
    """The driving variable: the unknown that moves next."""

    position: Array
    signed_gain: Array  # Its gain, with the sign of its move.
    is_found: Array


def _select_driver(s: SearchState, nonsmooth: NonsmoothPenalty, noise: RoundingErrors) -> _Driver:
    """Select the unknown whose move alone decreases the objective most, or the first of a tie."""
    gains, upward = nonsmooth.compute_gains(s.point, s.values)
    signed_gains = split_fusion(jnp.where(upward, 1.0, -1.0) * jnp.maximum(gains, _MIN_GAIN))
    curvatures = jnp.abs(s.tableau.diagonal) + _MIN_CURVATURE_FRACTION * noise.squares
    scores = signed_gains**2 / jnp.maximum(curvatures * noise.terms**2, _MIN_GAIN)
    scores = jnp.where(scores > (4 * UNIT_ROUNDOFF) ** 2, jnp.minimum(scores, _PRIORITY**0.5), 0)
    # Nonzero unknowns have priority, because a skipped dependent column keeps its value.
    priorities = jnp.where(s.point == 0, _PRIORITY, _PRIORITY**2)
    scores = jnp.where(
        nonsmooth.is_interior(s.point), priorities * (scores + UNIT_ROUNDOFF), scores
    )
    scores = jnp.where(s.tableau.free | s.skipped, 0, scores)
    index, max_score = find_maximum(scores)
    is_found = (max_score > 0) & ~s.is_interrupted
    return _Driver(
        index, select_entries(indices_like(signed_gains) == index, signed_gains)[0], is_found
    )


def _take_pivot_step(
    s: SearchState, driver: _Driver, nonsmooth: NonsmoothPenalty, noise: RoundingErrors
) -> SearchState:
    """Step to the minimum along the search direction, or to the first kink, and sweep."""
    (matrix, pivots, free, _), indices = s.tableau, indices_like(s.point)
    is_driving = driver.is_found & ~s.is_minimising_free
    driver_mask = (indices == driver.position) & is_driving
    column = gather_row(matrix, driver.position)
    gain = jnp.abs(driver.signed_gain) - _MIN_GAIN
    (curvature,) = select_entries(driver_mask, pivots)
    sign = split_fusion(jnp.where(is_driving, jnp.sign(driver.signed_gain), 0))
    slopes = jnp.where(driver_mask, nonsmooth.get_slope(s.point, sign > 0), s.slopes)
    direction = jnp.where(
        free, jnp.where(s.is_minimising_free, s.values, -sign * column), sign * driver_mask
    )
    slopes, direction = split_fusion((slopes, direction))

    # The step length to the minimum, if the curvature is above its rounding error.
    data_noise, norm_squared, change_squares, is_interior = sum_vectors(
        direction**2 * noise.columns,
        direction**2 * noise.squares,
        noise.squares * s.change**2,
        1.0 * (driver_mask & nonsmooth.is_interior(s.point)),
    )
    min_curvature = (
        jnp.where(noise.is_from_root, PIVOT_TOLERANCE**2, PIVOT_TOLERANCE) * norm_squared
    )
    max_length = jnp.where(s.is_minimising_free, 1, gain / jnp.maximum(curvature, min_curvature))

    # Ratio test: find the first kink along `direction`.
    low, high = nonsmooth.get_segment(slopes)
    next_kinks = split_fusion(jnp.where(direction > 0, high, low))
    ratios = jnp.where(direction == 0, 0, jnp.abs(direction) / jnp.abs(next_kinks - s.point))
    blocking_index, max_ratio = find_maximum(ratios)

    # Treat the data as exact, unless only its rounding noise would justify a long step.
    terms = noise.terms + jnp.sqrt(len(pivots) * change_squares)
    tolerance = (
        jnp.where(noise.is_from_root, PIVOT_TOLERANCE, noise.rounding)
        * jnp.sqrt(norm_squared)
        * terms
    )
    tolerance += noise.is_from_root * 4 * UNIT_ROUNDOFF * jnp.sqrt(jnp.abs(curvature)) * noise.size
    is_long = (
        jnp.fmin(max_length, 1 / max_ratio) * jnp.sqrt(norm_squared) > _MAX_GROWTH * noise.size
    )
    is_dependent = curvature <= data_noise + jnp.where(
        noise.is_from_root, min_curvature, noise.rounding * norm_squared
    )
    tolerance += jnp.where(is_dependent & is_long, jnp.sqrt(data_noise * noise.rss), 0)
    no_gain = (
        is_driving
        & (is_dependent | (noise.is_from_root & (is_interior == 0)))
        & ~(gain > tolerance)
    )
    is_blocked = ~no_gain & (max_ratio * max_length >= 1)
    enters = (
        is_driving & ~no_gain & ~is_blocked & (curvature > min_curvature + is_long * data_noise)
    )
    length = jnp.where(
        is_blocked, 1 / max_ratio, jnp.where(enters | s.is_minimising_free, max_length, 0)
    )
    is_blocked, enters, length, no_gain = split_fusion((is_blocked, enters, length, no_gain))

    step, blocking_mask = length * direction, is_blocked & (indices == blocking_index)
    point = jnp.where(step == 0, s.point, jnp.clip(s.point + step, low, high))
    change = s.change + jnp.where(blocking_mask, next_kinks - s.point, step)
    values = s.values - jnp.where(free, s.is_minimising_free * step, length * sign * column)

    # Fix the blocking unknown, or free the driving variable if it reached the minimum.
    pivot_index = split_fusion(jnp.where(is_blocked, blocking_index, driver.position))
    pivot_mask = split_fusion((indices == pivot_index) & (enters | (is_blocked & free)))
    row = gather_row(matrix, pivot_index)
    pivot, remainder, squares = select_entries(pivot_mask, pivots, values, noise.squares)
    reciprocal = split_fusion(divide(1, pivot))
    remainder = split_fusion(jnp.where(is_blocked, remainder * reciprocal, 0))
    values = jnp.where(
        pivot_mask, jnp.where(is_blocked, slopes - remainder, 0), values - row * remainder
    )
    needs_refactorization = s.tableau.needs_refactorization | (-pivot * squares > MAX_CANCELLATION)
    is_stalled = is_driving & ~is_blocked & ~enters
    is_interrupted = s.is_interrupted | (noise.is_from_root & (pivot != 0))
    return SearchState(
        s.tableau.sweep(pivot_mask, row, reciprocal)._replace(
            needs_refactorization=needs_refactorization
        ),
        jnp.where(blocking_mask, next_kinks, point),
        change,
        values,
        slopes,
        s.skipped | (driver_mask & is_stalled),
        s.is_minimising_free & is_blocked & ~is_interrupted,
        s.failed | (is_stalled & ~no_gain),
        is_interrupted,
    )


def compute_excess(
    free: Array, point: Array, gradient: Array, nonsmooth: NonsmoothPenalty
) -> Array:
    """Return `gradient` minus the lasso slope for each `free` unknown, and zero for the others."""
    return jnp.where(free, gradient - nonsmooth.get_slope(point, nonsmooth.upper > 0), 0)


@vectorize_trailing_batch
def search_active_set(
    tableau: Tableau,
    point: Array,
    gradient: Array,
    nonsmooth: NonsmoothPenalty,
    noise: RoundingErrors,
) -> SearchState:
    """Minimise from a feasible `point` (m,) with `gradient` (m,), and return the final state.

    `tableau` may be swept on any unknowns. If it is from `factor_root`, `gradient` must be the
    `values` that `factor_root` returned.
    """
    shapes = [a.shape[1:] for a in (point, gradient, tableau.free, *nonsmooth, *noise[:2])]
    batch = jnp.broadcast_shapes(*shapes, tableau.matrix.shape[2:], *(a.shape for a in noise[2:]))

    def broadcast_to_batch(a: Array) -> Array:
        return jnp.broadcast_to(a, a.shape[: a.ndim - len(batch)] + batch)

    tableau, point, squares = tree.map(broadcast_to_batch, (tableau, point, noise.squares))
    noise = noise._replace(squares=squares)
    slopes = nonsmooth.get_slope(point, nonsmooth.upper > 0)
    excess = compute_excess(tableau.free, point, gradient, nonsmooth)
    updates = multiply_trailing_batch(tableau.matrix, split_fusion(excess)[:, None])[:, 0]
    values = jnp.where(noise.is_from_root, gradient, jnp.where(tableau.free, 0, gradient) - updates)
    false, zeros = jnp.zeros(batch, bool), jnp.zeros_like(point)
    initial_state = SearchState(
        tableau, point, zeros, values, slopes, zeros != 0, ~false, false, false
    )

    # The carry includes the next driving variable, so termination needs no extra iteration.
    def run_step(carry: tuple[SearchState, _Driver, Array]) -> tuple[SearchState, _Driver, Array]:
        state = _take_pivot_step(*carry[:2], nonsmooth, noise)
        return state, _select_driver(state, nonsmooth, noise), carry[2] + 1

    def is_unfinished(carry: tuple[SearchState, _Driver, Array]) -> Array:
        is_running = (carry[0].is_minimising_free | carry[1].is_found).any()
        return is_running & (carry[2] < STEPS_PER_UNKNOWN * (len(point) + 1))

    null_driver = _Driver(jnp.zeros(batch, jnp.int32), zeros[0], false)
    final_state, driver, _ = control.while_loop(
        is_unfinished, run_step, (initial_state, null_driver, jnp.int32(0))
    )
    return final_state._replace(
        failed=final_state.failed | final_state.is_minimising_free | driver.is_found
    )
