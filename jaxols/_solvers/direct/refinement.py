"""Iterative refinement: solve the normal equations with a factor, and correct until accurate.

A solution from the sums has an error bound, which `docs/accuracy.md` derives. Where the bound is
too large, a correction from the rows measures the error: Björck (1987), "Stability analysis of the
method of seminormal equations for linear least squares problems".
"""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays import UNIT_ROUNDOFF, abs2, get_epsilon, is_double
from ..._execution import control
from ..._execution.batches import any_in_batch, while_any
from ..._execution.xla_hints import fuse_outputs
from ..._linalg.extended import round_to_float64, to_twice_precision
from ..._linalg.small import multiply_small, sum_each
from ..._model.solution import SolveOptions
from ..._ops.records import Residual, StepNorms
from .equations import Equations
from .factor import Factor, FactorBounds

MAX_STEPS = 30
MAX_STEP_RATIO = 0.7  # A correction that does not shrink by this ratio is rounding noise.
RSS_RTOL = 1e-9  # `rss` is within this or `rtol`, whichever is larger.


class ResidualSource(enum.IntEnum):
    """The data that a residual is computed from, in order of increasing cost and accuracy."""

    SUMS = 0
    ROWS = 1
    EXTENDED = 2  # The rows, in extended precision. Only float64 data can need it.


Residuals = Mapping[ResidualSource, Callable[[Any], Residual]]


class RefinementState(NamedTuple):
    """The unknowns `z` (m, k), and the progress of each target. The other fields are (k,)."""

    z: Any  # A `DoubleDouble` if the data is float64.
    rss: Array
    error: Array  # A bound on, or a measure of, the norm of `A @ (z - exact)`.
    correction: Array  # The norm of the last change in `A @ z`.
    size: Array  # The norm of the coefficients, with every column scaled to unit norm.
    source: Array  # The `ResidualSource` that the target needs.
    unfinished: Array  # Whether another correction is needed.
    steps: Array  # The number of corrections from the rows.

    @staticmethod
    def from_zero(equations: Equations, options: SolveOptions) -> RefinementState:
        z = to_twice_precision(jnp.zeros_like(equations.cross), options.dtype)
        return RefinementState.from_source(
            equations.cross.shape[1], ResidualSource.SUMS.value
        )._replace(z=z)

    @staticmethod
    def from_source(k: int, source: int) -> RefinementState:
        """Return the initial state, without `z`, of `k` targets that need `source`."""
        unknown, steps = np.full(k, np.inf), np.zeros(k, np.int32)
        return RefinementState._make([None, *[unknown] * 4, steps + source, steps == 0, steps])


def refine_solution(
    equations: Equations,
    factor: Factor,
    options: SolveOptions,
    residuals: Residuals,
    prefers_extended: Any = False,
) -> RefinementState:
    """Correct each target until it converges, stalls, or needs a source that `residuals` lacks.

    If `prefers_extended`, every pass over the rows uses the most accurate source.
    """

    def take_step(state: RefinementState) -> RefinementState:
        return apply_correction(
            equations,
            factor,
            options,
            state,
            *compute_next_residual(residuals, state, prefers_extended),
        )

    return while_any(
        lambda state: can_improve(state, options, residuals),
        take_step,
        RefinementState.from_zero(equations, options),
    )


def compute_next_residual(
    residuals: Residuals, state: RefinementState, prefers_extended: Any
) -> tuple[Residual, Any]:
    """Return `(residual, source)`. Under `vmap`, all elements use the batch's highest `source`."""
    sources = sorted(residuals)
    needs_upgrade = [any_in_batch((state.source > cheaper).any()) for cheaper in sources[:-1]]
    source_index = sum(
        flag * 1
        for flag in (
            *needs_upgrade[:1],
            *(a | (needs_upgrade[0] & prefers_extended) for a in needs_upgrade[1:]),
        )
    )
    residual = control.switch(source_index, [residuals[source] for source in sources], state.z)
    return residual, sources[0].value + source_index


def can_improve(state: RefinementState, options: SolveOptions, residuals: Residuals) -> Array:
    if max(residuals) == get_best_source(options):
        return state.unfinished
    return state.unfinished & (state.source <= max(residuals))


def get_best_source(options: SolveOptions) -> int:
    return (ResidualSource.EXTENDED if is_double(options.dtype) else ResidualSource.ROWS).value


def apply_correction(
    equations: Equations,
    factor: Factor,
    options: SolveOptions,
    state: RefinementState,
    residual: Residual,
    source: Any,
) -> RefinementState:
    """Correct `state.z` from its `residual`, and estimate the remaining error."""
    step = solve_step(equations, factor, state, residual)
    return estimate_error(equations, factor.bounds, options, state, residual, source, step)


def solve_step(
    equations: Equations, factor: Factor, state: RefinementState, residual: Residual
) -> Step:
    gradient = compute_penalised_gradient(equations, state, residual)
    whitened = multiply_small(factor.whitener.T.conj(), gradient)
    change = multiply_small(factor.whitener, whitened)
    return Step(state.z + change, change, abs2(whitened))


def compute_penalised_gradient(
    equations: Equations, state: RefinementState, residual: Residual
) -> Array:
    if equations.ridge is None:
        return residual.gradient
    return residual.gradient - equations.ridge[:, None] * round_to_float64(state.z)


class Step(NamedTuple):
    """One correction of the unknowns. Each field is (m, k)."""

    z: Any  # After the change.
    change: Array
    energies: Array  # Each column sums to `change^H G change`.


