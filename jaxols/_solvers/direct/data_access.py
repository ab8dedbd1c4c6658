"""The operations on the data that a solver needs besides the sums, for rows or for a summary."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._arrays import UNIT_ROUNDOFF, abs2, compute_unit_scale, is_double
from ..._execution.batches import is_unbatched
from ..._linalg import extended
from ..._linalg.extended import DoubleDouble, round_to_float64
from ..._linalg.orthogonal import GramFunction, make_gram_function
from ..._linalg.small import get_diagonal
from ..._model.design import Design
from ..._model.problem import Problem
from ..._model.typical import is_outlier_artifact
from ..._ops.extended_products import multiply_extended
from ..._ops.records import Residual
from .equations import Equations
from .refinement import Residuals, ResidualSource

# Up to this many entries of `X`, a pass in extended precision takes negligible time.
_MAX_EXTENDED_SIZE = 2**14


class DataAccess(NamedTuple):
    """Functions of the weighted columns `A` of `Equations`, and their precision."""

    residuals: Residuals
    # Returns `R` (m, m) with `R^H R = A^H A`. None if only float64 sums are available.
    compute_r_factor: Callable[[], Array] | None
    # Takes `Factor.probe` and `Factor.null`. Returns whether outliers caused any dependence.
    is_dependence_spurious: Callable[[Array, Array], Array]
    # Returns the Gram matrix of `A @ combinations`. None if that would add no precision.
    compute_gram: GramFunction | None = None
    gram_rounding: Any = None  # Error of a `compute_gram` entry, relative to its two column norms.
    summary_roundoff: float | None = None  # Unit roundoff of a summary's sums. None for rows.
    prefers_extended: Any = False  # Whether a residual costs no more in extended precision.
    # The residual from sums with twice the digits of the rows, if they are held beside the rows.
    precise_residual: Callable[[Any], Residual] | None = None


def access_rows(problem: Problem, equations: Equations, sums: Any = None) -> DataAccess:
    """Return the `DataAccess` for the rows of `problem`, whose `sums` may be `DoubleDouble`s."""
    design = Design(problem, *equations.shifts, equations.units)
    compute_row_residual = functools.partial(design.compute_residual, get_diagonal(equations.gram))
    residuals: dict = {
        ResidualSource.SUMS: equations.compute_residual,
        ResidualSource.ROWS: lambda z: compute_row_residual(round_to_float64(z)),
    }
    if is_double(problem.dtype):
        residuals[ResidualSource.EXTENDED] = compute_row_residual

    precise_residual = None if is_double(problem.dtype) else equations.compute_residual
    if sums is not None and isinstance(sums.gram, DoubleDouble):
        precise_residual = functools.partial(_compute_extended_residual, sums)

    def is_spurious(probe: Array, _null: Array) -> Array:
        return design.measure_row_gap(probe, equations.columns.reciprocal) > 0

    def compute_gram(combinations: Array) -> Array:
        # A batch of ridges shares one R factor, but `compute_gram` would read the rows for each.
        return (
            design.compute_gram
            if problem.ridge is None
            else make_gram_function(design.compute_r_factor())
        )(combinations)

    prefers_extended = is_double(problem.dtype) and is_unbatched(equations.cross) & (
        problem.size <= _MAX_EXTENDED_SIZE
    )
    return DataAccess(
        residuals,
        design.compute_r_factor,
        is_spurious,
        compute_gram,
        design.rounding,
        None,
        prefers_extended,
        precise_residual,
    )


def access_summary(
    sums: Any, equations: Equations, dtype: Any, get_typical_squares: Callable[[], Array]
) -> DataAccess:
    """Return the `DataAccess` for float64 or `DoubleDouble` `sums` of rows of type `dtype`."""

    def is_spurious(_probe: Array, null: Array) -> Array:
        columns = equations.columns
        squares = columns.spread + equations.gram[0, 0].real * abs2(columns.mean)
        return is_outlier_artifact(null, columns.mean, squares, get_typical_squares(), dtype)

    if isinstance(sums.gram, DoubleDouble):
        residuals = {ResidualSource.EXTENDED: functools.partial(_compute_extended_residual, sums)}
        compute_root = functools.partial(_factor_extended, sums, equations)
        return DataAccess(
            residuals,
            compute_root,
            is_spurious,
            lambda combinations: make_gram_function(compute_root())(combinations),
            len(equations.gram) * UNIT_ROUNDOFF,
            extended.DOUBLE_DOUBLE_ROUNDOFF,
        )
    # For float32 data the sums have twice the digits of the rows, so they count as `ROWS`.
    source = ResidualSource.SUMS if is_double(dtype) else ResidualSource.ROWS
    return DataAccess(
        {source: equations.compute_residual}, None, is_spurious, summary_roundoff=UNIT_ROUNDOFF
    )


def _compute_extended_residual(sums: Any, z: DoubleDouble) -> Residual:
    gradient = sums.cross - multiply_extended(sums.gram, z)
    totals = sums.cross + gradient
    explained = jax.vmap(multiply_extended, 1)(z[:, :, None], totals[:, :, None])[:, 0, 0]
    return round_to_float64(Residual(gradient, sums.squares - explained.real))


def _factor_extended(sums: Any, equations: Equations) -> Array:
    """Return a float64 square root of `sums.gram`, which is as accurate as its double-doubles."""
    squares = get_diagonal(round_to_float64(sums.gram))
    scale = compute_unit_scale(jnp.sqrt(squares))
    gram = extended.scale_exactly(extended.scale_exactly(sums.gram, scale), scale[:, None])
    # The jitter keeps the factorisation stable, and is below `compute_column_noise`.
    root = extended.factor_double_double(
        gram + jnp.diag(4 * extended.DOUBLE_DOUBLE_ROUNDOFF * squares * scale * scale)
    )
    return root / scale * (get_diagonal(equations.gram) > 0)
