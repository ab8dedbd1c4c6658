"""An extended-precision summary stored in arrays of the data's dtype, and its operations.

Each number is a sum of words: three in float32, which hold a float64 exactly, and two in float64. A
shift is exact in its first word. Its last word stores the summary's `dominance`, scaled to be
negligible, so that the arrays keep the shapes that exported functions of every format take.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax, tree

from .._arrays import (
    UNIT_ROUNDOFF,
    compute_unit_scale,
    divide,
    double_precision,
    is_double,
    round_to_dtype,
    select,
    to_float64,
    to_precision,
)
from .._autodiff import attach_tangents, define_derivative
from .._execution.rows import bound_reference_summation_error
from .._execution.xla_hints import split_fusion
from .._exported import exported_as
from .._linalg.extended import DoubleDouble, round_to_float64, scale_exactly, to_twice_precision
from .._linalg.small import get_diagonal
from .._model.problem import Problem
from .._model.summary import (
    CentredSummary,
    ColumnScales,
    merge_summaries,
    move_to_origin,
    rescale_summary,
    reshift_summary,
)
from .._model.typical import sample_sizes
from . import dominance
from .summarise import summarise_differentiably, summarise_precisely


@exported_as("jaxols.Packed")
class Packed(NamedTuple):
    # Scaled by `units`, with the products divided by approximately the weight.
    words: CentredSummary
    sizes: ColumnScales  # The approximate magnitude of each column's entries.
    rows: Array  # The words of the row count. NaN if any row was invalid.

    @property
    def dtype(self) -> Any:
        return self.words.xx.dtype

    @property
    def units(self) -> ColumnScales:
        return tree.map(compute_unit_scale, self.sizes)


def _get_underflow_limit(dtype: Any) -> float:
    """Return the minimum stored size. If a column decays below it, its sums lose precision."""
    return 2.0 ** (4 - jnp.finfo(dtype).maxexp)


def _split_words(a: Any, dtype: Any) -> Array:
    if is_double(dtype):
        return jnp.stack([a.high, a.low])
    words = []
    for _ in range(3):
        words.append(_round_to_float32(a))
        a -= words[-1]
    return to_precision(jnp.stack(words), dtype)


def _round_to_float32(a: Array) -> Array:
    return round_to_dtype(jnp.float32, a)


def _sum_precisely(words: Array) -> Any:
    return (
        DoubleDouble(words[0], words[1])
        if is_double(words.dtype)
        else _sum_words(to_float64(words))
    )


def _sum_words(words: Array) -> Array:
    return sum(words[1:], words[0])


def _rescale_for_storage(
    s: CentredSummary, units: ColumnScales, sizes: ColumnScales, weight: Array
) -> CentredSummary:
    """Rescale `s` from `units` to the scales of `sizes`, and divide its products by ~`weight`."""
    s = s.map_products(lambda a: scale_exactly(a, compute_unit_scale(weight)))
    return rescale_summary(
        s, *tree.map(lambda size, unit: compute_unit_scale(size) / unit, sizes, units)
    )


def _get_dominance_scale(dtype: Any) -> float:
    return 2.0 ** (-200 if is_double(dtype) else -100)


def _read_dominance(packed: Packed) -> Array:
    """Return the dominance (p + 1,) in float64: of the weights, then of each column."""
    encoded = jnp.concatenate([packed.words.shift_y[-1, :1], packed.words.shift_x[-1]])
    return to_float64(encoded.real) / _get_dominance_scale(packed.dtype)


def _write_dominance(packed: Packed, bits: Array) -> Packed:
    s, encoded = (packed.words, (bits * _get_dominance_scale(packed.dtype)).astype(packed.dtype))
    shifts = {
        "shift_x": s.shift_x.at[-1].set(encoded[1:]),
        "shift_y": s.shift_y.at[-1].set(encoded[0]),
    }
    return packed._replace(words=s._replace(**shifts))


def _read_typical(packed: Packed) -> dominance.TypicalSizes:
    weight, sizes = to_float64((packed.words.weight[0], packed.sizes.x))
    return dominance.decode_dominance(
        _read_dominance(packed), weight, sizes, round_to_float64(_sum_precisely(packed.rows))
    )


def _write_typical(packed: Packed, typical: dominance.TypicalSizes) -> Packed:
    return _write_dominance(
        packed,
        dominance.encode_dominance(typical, *to_float64((packed.words.weight[0], packed.sizes.x))),
    )


def get_typical_squares(packed: Packed) -> Array:
    """Return `SizeSums.typical_squares`, scaled by `packed.units`."""
    typical = _read_typical(packed)
    log_sizes = typical.log_sizes + jnp.log2(to_float64(packed.units.x))
    return typical.weight * jnp.pad(jnp.exp2(2 * log_sizes), (1, 0), constant_values=1)


def _clear_decayed_means(packed: Packed) -> Packed:
    """Zero a summary of zero weight. `decay(0)` keeps its means only for the derivative."""
    is_empty = packed.words.weight[0] == 0
    words, sizes = tree.map(lambda a: jnp.where(is_empty, 0, a), (packed.words, packed.sizes))
    return Packed(words, sizes, packed.rows)


def _unpack(packed: Packed, units: ColumnScales, number: Callable[[Array], Any]) -> CentredSummary:
    """Return the summary scaled by `units`. `number` converts each array of words to a value."""
    if number is _sum_precisely:
        packed = _write_dominance(_clear_decayed_means(packed), jnp.zeros(len(packed.sizes.x) + 1))
    s = tree.map(number, packed.words)
    dtype = round_to_float64(s.weight).dtype
    ratios = (
        jnp.where(size > 0, unit.astype(dtype) / compute_unit_scale(size), 1)
        for size, unit in zip(packed.sizes, units, strict=True)
    )
    weight = 1 / compute_unit_scale(packed.words.weight[0]).astype(dtype)
    return rescale_summary(s, *ratios).map_products(lambda a: scale_exactly(a, weight))


def _compute_sizes(s: CentredSummary, weight: Array) -> ColumnScales:
    """Return each column's `max(|mean|, standard deviation)`, for products summed over `weight`."""
    return ColumnScales._make(
        jnp.maximum(jnp.abs(mean), jnp.sqrt(jnp.abs(squares) / weight))
        for mean, squares in ((s.mean_x, get_diagonal(s.xx)), (s.mean_y, s.yy))
    )


