"""The sufficient statistics of a set of rows, and the operations on them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, tree

from .._arrays import (
    UNIT_ROUNDOFF,
    abs2,
    compute_unit_scale,
    divide,
    get_epsilon,
    matmul,
    select,
    sqrt,
)
from .._execution.xla_hints import materialize_once
from .._exported import exported_as
from .._linalg.cross import Sums
from .._linalg.extended import (
    DoubleDouble,
    SlicedMatrix,
    compute_reciprocal,
    round_to_float64,
    scale_exactly,
    sum_double_double_products,
)
from .._linalg.small import get_diagonal


@exported_as("jaxols.Units")
class ColumnScales(NamedTuple):
    """The powers of two that the columns were multiplied by, to keep their squares in range."""

    x: Array  # (p,)
    y: Array  # (k,)


class Summary(NamedTuple):
    """The sums of a set of rows, from which every solver starts, and a bound on their error."""

    sums: Sums  # In float64, or in `DoubleDouble`s if the rows cannot be read again.
    shifts: tuple[Array, Array]  # (p,) and (k,): subtracted from the scaled columns.
    units: ColumnScales | None  # Multiplied into the columns before the shifts are subtracted.
    error: Any  # Of each sum in float64, relative to the norms of its two columns.

    @staticmethod
    def from_centred(
        s: CentredSummary, intercept: bool, units: ColumnScales | None, error: Any
    ) -> Summary:
        """With an `intercept`, the shifts are the means, which avoids cancellation."""
        means = round_to_float64((s.mean_x, s.mean_y))
        if isinstance(s.weight, DoubleDouble):
            means = tree.map(DoubleDouble.from_array, means)
        s = reshift_summary(s, *means) if intercept else move_to_origin(s)
        return Summary(uncentre_summary(s), round_to_float64((s.shift_x, s.shift_y)), units, error)

    def round_sums(self) -> Summary:
        return self._replace(sums=round_to_float64(self.sums))


@exported_as("jaxols.Summary")
class CentredSummary(NamedTuple):
    """The form of a `Summary` that merges without cancellation: products about the means.

    Each mean is `shift + rest`. Batch axes, if any, come last.
    The functions in this module also accept `DoubleDouble` fields.
    """

    weight: Array  # ()
    shift_x: Array  # (p,)
    shift_y: Array  # (k,)
    rest_x: Array  # (p,)
    rest_y: Array  # (k,)
    xx: Array  # (p, p)
    xy: Array  # (p, k)
    yy: Array  # (k,)

    @property
    def mean_x(self) -> Array:
        return self.shift_x + self.rest_x

    @property
    def mean_y(self) -> Array:
        return self.shift_y + self.rest_y

    @property
    def squares_x(self) -> Array:
        """The sums of squares about the shift, which rounding errors are relative to."""
        return jnp.abs(get_diagonal(self.xx)) + self.weight * abs2(self.rest_x)

    def compute_noise(self, dtype: Any) -> Array:
        """Return `compute_column_noise` for each column of an `X` of this `dtype`."""
        return compute_column_noise(dtype, self.squares_x, self.weight * abs2(self.mean_x))

    def compute_deviations(self, dtype: Any, units: Any = 1) -> Array:
        """Return the standard deviations of the columns before their scaling by `units`."""
        spread = jnp.abs(get_diagonal(self.xx))
        return compute_standard_deviations(spread, self.compute_noise(dtype), self.weight, units)

    def map_products(self, function: Any) -> CentredSummary:
        return self._replace(xx=function(self.xx), xy=function(self.xy), yy=function(self.yy))


def compute_column_noise(dtype: Any, spread: Array, offset: Array) -> Array:
    """Return the rank threshold: the sum of squares below which a column is rounding noise.

    `spread` and `offset` are the sums of squares of the column's deviations and of its mean.
    Rounding each entry once to `dtype` contributes at most a quarter of the first term, which
    leaves a margin for a column computed in a few operations. The second term covers linear
    combinations of columns in float64.
    """
    return get_epsilon(dtype) ** 2 * (5 * spread + offset) + (32 * UNIT_ROUNDOFF) ** 2 * spread


def compute_standard_deviations(spread: Array, noise: Array, weight: Array, units: Any) -> Array:
    """Return `sqrt(spread / weight) / units`, or one where `spread` does not exceed `noise`."""
    return jnp.where(spread > noise, sqrt(divide(spread, weight)) / units, 1)


def centre_sums(sums: Sums, shift_x: Array, shift_y: Array, intercept: bool) -> CentredSummary:
    """Centre `sums`, which are about the shifts. Without an intercept, the means are zero."""
    (gram, cross, yy), weight = sums, sums.gram[0, 0].real
    inverse_weight = scale_exactly(compute_reciprocal(weight), intercept)
    rest_x, rest_y, total_x = gram[0, 1:] * inverse_weight, cross[0] * inverse_weight, gram[1:, :1]
    yy -= (rest_y.conj() * rest_y).real * weight
    yy = tree.map(lambda part: jnp.where(round_to_float64(yy) < 0, 0, part), yy)
    xx, xy = gram[1:, 1:] - total_x * rest_x[None], cross[1:] - total_x * rest_y[None]
    return CentredSummary(weight, shift_x, shift_y, rest_x, rest_y, xx, xy, yy)


def uncentre_summary(s: CentredSummary) -> Sums:
    """Return the sums about the shifts: the inverse of `centre_sums`."""

    def prepend_entry(first: Array, others: Array, axis: int = 0) -> Array:
        return jnp.concatenate([jnp.expand_dims(first, axis).astype(others.dtype), others], axis)

    s = _add_row_products(s, s.rest_x, s.rest_y, s.weight)
    total_x, total_y, xx, xy = materialize_once(
        (s.rest_x * s.weight, s.rest_y * s.weight, s.xx, s.xy)
    )
    others = tree.map(lambda a, b: prepend_entry(a.conj(), b, 1), total_x, xx)
    gram = tree.map(prepend_entry, tree.map(prepend_entry, s.weight, total_x), others)
    return Sums(gram, tree.map(prepend_entry, total_y, xy), s.yy)


def _add_row_products(s: CentredSummary, x: Array, y: Array, weight: Array) -> CentredSummary:
    """Add the weighted cross-products of the row `(x, y)`. Keep the total weight and the means."""
    column, yy = (x * weight).conj()[:, None], ((y * weight).conj() * y).real
    return s._replace(xx=s.xx + column * x[None], xy=s.xy + column * y[None], yy=s.yy + yy)


def merge_summaries(a: CentredSummary, b: CentredSummary) -> CentredSummary:
    """Return the summary of the rows of `a` and `b`. Squares are only added, so nothing cancels.

    From Chan, Golub and LeVeque (1983), "Algorithms for computing the sample variance".
    """
    weight = a.weight + b.weight
    inverse_weight = compute_reciprocal(weight)
    gap_x = (b.shift_x - a.shift_x) + (b.rest_x - a.rest_x)
    gap_y = (b.shift_y - a.shift_y) + (b.rest_y - a.rest_y)
    # Update the means of the summary with more weight, so an empty or distant one loses no digits.
    is_a_heavier = round_to_float64(a.weight) >= round_to_float64(b.weight)
    heavier = select(is_a_heavier, a, b)
    step = select(is_a_heavier, b.weight, -a.weight) * inverse_weight
    mean_offsets = heavier.rest_x + gap_x * step, heavier.rest_y + gap_y * step
    products = a.xx + b.xx, a.xy + b.xy, a.yy + b.yy
    merged = CentredSummary(weight, heavier.shift_x, heavier.shift_y, *mean_offsets, *products)
    return _add_row_products(merged, gap_x, gap_y, a.weight * (b.weight * inverse_weight))


def move_to_origin(s: CentredSummary) -> CentredSummary:
    """Return the summary with products about the origin, for a fit without an intercept."""
    x, y = tree.map(jnp.zeros_like, (s.shift_x, s.shift_y))
    return _add_row_products(s, s.mean_x, s.mean_y, s.weight)._replace(
        shift_x=x, shift_y=y, rest_x=x, rest_y=y
    )


def reshift_summary(s: CentredSummary, shift_x: Array, shift_y: Array) -> CentredSummary:
    """Return an equivalent summary whose shifts are `shift_x` and `shift_y`."""
    rest_x, rest_y = (s.shift_x - shift_x) + s.rest_x, (s.shift_y - shift_y) + s.rest_y
    return s._replace(shift_x=shift_x, shift_y=shift_y, rest_x=rest_x, rest_y=rest_y)


def rescale_summary(s: CentredSummary, scale_x: Array, scale_y: Array) -> CentredSummary:
    """Return the summary of the columns times `scale_x` and `scale_y`, which are powers of two."""
    return CentredSummary(
        s.weight,
        scale_exactly(s.shift_x, scale_x),
        scale_exactly(s.shift_y, scale_y),
        scale_exactly(s.rest_x, scale_x),
        scale_exactly(s.rest_y, scale_y),
        xx=scale_exactly(scale_exactly(s.xx, scale_x[:, None]), scale_x[None]),
        xy=scale_exactly(scale_exactly(s.xy, scale_x[:, None]), scale_y[None]),
        yy=scale_exactly(scale_exactly(s.yy, scale_y), scale_y),
    )


def multiply_gram(s: CentredSummary, coef: Array) -> Any:
    """Return `s.xx @ coef` in the precision of `s`, which must have no batch axes."""
    if not isinstance(s.xx, DoubleDouble):
        return matmul(s.xx, coef)
    scale = compute_unit_scale(jnp.sqrt(jnp.abs(get_diagonal(s.xx.high))))[:, None] / 2
    products = SlicedMatrix(scale_exactly(scale_exactly(s.xx, scale), scale.T)).apply(
        matmul, coef / scale
    )
    return scale_exactly(products, 1 / scale)


def compute_squared_errors(s: CentredSummary, coef: Array, gap_x: Any, gap_y: Any) -> Array:
    """Return the sums of squared errors (k,) of a model with slopes `coef` on the rows of `s`.

    `gap_x` (p,) and `gap_y` (k,) are the means of `s` minus any point on the model's hyperplane.
    """

    def dot_columns(a: Any, b: Array) -> Any:
        return (
            sum_double_double_products(a, DoubleDouble.from_array(b))
            if isinstance(a, DoubleDouble)
            else (a * b).sum(0)
        )

    offset = round_to_float64(gap_y - dot_columns(gap_x[:, None], coef))
    spread = s.yy - dot_columns(s.xy + s.xy - multiply_gram(s, coef), coef.conj()).real
    return jnp.maximum(round_to_float64(spread), 0) + round_to_float64(s.weight) * abs2(offset)