def estimate_error(
    equations: Equations,
    factor: FactorBounds,
    options: SolveOptions,
    state: RefinementState,
    residual: Residual,
    source: Any,
    step: Step,
) -> RefinementState:
    """Return the state after a `step` that was solved from the `residual` of `state`."""
    norms = measure_step(equations, residual, step)
    next_state = assess_step(factor, options, equations.rounding, state, source, norms)
    return fuse_outputs(next_state)._replace(z=step.z)


def measure_step(equations: Equations, residual: Residual, step: Step) -> StepNorms:
    columns, targets, (z, change, energies) = equations.columns, equations.targets, step
    gradient, ridge = residual.gradient, 0 if equations.ridge is None else equations.ridge[:, None]
    norms = columns.norm[:, None]
    correction, rss_decrease, terms, changed_terms, size, offset = sum_each(
        energies,
        2 * (change.conj() * gradient).real + ridge * abs2(change) - energies,
        norms * jnp.abs(round_to_float64(z)),
        norms * jnp.abs(change),
        columns.spread[:, None] * abs2(round_to_float64(z)),
        columns.mean[:, None] * round_to_float64(z),
    )
    return StepNorms(
        jnp.sqrt(jnp.abs(correction)),
        jnp.maximum(residual.squares - rss_decrease, 0),
        terms + targets.norm,
        changed_terms + jnp.sqrt(jnp.abs(residual.squares)),
        jnp.sqrt(size),
        columns.norm[0] * jnp.abs(targets.mean - offset),
        targets.squares,
    )


def assess_step(
    factor: FactorBounds,
    options: SolveOptions,
    rounding: Any,
    state: RefinementState,
    source: Any,
    norms: StepNorms,
) -> RefinementState:
    """Bound the error after a step from `state`, and decide which targets need another step.

    `norms` describes the step, and `source` is that of its residual. The result has no `z`.
    """
    correction, rss, terms, changed_terms, size, intercept_size, target_squares = norms

    def exceeds_tolerance(error: Array) -> Array:
        """The intercept's tolerance is relative to its magnitude, or `eps * size` if larger."""
        intercept_scale = jnp.maximum(intercept_size, get_epsilon(options.dtype) * size)
        coef_exceeds = factor.coef_sensitivity * error > options.rtol * size
        return coef_exceeds | (
            factor.intercept_sensitivity * error > options.rtol * intercept_scale
        )

    def exceeds_rss_tolerance(error: Array) -> Array:
        """The tolerance is relative to `rss` plus the squared rounding error of `y`."""
        return error > max(options.rtol, RSS_RTOL) * (
            rss + get_epsilon(options.dtype) ** 2 * target_squares
        )

    # Bound the errors that no correction from the sums, or from float64 rows, can detect.
    sums_bound = factor.bound * terms
    required_source = (
        exceeds_tolerance(sums_bound) | exceeds_rss_tolerance(rounding * terms**2)
    ) * ResidualSource.ROWS.value
    best_source = get_best_source(options)
    if is_double(options.dtype):
        rows_bound = bound_row_rounding(UNIT_ROUNDOFF, factor, terms, rss)
        needs_extended = exceeds_tolerance(rows_bound) | exceeds_rss_tolerance(
            rows_bound * jnp.sqrt(rss)
        )
        required_source = jnp.where(needs_extended, best_source, required_source)

    # Where there is no proven bound, `correction` measures the error.
    sums_error = jnp.where(factor.deficient, sums_bound + correction, sums_bound)
    rows_error = jnp.where(
        source == ResidualSource.ROWS.value, correction, factor.remainder * correction
    )
    error = jnp.where(source == ResidualSource.SUMS.value, sums_error, rows_error)
    is_inaccurate = exceeds_tolerance(error) | exceeds_rss_tolerance(rounding * changed_terms**2)
    stalled = ~(correction < MAX_STEP_RATIO * state.correction)
    required_source = jnp.maximum(
        required_source, jnp.minimum(source + (is_inaccurate & stalled), best_source)
    )
    unfinished = (required_source > source) | (is_inaccurate & ~stalled & (state.steps < MAX_STEPS))
    # Reset the stall test: a better source's first correction may be as large as the last one.
    correction = jnp.where(required_source > source, jnp.inf, correction)
    steps = state.steps + (state.unfinished & (state.source > ResidualSource.SUMS.value))
    required_source = jnp.maximum(
        state.source, jnp.where(state.unfinished, required_source, 0)
    ).astype(jnp.int32)
    return RefinementState(
        None, rss, error, correction, size, required_source, state.unfinished & unfinished, steps
    )


def count_corrections(options: SolveOptions, state: RefinementState) -> Array:
    """Count the steps from the rows, excluding the one that verifies every float64 fit."""
    return jnp.maximum(state.steps - is_double(options.dtype), 0)


def bound_row_rounding(roundoff: float, factor: FactorBounds, terms: Array, rss: Array) -> Array:
    """Bound the error from rounding within each row, which is the same on every pass."""
    return 3 * roundoff * (terms + factor.growth * jnp.sqrt(rss))


def is_accurate(
    factor: FactorBounds, options: SolveOptions, state: RefinementState, p: int, tss: Array
) -> Array:
    """Return whether every target's error is within `rtol` plus the effect of rounding the data.

    That effect is the unit roundoff times the condition number, which is at least
    `coef_sensitivity / sqrt(p)`. No backward-stable method, such as QR, guarantees a smaller error.
    """
    sensitivity = factor.coef_sensitivity
    data_size = sensitivity / p**0.5 * (state.size + jnp.sqrt(tss))
    tolerance = options.compute_tolerance(state.size, data_size)
    return ((sensitivity * state.error <= tolerance) | (sensitivity == 0)).all()