def is_sum_of_summaries(packed: Packed) -> Array:
    """Return whether `words` is inconsistent with `sizes`, as in a sum of several summaries."""
    s, stored_sizes = tree.map(lambda words: words[0], packed.words), jnp.concatenate(packed.sizes)
    computed_sizes = jnp.concatenate(_compute_sizes(s, s.weight * compute_unit_scale(s.weight)))
    ratios = computed_sizes / (stored_sizes * compute_unit_scale(stored_sizes))
    return (
        (jnp.abs(ratios - 1) > 1e-5)
        & (stored_sizes > _get_underflow_limit(packed.dtype))
        & (stored_sizes < jnp.inf)
        & (s.weight != 0)
    ).any()


def _unpack_row_count(packed: Packed) -> Any:
    """Return the row count in extended precision, or NaN if the summary is invalid."""
    return _sum_precisely(jnp.where(is_sum_of_summaries(packed), jnp.nan, packed.rows))


def _pack(s: CentredSummary, units: ColumnScales, count: Any, dtype: Any) -> Packed:
    units, weight = to_float64(units), _split_words(s.weight, dtype)[0]
    sizes = tree.map(
        jnp.divide, _compute_sizes(round_to_float64(s), round_to_float64(s.weight)), units
    )
    sizes = tree.map(
        lambda a: jnp.where(
            (weight > 0) & (a != 0), jnp.maximum(a, _get_underflow_limit(dtype)), 0
        ),
        sizes,
    )
    sizes = to_precision(sizes, dtype)
    s = _rescale_for_storage(s, units, sizes, weight)
    means = round_to_float64((s.mean_x, s.mean_y))
    s = reshift_summary(
        s,
        *to_twice_precision(
            means if is_double(dtype) else tree.map(_round_to_float32, means), dtype
        ),
    )
    s = split_fusion(tree.map(lambda a: jnp.where(weight == 0, 0, a), s))
    words = CentredSummary._make(_split_words(a, dtype) for a in s)
    return Packed(words, sizes, _split_words(count, dtype))


