"""The operands and results of the primitives.

`A = sqrt(weights) * [1, scale_x * X - shift_x]` has `m = p + 1` columns, and `y` is transformed in
the same way. Everything but `Rows` is in float64 or complex128.
"""

import enum
from typing import Any, NamedTuple

from jax import Array

from .._linalg.cross import Sums
from .._linalg.elimination import Basis

# The operands and fields whose last axis runs over the k targets.
TARGET_NAMES = frozenset(
    {"y", "shift_y", "scale_y", "cross", "squares", "z", "coef", "gradient", "is_active"}
    | {"step", "intercept", "tss"}
)


class Rows(NamedTuple):
    X: Array  # (n, p), in the dtype of `y` or in half precision.
    y: Array  # (n, k)
    weights: Array | None  # (n,). A row of weight zero may hold NaN.

    @property
    def sizes(self) -> tuple[int, int, int]:
        """`(n, p, k)`."""
        return self.X.shape[0], self.X.shape[1], self.y.shape[1]


class Transform(NamedTuple):
    shift_x: Array  # (p,)
    shift_y: Array  # (k,)
    scale_x: Array | None = None  # (p,): powers of two.
    scale_y: Array | None = None  # (k,)


class CrossProducts(NamedTuple):
    sums: Sums
    shift_x: Array
    shift_y: Array


class Residual(NamedTuple):
    """The products of the weighted residual `r = y - A @ z`."""

    gradient: Array  # (m, k): `A^H r`.
    squares: Array  # (k,): `r^H r`.


class Tolerances(NamedTuple):
    """The constants of the rank rule, which the fused solve applies to each column."""

    spread_noise: float  # A column's squared noise, per unit of its sum of squares about the shift.
    offset_noise: float  # The same, per unit of the sum of squares of its mean.
    row_margin: float  # The relative uncertainty of an entry of `X`, for `RowChecks.gap`.
    projection_error: float  # What dropping a dependence's smallest terms may add to the error.
    null_capacity: int  # The most dependences of float64 columns that are refined from the rows.


class FactorNorms(NamedTuple):
    """Scalars that describe the inverse factor `W` of a Gram matrix. `Factor` defines them."""

    growth: Array
    coef_sensitivity: Array
    intercept_sensitivity: Array
    rank: Array
    dependence_count: Array  # Of nonzero columns that are not independent.
    norm_sum: Array  # Of the columns. It is finite if the Gram matrix is.


class StepNorms(NamedTuple):
    """(k,) each: what a step from `z - change` to `z` says of each target."""

    correction: Array  # The norm of `A @ change`, with the penalty's rows.
    rss: Array  # At `z`.
    terms: Array  # The sum of the norms of `y` and of each column times its unknown.
    changed_terms: Array  # The same, for the previous residual and `change`.
    size: Array  # The norm of the coefficients, with each column scaled to unit spread.
    intercept_size: Array  # The intercept's magnitude, times the norm of the ones.
    target_squares: Array  # Of `y`, about its shift.


class RowChecks(NamedTuple):
    """Scalars that say whether a factor can be trusted. Only float64 data has more than `gap`."""

    gap: Array  # `measure_row_gap` along the dependences, or zero if there are none.
    null_ratio: Array  # The largest squared norm of a refined dependence, over its noise.
    unrefined_null_ratio: Array
    min_squares: Array  # Of a column that is not constant.
    max_squares: Array  # Of a column, about zero.


class InverseParts(NamedTuple):
    """What derivatives need of a factor."""

    basis: Basis
    shift_x: Array  # (p,)
    totals: Array  # (m,): the first row of the Gram matrix.
    diagonal: Array  # (m,): of the Gram matrix, without the penalty.


class Attempt(NamedTuple):
    """A solution of the normal equations, and the numbers from which its accuracy is decided."""

    z: Any  # (m, k): the unknowns, as a `DoubleDouble` for float64 data.
    step: StepNorms
    intercept: Array  # (k,)
    tss: Array  # (k,)
    factor: FactorNorms
    checks: RowChecks
    rounding: Array  # The error of a sum, elimination included, over the norms of its two columns.
    inverse: InverseParts | None


class SearchMode(enum.IntEnum):
    """What the active-set kernel does for one factor on the lasso."""

    SKIP = 0  # Its results are unspecified.
    CORRECT = 1  # Search from the given start.
    SOLVE = 2  # Find the start first, by a search on the float64 sums from the previous optimum.


class SearchLimits(NamedTuple):
    """The limits at which the active-set kernel ends a search as failed."""

    min_pivots: Array  # (m,): of an unknown that becomes free.
    rounding: float  # As in `Attempt`.
    max_cancellation: float  # The variance inflation of an unknown that becomes fixed.
    max_step_count: int


class ActiveSetSearch(NamedTuple):
    """A search from `start` to `point`. The fields before `rss` are (m,)."""

    start: Array
    gradient: Array  # `A^H r` at `start`.
    point: Array
    change: Array
    energies: Array  # They sum to `change^H G change`.
    values: Array  # The gradient of the fixed unknowns at `point`, with the ridge.
    free: Array
    pivots: Array  # The diagonal of the final tableau.
    term_squares: Array  # Its `measure_terms`.
    rss: Array  # At `start`.
    has_failed: Array
    matrix: Any  # (m, m): the final tableau, or None unless it was requested.


class DualNorms(NamedTuple):
    """Scalars of a wide problem, whose centred and weighted rows are `A`."""

    growth: Array  # As in `FactorNorms`, for the factor `W` of the dual.
    independent_count: Array  # Of the rows.
    row_count: Array  # Of the rows that have a weight.
    max_norm: Array  # Of a column of `A`.
    offset_norm: Array  # Of the means, times the norm of the weighted ones.


class DualStepNorms(NamedTuple):
    """(k,) each, for the solution `u` of `(A A^H + ridge) u = y` and `coef = A^H u`."""

    correction: Array  # The norm of `W^H (y - A coef - ridge u)`, from the columns themselves.
    solution_norm: Array  # The norm of `W^H y`.
    terms: Array  # The sum of the norm of each row times the magnitude of its `u`.
    size: Array  # The norm of `coef`, with each column scaled to length one.
    intercept: Array
    rss: Array
    tss: Array


class DualAttempt(NamedTuple):
    """A solution through the dual, and the numbers from which its accuracy is decided."""

    coef: Array  # (p, k)
    step: DualStepNorms
    norms: DualNorms
    rounding: Array  # The error of an entry of the dual, over the norms of its two rows.
    whitener: Array | None  # (n, n): `W`, with centred columns.
