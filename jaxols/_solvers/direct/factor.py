"""A factor of the penalised Gram matrix `G`, of any rank."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays import UNIT_ROUNDOFF, abs2, adjoint_matmul
from ..._execution import control
from ..._execution.batches import any_in_batch, is_unbatched
from ..._execution.xla_hints import fuse_outputs
from ..._linalg.elimination import Basis, eliminate_if_regular
from ..._linalg.orthogonal import MAX_CONTRACTION, GramFunction, project_off_null, reveal_rank
from ..._linalg.small import indices_like, sum_each
from ..._model.solution import SolveOptions
from ..._ops.factor import factor_gram
from ..._ops.records import FactorNorms
from .equations import ColumnStatistics, Equations

# Derivatives apply a factor once and inherit its error. This limit is near `rtol` for float64.
_DERIVATIVE_ERROR = 2.0**-36
# The error that `_drop_noise_terms` may add to a factor. Each correction then gains five bits.
PROJECTION_ERROR = 2.0**-5


class FactorMethod(enum.Enum):
    """The source of the Gram matrices that are eliminated."""

    GRAM = enum.auto()  # The rows.
    QR = enum.auto()  # The R factor of the rows.
    SVD = enum.auto()  # The R factor, with its noise-level singular values removed.


class FactorBounds(NamedTuple):
    """The scalars of a factor `W`, which are all that the error bounds need.

    The two sensitivities are the most that an error of unit norm in `A z` can change the scaled
    coefficients, and the scaled intercept through them. The defaults describe an inverse with no
    proven bound, whose error must be measured by corrections.
    """

    finite: Array  # Whether `G` is finite.
    rank: Array
    growth: Array  # The norm of `|W|^T d`, for columns of norms `d`: about their condition number.
    bound: Array  # The error that the sums may cause in `A z`, relative to `StepNorms.terms`.
    coef_sensitivity: Array
    intercept_sensitivity: Array
    deficient: Any = True  # Whether any columns are dependent. A constant column does not count.
    contraction: Any = 1.0  # A bound on the norm of `W^H G W - I`, unless `deficient`.
    remainder: Any = 1.0  # The fraction of an exact correction that may remain as error.

    def is_well_conditioned(self, options: SolveOptions) -> Array:
        """Return whether the independent columns need no whitening."""
        if options.invert:
            return UNIT_ROUNDOFF * self.growth**2 <= _DERIVATIVE_ERROR
        return self.contraction <= MAX_CONTRACTION

    def is_resolved(self, options: SolveOptions) -> Array:
        """Return whether one Gram matrix shows every column to be independent, and resolves it."""
        return ~self.deficient & self.is_well_conditioned(options)


class Factor(NamedTuple):
    """A `whitener` `W` such that `W W^H` inverts `G` and gives the least-norm solution."""

    whitener: Array  # (m, m)
    null: Array  # (m, m): a basis of the null space, orthonormal in the user's units, or zeros.
    probe: Array  # (m,): a weighted sum of all null vectors, or zeros.
    bounds: FactorBounds


def factor_by_elimination(equations: Equations) -> Factor:
    """Factor `G` directly. Directions below `sqrt(equations.rounding)` cannot be resolved."""
    tolerance = equations.columns.pivot_tolerance
    return build_factor(equations, factor_gram(equations.penalised, tolerance), tolerance)


def factor_if_regular(equations: Equations, measure_contraction: Callable | None = None) -> Factor:
    """Factor `G` directly, without branches. The result is valid only if not `deficient`.

    If `G` is too inexact for a bound, `measure_contraction(whitener)` replaces the bound.
    """
    columns = equations.columns
    tolerance = columns.noise if measure_contraction else columns.pivot_tolerance
    basis = eliminate_if_regular(equations.penalised, tolerance)
    contraction = measure_contraction(basis.whitener) if measure_contraction else None
    null = jnp.zeros_like(basis.columns)
    return _attach_bounds(equations, basis.independent, basis.whitener, null, null[0], contraction)


def factor_by_whitening(
    equations: Equations,
    options: SolveOptions,
    compute_gram: GramFunction,
    rounding: float,
    reuse: bool,
) -> Factor:
    """Factor `G` by repeated whitening, until its contraction meets `get_contraction_limit`.

    Args:
        compute_gram: Returns the Gram matrix of `A @ columns`, without the ridge.
        rounding: The relative error of the entries that `compute_gram` returns.
        reuse: Whether the first round uses `equations.penalised` as its Gram matrix.
    """

    def compute_penalised_gram(columns: Array) -> Array:
        if equations.ridge is None:
            return compute_gram(columns)
        return compute_gram(columns) + adjoint_matmul(columns, equations.ridge[:, None] * columns)

    noise, m = equations.columns.noise, len(equations.gram)
    rounding += m * UNIT_ROUNDOFF
    limit = get_contraction_limit(options, rounding)
    first_gram = equations.penalised if reuse else None
    start = jnp.eye(m, dtype=equations.gram.dtype)
    basis, contraction = reveal_rank(
        compute_penalised_gram, noise, rounding, start, first=first_gram, limit=limit
    )
    return build_factor(equations, basis, noise, contraction)


def get_contraction_limit(options: SolveOptions, rounding: float) -> float:
    """Return the largest acceptable contraction, for sums with relative error `rounding`."""
    return _DERIVATIVE_ERROR * rounding / UNIT_ROUNDOFF if options.invert else MAX_CONTRACTION


def build_factor(
    equations: Equations, basis: Basis, noise: Array, last_contraction: Array | None = None
) -> Factor:
    """Project `basis` orthogonally to its null space, and compute the bounds of the factor.

    If `basis` came from rounds of whitening, `last_contraction` is the last round's.
    """
    columns = equations.columns

    def project_basis() -> tuple[Array, Array, Array]:
        denoised, probe = _drop_noise_terms(basis, columns, noise)
        least_norm = project_off_null(
            denoised, find_dependent(basis.independent, columns), equations.user_scales
        )
        return least_norm.whitener, least_norm.null, probe

    def skip_projection() -> tuple[Array, Array, Array]:
        return basis.whitener, basis.null, jnp.zeros_like(basis.columns[0])

    # If unbatched, always project: compiling the `cond` costs more than the projection.
    is_needed = is_unbatched(noise) | any_in_batch(find_dependent(basis.independent, columns).any())
    return _attach_bounds(
        equations,
        basis.independent,
        *control.cond(is_needed, project_basis, skip_projection),
        last_contraction,
    )


def find_dependent(independent: Array, columns: ColumnStatistics) -> Array:
    """Return the mask (m,) of dependent columns. Zero columns are excluded."""
    return ~independent & (columns.norm > 0)


def _attach_bounds(
    equations: Equations,
    independent: Array,
    whitener: Array,
    null: Array,
    probe: Array,
    last_contraction: Array | None = None,
) -> Factor:
    norms = measure_factor(equations.columns, independent, whitener)
    bounds = bound_factor(norms, equations.rounding, len(probe), last_contraction)
    return Factor(whitener, null, probe, fuse_outputs(bounds))


def measure_factor(columns: ColumnStatistics, independent: Array, whitener: Array) -> FactorNorms:
    amplified, coef_sensitivity, intercept_sensitivity = sum_each(
        columns.norm[:, None] * jnp.abs(whitener),
        columns.spread[:, None] * abs2(whitener),
        columns.mean[:, None] * whitener,
    )
    flags = independent & (indices_like(independent) > 0), find_dependent(independent, columns)
    *squares, rank, dependence_count, norm_sum = sum_each(
        amplified**2,
        coef_sensitivity,
        abs2(intercept_sensitivity),
        *(a.astype(jnp.int32) for a in flags),
        columns.norm,
    )
    growth, coef_sensitivity, intercept_sensitivity = map(jnp.sqrt, squares)
    intercept_sensitivity *= columns.norm[0]
    return FactorNorms(
        growth, coef_sensitivity, intercept_sensitivity, rank, dependence_count, norm_sum
    )


def bound_factor(
    norms: FactorNorms, rounding: Any, m: int, last_contraction: Array | None = None
) -> FactorBounds:
    """Compute the bounds for a Gram matrix (m, m) whose entries have relative error `rounding`.

    If the factor came from rounds of whitening, `last_contraction` is the last round's.
    """
    growth, deficient = norms.growth, norms.dependence_count > 0
    # Whitening rounds off the column combinations, and their products with the rows.
    whitening_error = 2 * (m + 2) * UNIT_ROUNDOFF * growth
    contraction = (
        rounding * growth**2 if last_contraction is None else last_contraction + whitening_error
    )
    amplification = 1 / jnp.maximum(1 - rounding * growth**2, 0)
    return FactorBounds(
        jnp.isfinite(norms.norm_sum),
        norms.rank.astype(jnp.int32),
        growth,
        rounding * growth * amplification,
        norms.coef_sensitivity,
        norms.intercept_sensitivity,
        deficient,
        contraction,
        jnp.where(deficient | (contraction > 0.5), 1, 2 * contraction),
    )


def _drop_noise_terms(basis: Basis, columns: ColumnStatistics, noise: Array) -> tuple[Basis, Array]:
    """Zero the terms of each null vector that are within its noise. Return `(basis, probe)`.

    A noise term of an unrelated column would dominate the norm in units where that column is tiny.
    """
    # Irrational weights, so that no dependences cancel.
    probe_weights = np.sqrt(indices_like(noise) + 2.0) * columns.reciprocal
    probe, variances, inflation = sum_each(
        basis.null * probe_weights,
        noise * abs2(basis.null.T),
        abs2(columns.norm[:, None] * basis.whitener),
        axis=1,
    )
    # A term's uncertainty is proportional to its variance inflation, but only jointly with other
    # terms. Dropping it alone must not change the null vector by more than the fourth root of its
    # relative noise, nor by so much that projecting out the null vector invalidates the whitener.
    signal_to_noise = columns.norm**2 / noise
    projection_limit = PROJECTION_ERROR**2 * signal_to_noise / inflation.sum()
    max_inflation = jnp.clip(projection_limit, 1, jnp.sqrt(jnp.sqrt(signal_to_noise)))
    ratios = jnp.minimum(inflation, max_inflation) * columns.reciprocal**2
    ratios, variances = fuse_outputs((jnp.where(basis.independent, ratios, 0), variances))
    is_noise = abs2(basis.columns) < ratios[:, None] * variances
    return basis._replace(columns=jnp.where(is_noise, 0, basis.columns)), probe