def _attach_derivatives(packed: Packed, s: CentredSummary, units: ColumnScales) -> Packed:
    """Return the constant `packed` with the derivatives of `s`, which is scaled by `units`."""
    s = _rescale_for_storage(s, units, packed.sizes, packed.words.weight[0])
    formula_words = tree.map(lambda words, a: jnp.zeros_like(words).at[0].set(a), packed.words, s)
    return packed._replace(words=attach_tangents(packed.words, formula_words))


@double_precision()
def _pack_primal(problem: Problem) -> Packed:
    s, units, valid = summarise_precisely(problem)
    count = (
        problem.row_count if problem.weights is None else (problem.weights != 0).sum(dtype="int32")
    )
    count = to_twice_precision(jnp.where(valid, count, jnp.nan).astype(float), problem.dtype)
    sums = to_float64(sample_sizes(problem)[0])
    log_sizes = jnp.where(sums.entry_count > 0, sums.log_sizes, jnp.inf)
    typical = dominance.TypicalSizes(sums.weight, log_sizes, round_to_float64(count))
    return _write_typical(_pack(s, units, count, problem.dtype), typical)


def _pack_with_derivatives(problem: Problem) -> Packed:
    packed = _pack_primal(lax.stop_gradient(problem))
    return _attach_derivatives(
        packed, summarise_differentiably(problem.scale_by(packed.units)), packed.units
    )


def _compute_common_scales(a: Packed, b: Packed) -> ColumnScales:
    return tree.map(lambda *sizes: compute_unit_scale(jnp.maximum(*sizes)), a.sizes, b.sizes)


@double_precision()
def _merge_primal(a: Packed, b: Packed) -> Packed:
    units = _compute_common_scales(_clear_decayed_means(a), _clear_decayed_means(b))
    s = merge_summaries(_unpack(a, units, _sum_precisely), _unpack(b, units, _sum_precisely))
    merged = _pack(s, units, _unpack_row_count(a) + _unpack_row_count(b), a.dtype)
    merged = _write_typical(
        merged, dominance.merge_typical_sizes(_read_typical(a), _read_typical(b), a.dtype)
    )
    # If both weights are zero, keep the means that `decay(0)` left in either summary.
    has_zero_weight = (merged.words.weight[0] == 0) & jnp.isfinite(merged.rows[0])
    return select(has_zero_weight, select(_has_sizes(a), a, b)._replace(rows=merged.rows), merged)


def _has_sizes(packed: Packed) -> Array:
    return jnp.concatenate(packed.sizes).any()


def _unpack_totals(packed: Packed, units: ColumnScales, result: Packed) -> CentredSummary:
    """Return differentiable sums about the shifts of `result`, with totals in place of `rest`.

    A mean has no derivative at a weight of zero, but a total does. So the tangents of an empty
    summary are those of these sums, about its own shifts.
    """
    s, origin = _unpack(packed, units, _sum_words), _unpack(result, units, _sum_words)
    is_empty = packed.words.weight[0] == 0

    def split_mean(shift: Array, rest: Array) -> tuple[Array, Array, Array]:
        offset = shift + jnp.where(is_empty, 0, rest)
        empty_total = jnp.where(is_empty, rest - lax.stop_gradient(rest), 0)
        return offset, empty_total, s.weight * offset + empty_total

    x, empty_x, total_x = split_mean(s.shift_x - origin.shift_x, s.rest_x)
    y, empty_y, total_y = split_mean(s.shift_y - origin.shift_y, s.rest_y)
    xx = s.xx + total_x.conj()[:, None] * x + x.conj()[:, None] * empty_x
    xy = s.xy + total_x.conj()[:, None] * y + x.conj()[:, None] * empty_y
    yy = s.yy + ((total_y + empty_y).conj() * y).real
    return CentredSummary(s.weight, 0 * x, 0 * y, total_x, total_y, xx, xy, yy)


def _attach_totals(result: Packed, s: CentredSummary, units: ColumnScales) -> Packed:
    """Return the constant `result` with the derivatives of `s`, as `_unpack_totals` returns it."""
    is_empty = result.words.weight[0] == 0
    x, y = (divide(total, jnp.where(is_empty, 0, s.weight)) for total in (s.rest_x, s.rest_y))
    column, yy = s.rest_x.conj()[:, None], (s.rest_y.conj() * y).real
    centred = s._replace(
        rest_x=x, rest_y=y, xx=s.xx - column * x, xy=s.xy - column * y, yy=s.yy - yy
    )
    return _attach_derivatives(result, select(is_empty, s, centred), units)


def _merge_with_derivatives(a: Packed, b: Packed) -> Packed:
    result, units = _merge_primal(*lax.stop_gradient((a, b))), _compute_common_scales(a, b)
    totals = tree.map(jnp.add, *(_unpack_totals(part, units, result) for part in (a, b)))
    return _attach_totals(result, totals, units)


@double_precision()
def _decay_primal(packed: Packed, factor: Array) -> Packed:
    s, factor = _unpack(packed, packed.units, _sum_precisely), to_float64(factor)
    s = s._replace(weight=s.weight * factor).map_products(lambda a: a * factor)
    count = scale_exactly(
        _unpack_row_count(packed), jnp.where((factor >= 0) & (factor < jnp.inf), 1, jnp.nan)
    )
    result = _pack(s, packed.units, count, packed.dtype)
    result = _write_dominance(result, _read_dominance(packed))
    # The derivative at `factor == 0` needs the means and their scales.
    means = {
        name: getattr(packed.words, name) for name in ("shift_x", "shift_y", "rest_x", "rest_y")
    }
    zero_weight_result = Packed(result.words._replace(**means), packed.sizes, result.rows)
    return select((factor == 0) | (packed.words.weight[0] == 0), zero_weight_result, result)


def _decay_with_derivatives(packed: Packed, factor: Array) -> Packed:
    result = _decay_primal(*lax.stop_gradient((packed, factor)))
    totals = tree.map(lambda a: a * factor, _unpack_totals(packed, packed.units, result))
    return _attach_totals(result, totals, packed.units)


pack_problem = define_derivative(_pack_primal, _pack_with_derivatives)
merge_packed = define_derivative(_merge_primal, _merge_with_derivatives)
decay_packed = define_derivative(_decay_primal, _decay_with_derivatives)


@double_precision()
def unpack_gram(packed: Packed, intercept: bool) -> Array:
    s = round_to_float64(_unpack(packed, packed.units, _sum_precisely))
    units = to_float64(packed.units.x)
    return (s if intercept else move_to_origin(s)).xx / units / units[:, None]


def unpack_precisely(packed: Packed, units: ColumnScales) -> CentredSummary:
    """Return the summary scaled by `units`, in twice the precision of the data."""
    return _unpack(packed, units, _sum_precisely)


def unpack_differentiably(packed: Packed, units: ColumnScales) -> CentredSummary:
    """Return the summary scaled by `units`, in the data's dtype and with derivatives."""
    return _unpack(packed, units, _sum_words)


def get_row_count(packed: Packed) -> Array:
    """Return the row count in float64, or NaN if the summary is invalid."""
    return round_to_float64(_unpack_row_count(packed))


def has_underflowed(packed: Packed) -> Array:
    return (jnp.concatenate(packed.sizes) == _get_underflow_limit(packed.dtype)).any() & (
        packed.words.weight[0] != 0
    )


def bound_packed_error(packed: Packed) -> Any:
    """Bound the error of a cross-product rounded to float64, relative to its columns' norms."""
    if is_double(packed.dtype):
        return UNIT_ROUNDOFF
    return bound_reference_summation_error(_sum_precisely(packed.rows), len(packed.sizes.x))


def select_target(packed: Packed, target: Array) -> Packed:
    """Return the summary of the single target at index `target`."""
    s, sizes = packed.words, packed.sizes
    target_fields = {n: getattr(s, n)[..., target[None]] for n in ("shift_y", "rest_y", "xy", "yy")}
    return Packed(s._replace(**target_fields), sizes._replace(y=sizes.y[target[None]]), packed.rows)
